"""Each mistake ends the command with one line that names it: no traceback, no rank left over."""

import json

import pytest

from tests.support.checkpoints import make_checkpoint
from tests.support.jobs import Host

EXPERT = "model.layers.1.mlp.experts.1.up_proj"


def refusal(folder, *arguments):
    command = ("-X", "importtime", "-m", "glm_jax", "generate", *arguments)
    with Host(folder, "cli", *command) as host:
        assert host.finish() != 0
        assert host.stdout == ""
        (error,) = host.errors
        return error, "jaxlib" in host.stderr


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), num_attention_heads=4)


@pytest.mark.parametrize(
    ("line", "flags", "named"),
    [
        ('{"prompt": [1, 2', [], ["line 2", "broken JSON"]),
        ('{"prompt": [1, 999999]}', [], ["line 2", "999999"]),
        (json.dumps({"prompt": [1] * 70}), ["--max-model-len", 64], ["line 2", "70", "64"]),
        ('{"messages": "Hi"}', [], ["line 2", "messages"]),
        ('{"prompt": "x", "max_tokens": -1}', [], ["line 2", "max_tokens"]),
        ("", ["-tp", 8], ["8", "num_attention_heads"]),
        ("", ["-tp", 3], ["--tensor-parallel-size", "3"]),
        ("", ["--temperature", "nan"], ["temperature", "nan"]),
    ],
    ids=["json", "token id", "too long", "messages", "setting", "tp 8", "tp 3", "nan"],
)
def test_bad_input_is_refused_before_jax_is_even_imported(tmp_path, model, line, flags, named):
    (tmp_path / "in.jsonl").write_text('{"prompt": "fine"}\n' + line)
    error, imported_jax = refusal(tmp_path, model, "--input-file", tmp_path / "in.jsonl", *flags)
    assert all(part in error for part in named), error
    assert not imported_jax


def another_model_type(config, tensors):
    config["model_type"] = "llama"


def a_missing_tensor(config, tensors):
    del tensors["model.norm.weight"]


def a_missing_scale(config, tensors):
    del tensors[f"{EXPERT}.weight_scale"]


def a_wrong_shape(config, tensors):
    tensors["lm_head.weight"] = tensors["lm_head.weight"][:-8]


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (another_model_type, "llama"),
        (a_missing_tensor, "model.norm.weight"),
        (a_missing_scale, f"{EXPERT}.weight_scale"),
        (a_wrong_shape, "lm_head.weight"),
    ],
)
def test_a_checkpoint_at_odds_with_its_config_is_named(tmp_path, edit, named):
    folder = make_checkpoint(tmp_path / "model", "modelopt-nvfp4", edit=edit)
    assert named in refusal(tmp_path, folder, "--prompt", "Hi", "-tp", 4)[0]


@pytest.mark.parametrize("damage", ["broken config", "missing shard", "cut shard"])
def test_a_damaged_file_is_named_once_by_all_the_ranks(tmp_path, damage):
    folder = make_checkpoint(tmp_path / "model")
    path = max(folder.glob("config.json" if damage == "broken config" else "*.safetensors"))
    if damage == "missing shard":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-100])
    backend = "mp" if damage == "cut shard" else "uni"
    flags = ("--prompt", "Hi", "-tp", 2, "--distributed-executor-backend", backend)
    assert path.name in refusal(tmp_path, folder, *flags)[0]
