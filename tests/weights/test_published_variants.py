"""Whatever in a checkpoint changes the maths is applied, or refused by name."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

from glm_jax import GlmError
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.runner.layout import Layout
from glm_jax._src.weights import writer
from glm_jax._src.weights.audit import check_tensors
from glm_jax._src.weights.checkpoint import CheckpointSource
from glm_jax._src.weights.quant_config import check_quantization
from glm_jax._src.weights.shards import Checkpoint
from tests.support.checkpoints import make_checkpoint, move_mtp_layer_out_of_the_index
from tests.support.jobs import ROOT

PUBLISHED = ROOT.parent / "shared" / "reference"
SMALL = {"num_hidden_layers": 2, "n_routed_experts": 2, "moe_intermediate_size": 64}
EXPERT = "model.layers.1.mlp.experts.1.down_proj"
ATTENTION = "model.layers.1.self_attn"


def audit(folder, names=(), **options):
    def add(config, tensors):
        tensors |= {name: np.ones(4, np.float32) for name in names}

    make_checkpoint(folder, "modelopt-nvfp4", **{**SMALL, "mtp": True, "edit": add, **options})
    check_tensors(Checkpoint(folder), ModelConfig.from_folder(folder), has_mtp=True)


@pytest.mark.parametrize(
    "name",
    [
        f"{EXPERT}.pre_quant_scale",
        f"{EXPERT}.svdquant_lora_a",
        f"{EXPERT}.weight_g_idx",
        f"{EXPERT}.weight_zero_point",
        f"{ATTENTION}.o_proj.bias",
        f"{ATTENTION}.o_proj.weight_scale",
        f"{ATTENTION}.q_b_proj.R1_input.weight",
        "model.layers.0.input_layernorm.bias",
        "model.layers.1.mlp.experts.2.up_proj.weight",
        "model.layers.2.eh_proj.bias",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_would_go_unused_is_refused_by_name(tmp_path, name):
    with pytest.raises(GlmError, match=f"holds {re.escape(name)}, which glm-jax cannot apply"):
        audit(tmp_path, [name])


def test_tensors_that_leave_the_maths_alone_are_let_through(tmp_path, caplog):
    harmless = [
        *(f"{ATTENTION}.{name}" for name in ("k_scale", "v_proj.v_scale", "rotary_emb.inv_freq")),
        f"{ATTENTION}.indexer.wk.weight",  # The config has this layer share an earlier selection.
        "model.layers.2.embed_tokens.weight",
        "model.layers.2.shared_head.head.weight",
        "model.layers.7.self_attn.o_proj.weight",
    ]
    audit(tmp_path, [*harmless, "value_head.weight"])
    assert "Ignoring 1 tensor(s) beside the model, such as value_head.weight" in caplog.text


@pytest.mark.parametrize(
    ("changes", "holds"),
    [
        ({"first_k_dense_replace": 2}, "model.layers.1.mlp holds experts, gate, shared_experts"),
        ({"num_hidden_layers": 3, "indexer_types": None}, "self_attn holds kv_a_layernorm, "),
        (
            {"num_nextn_predict_layers": 1},
            "model.layers holds 2 entries, from 0 to 1",
        ),
    ],
)
def test_where_config_and_tensors_disagree_the_error_says_what_is_there(tmp_path, changes, holds):
    with pytest.raises(GlmError, match=f"files are whole.*{holds}"):
        audit(tmp_path, mtp=False, edit=lambda config, _: config.update(changes))


def groups(**weights):
    group = {"weights": {"type": "float", "num_bits": 8, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"g": group}}


def rotation(location):
    return {"transform_config": {"config_groups": {"R4": {"apply": [{"location": location}]}}}}


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "gptq"}, 'quant_method is "gptq"'),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, 'quant_algo is "NVFP4_AWQ"'),
        ({"quantized_layers": {"mlp": {"quant_algo": "NVFP4_SVD"}}}, "mlp.quant_algo is"),
        ({"quant_method": "fp8", "weight_block_size": [1, 128]}, "weight_block_size is"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt is"),
        ({"format": "pack-quantized"}, "format is"),
        (groups(type="int"), 'g.weights.type is "int"'),
        (groups(symmetric=False), "symmetric is false"),
        (groups(actorder="group"), "actorder is"),
        (groups(num_bits=4, group_size=32), "group_size is 32"),
        (groups(block_structure=[64, 64]), "block_structure is"),
        (rotation("input"), 'R4.location is "input"'),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format is"),
        ({"moe_sparsity_config": {"method": "novice"}}, "moe_sparsity_config is"),
    ],
)
@pytest.mark.parametrize(
    ("file", "key"),
    [("config.json", "quantization_config"), ("hf_quant_config.json", "quantization")],
)
def test_a_setting_that_we_cannot_run_is_refused_by_name(
    tmp_path, file, key, quantization, message
):
    (tmp_path / file).write_text(json.dumps({key: quantization}))
    with pytest.raises(GlmError, match=f"{file}: {key}.*{message}"):
        Checkpoint(tmp_path)


def test_a_rotation_that_is_part_of_the_weights_passes_and_a_new_key_is_named(tmp_path, caplog):
    check_quantization(tmp_path, {"quantization_config": rotation("weight_input") | {"new": 1}})
    assert "does not know quantization_config.['new']" in caplog.text


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="no published configs here")
@pytest.mark.parametrize("name", ["nvidia--GLM-5-NVFP4", "nvidia--GLM-5.2-NVFP4", "*5.2-FP8"])
def test_published_quantization_configs_pass_in_silence(tmp_path, caplog, name):
    for path in PUBLISHED.glob(f"{name}_*.json"):
        (tmp_path / path.name.split("_", 1)[1]).symlink_to(path)
    check_quantization(tmp_path, json.loads((tmp_path / "config.json").read_bytes()))
    assert not caplog.text


def test_mtp_layer_that_the_index_omits_gives_drafts(tmp_path, caplog):
    make_checkpoint(tmp_path, mtp=True, **SMALL)
    expected = Checkpoint(tmp_path).read("model.layers.2.eh_proj.weight")
    move_mtp_layer_out_of_the_index(tmp_path)
    assert Layout.settle(EngineConfig(model=str(tmp_path))).drafts == 3
    np.testing.assert_array_equal(
        Checkpoint(tmp_path).read("model.layers.2.eh_proj.weight"), expected
    )

    (tmp_path / "mtp.safetensors").write_text("version https://git-lfs")
    assert Layout.settle(EngineConfig(model=str(tmp_path))).drafts == 0
    assert "mtp.safetensors is a Git LFS pointer" in caplog.text and "no drafts" in caplog.text


@pytest.mark.parametrize("scale_shape", [(128,), (128, 1)], ids=["ModelOpt", "compressed-tensors"])
def test_experts_with_a_scale_for_each_row_keep_every_scale(tmp_path, scale_shape):
    values = np.random.default_rng(0).normal(size=(128, 128)).astype(ml_dtypes.float8_e4m3fn)
    scales = np.arange(1, 129, dtype=np.float32)
    tensors = {
        f"experts.0.{projection}_proj.{suffix}": tensor
        for projection in ("gate", "up", "down")
        for suffix, tensor in (("weight", values), ("weight_scale", scales.reshape(scale_shape)))
    }
    writer.write_checkpoint(tmp_path, {}, tensors)
    source = CheckpointSource(Checkpoint(tmp_path), 1, 2, np.float32)
    expected = values.astype(np.float32) * scales[:, None]
    up, down = (source.experts(p, 1, (128, 128), a) for a, p in enumerate(["up_proj", "down_proj"]))
    np.testing.assert_array_equal(up.values[0], expected[64:])
    np.testing.assert_array_equal(down.values[0], expected[:, 64:])


def test_stacked_scales_that_cover_both_gate_and_up_are_refused(tmp_path):
    tensors = {
        "mlp.experts.gate_up_proj": np.zeros((2, 192, 128), ml_dtypes.float8_e4m3fn),
        "mlp.experts.gate_up_proj_scale_inv": np.ones((2, 2, 1), np.float32),
    }
    writer.write_checkpoint(tmp_path, {}, tensors)
    with pytest.raises(GlmError, match=r"gate_up_proj_scale_inv .* cannot split"):
        Checkpoint(tmp_path)
