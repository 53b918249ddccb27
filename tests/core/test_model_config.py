import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glm_jax._src.core.errors import ConfigError
from glm_jax._src.core.model_config import ModelConfig
from tests.support.checkpoints import make_config

ROOT = Path(__file__).parents[2]
PUBLISHED = ROOT.parent / "shared" / "reference"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="no published configs here")

EVERY_LAYER = list(range(78))
EVERY_FOURTH_LAYER = [0, 1, *range(2, 78, 4)]


def published(name, folder):
    for file in ("config.json", "hf_quant_config.json"):
        if (PUBLISHED / f"{name}_{file}").exists():
            (folder / file).symlink_to(PUBLISHED / f"{name}_{file}")
    return ModelConfig.from_folder(folder)


def parse(**changes):
    return ModelConfig.from_dict({**make_config(), **changes})


@needs_published
@pytest.mark.parametrize(
    ("name", "indexers", "theta", "experts", "fp8_cache"),
    [
        ("nvidia--GLM-5-NVFP4", EVERY_LAYER, 1e6, "nvfp4", True),
        ("nvidia--GLM-5.2-NVFP4", EVERY_FOURTH_LAYER, 8e6, "nvfp4", True),
        ("zai-org--GLM-5.1", EVERY_LAYER, 1e6, "dense", False),
        ("zai-org--GLM-5.2", EVERY_FOURTH_LAYER, 8e6, "dense", False),
        ("zai-org--GLM-5.2-FP8", EVERY_FOURTH_LAYER, 8e6, "fp8", False),
    ],
)
def test_published_configs_parse(tmp_path, name, indexers, theta, experts, fp8_cache):
    config = published(name, tmp_path)
    assert [i for i, full in enumerate(config.layer_has_indexer) if full] == indexers
    assert config.layer_is_moe == (False,) * 3 + (True,) * 75
    assert (config.rope_theta, config.expert_format) == (theta, experts)
    assert config.declares_fp8_cache == fp8_cache
    assert config.eos_token_ids == (154820, 154827, 154829)
    config.check_tensor_parallel(8)


@needs_published
def test_benchmark_config_describes_the_published_model(tmp_path):
    ours = ModelConfig.from_folder(ROOT / "scripts" / "glm-5.2-nvfp4")
    assert ours == published("nvidia--GLM-5.2-NVFP4", tmp_path)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"index_topk_freq": None}, "FFFF"),
        ({"index_topk_freq": 2}, "FFSF"),  # The offset defaults to 2.
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, "FFFS"),
        ({"index_topk_freq": 2, "index_topk_pattern": "FSSF"}, "FSSF"),
        ({"index_topk_pattern": "FSSF", "indexer_types": ["full", "shared"] * 3}, "FSFS"),
    ],
)
def test_indexer_schedule_follows_the_most_explicit_key(keys, expected):
    config = parse(**{"indexer_types": None, **keys})
    assert "".join("F" if full else "S" for full in config.layer_has_indexer) == expected


def test_mlp_layer_types_win_over_the_count_of_dense_layers():
    config = parse(mlp_layer_types=["sparse", "dense", "dense", "sparse"])
    assert config.layer_is_moe == (True, False, False, True)


def test_rope_theta_is_found_where_older_transformers_put_it():
    assert parse(rope_parameters=None, rope_theta=500).rope_theta == 500


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (make_config("compressed-mixed")["quantization_config"], "nvfp4"),
        (make_config("fp8-tensor")["quantization_config"], "fp8"),
        ({"config_groups": {"all": {"weights": {"type": "float", "num_bits": 8}}}}, "fp8"),
        ({"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}, "dense"),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"mlp": {"quant_algo": "FP8"}, "moe": {"quant_algo": "NVFP4"}},
            },
            "nvfp4",
        ),
    ],
)
def test_expert_format_is_found_under_each_producers_keys(quantization, expected):
    assert parse(quantization_config=quantization).expert_format == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "glm5_next"}, "model_type is 'glm5_next'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "128"}, 'hidden_size is "128"'),
        ({"index_topk": 0}, "index_topk is 0"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ({"num_experts_per_tok": 9}, "at most n_routed_experts"),
        ({"n_group": 8}, "n_group is 8"),
        ({"indexer_rope_interleave": False}, "indexer_rope_interleave is false"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, 'rope_type is "yarn"'),
        ({"indexer_types": ["full"]}, "each of the 4 layers"),
        ({"indexer_types": ["full", "none", "full", "full"]}, r'indexer_types\[1\] is "none"'),
        ({"indexer_types": ["shared"] * 4}, "layer 0 no indexer"),
        ({"eos_token_id": "<|user|>"}, "eos_token_id"),
    ],
)
def test_unusable_value_is_named_with_its_file(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps({**make_config(), **changes}))
    with pytest.raises(ConfigError, match=f"config.json: .*{message}"):
        ModelConfig.from_folder(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"), [('{\n"a": 1,,\n}', "line 2"), ("", "line 1"), ("[]", "JSON object")]
)
def test_broken_json_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ConfigError, match=f"config.json .*{message}"):
        ModelConfig.from_folder(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_saved_on_windows_parses(tmp_path, encoding):
    text = json.dumps(make_config(), indent=2)
    (tmp_path / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    assert ModelConfig.from_folder(tmp_path) == parse()


def test_tensor_parallel_size_that_does_not_divide_names_the_size():
    with pytest.raises(ConfigError, match="8 does not divide num_attention_heads = 4"):
        parse(num_attention_heads=4).check_tensor_parallel(8)


KEYS = st.sampled_from(
    [
        *make_config("modelopt-nvfp4"),
        *("index_topk_freq", "index_skip_topk_offset", "index_topk_pattern", "mlp_layer_types"),
        *("rope_theta", "rope_type", "config_groups", "kv_cache_scheme", "weights", "type"),
    ]
)
WORDS = st.sampled_from(["full", "shared", "sparse", "float", "FSFS", ""])
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=300, deadline=None, database=None)
@given(st.dictionaries(KEYS, JSON_VALUES, min_size=1, max_size=2))
def test_any_json_gives_a_usable_config_or_a_config_error(changes):
    try:
        config = parse(**changes)
    except ConfigError:
        return
    assert len(config.layer_has_indexer) == len(config.layer_is_moe) == config.num_hidden_layers
    assert config.layer_has_indexer[0]
    assert 1 <= config.num_experts_per_tok <= config.n_routed_experts
    assert config in {config}  # It is a static argument of jit, so it must hash.
