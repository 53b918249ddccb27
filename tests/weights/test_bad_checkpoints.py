"""A bad checkpoint is refused before any loading, with the file or tensor named."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from glm_jax import LLM, GlmError
from glm_jax._src.runner.stage import Stage
from glm_jax._src.weights import writer
from glm_jax._src.weights.checkpoint import CheckpointSource
from glm_jax._src.weights.formats import Format
from glm_jax._src.weights.shards import INDEX_FILE, Checkpoint
from tests.support.checkpoints import make_checkpoint, make_config

SHARD = "model-00002-of-00003.safetensors"
EXPERT = "model.layers.3.mlp.experts.7.down_proj"
O_PROJ = "model.layers.2.self_attn.o_proj"


@pytest.fixture
def refuses(monkeypatch):
    def check(folder, message, **options):
        with pytest.raises(GlmError, match=message):
            LLM(folder, **options).close()

    monkeypatch.setattr(Stage, "load", lambda *_: pytest.fail("loading began"))
    return check


def rewrite(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def remove_with_index(path):
    path.unlink()
    path.with_name(INDEX_FILE).unlink()


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (SHARD, lambda path: path.unlink(), "is missing"),
        (SHARD, remove_with_index, "is missing"),
        (SHARD, rewrite(lambda data: data[:-1]), "is cut short"),
        (SHARD, rewrite(lambda data: data[:100]), "is cut short"),
        (SHARD, rewrite(lambda data: b""), "is cut short"),
        (SHARD, rewrite(lambda data: data.replace(b'"dtype"', b'"dtype ', 1)), "damaged header"),
        (SHARD, rewrite(lambda data: data.replace(b'"F32"', b'"F16"', 1)), "damaged header"),
        (SHARD, rewrite(lambda data: b"<!DOCTYPE html>"), "not a safetensors file"),
        (SHARD, rewrite(lambda data: b"version https://git-lfs"), "Git LFS pointer"),
        (INDEX_FILE, rewrite(lambda data: data[:-20]), "line"),
        (INDEX_FILE, rewrite(lambda data: b"{}"), "weight_map"),
        ("config.json", rewrite(lambda data: data[:-20]), "line"),
        ("config.json", rewrite(lambda data: data.replace(b"glm_moe_dsa", b"llama")), "'llama'"),
        ("config.json", lambda path: path.unlink(), "not a checkpoint"),
    ],
)
def test_damaged_file_is_named(tmp_path, refuses, file, damage, message):
    make_checkpoint(tmp_path, "modelopt-nvfp4")
    damage(tmp_path / file)
    refuses(tmp_path, f"{re.escape(file)}.*{message}")


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        ("bf16", "lm_head.weight"),
        ("bf16", f"{EXPERT}.weight"),
        ("bf16", "model.layers.2.self_attn.indexer.k_norm.bias"),
        ("bf16", "model.layers.4.eh_proj.weight"),
        ("modelopt-nvfp4", f"{EXPERT}.weight_scale"),
        ("modelopt-nvfp4", f"{EXPERT}.weight_scale_2"),
        ("compressed-nvfp4", f"{EXPERT}.weight_packed"),
        ("compressed-nvfp4", f"{EXPERT}.weight_global_scale"),
        ("fp8-block", f"{O_PROJ}.weight_scale_inv"),
        ("fp8-block", "model.layers.4.mlp.experts.0.up_proj.weight_scale_inv"),
        ("fp8-tensor", f"{O_PROJ}.weight_scale"),
    ],
)
def test_missing_tensor_or_scale_is_named(tmp_path, refuses, recipe, name):
    make_checkpoint(tmp_path, recipe, mtp=True, edit=lambda _, tensors: tensors.pop(name))
    refuses(tmp_path, rf"lacks .*{re.escape(name)}\b", num_speculative_tokens=1)


@pytest.mark.parametrize(
    ("recipe", "name", "change", "message"),
    [
        ("bf16", f"{O_PROJ}.weight", np.transpose, r"shape \[256, 128\].* \[128, 256\]"),
        ("bf16", "model.norm.weight", lambda x: x[1:], r"shape \[127\].* \[128\]"),
        ("bf16", f"{O_PROJ}.weight", lambda x: x.astype(np.int32), "is I32"),
        ("modelopt-nvfp4", f"{EXPERT}.weight_scale", lambda x: x[:, ::2], r"shape \[128, 8\]"),
        ("modelopt-nvfp4", f"{EXPERT}.weight_scale", lambda x: x.view(np.uint8), "is U8"),
        ("fp8-block", f"{O_PROJ}.weight_scale_inv", np.transpose, r"shape \[2, 1\]"),
    ],
)
def test_wrong_shape_or_type_is_named(tmp_path, refuses, recipe, name, change, message):
    def edit(config, tensors):
        tensors[name] = change(tensors[name])

    refuses(make_checkpoint(tmp_path, recipe, edit=edit), f"{re.escape(name)} in .*{message}")


def test_config_of_another_size_is_refused(tmp_path, refuses):
    make_checkpoint(tmp_path, edit=lambda config, _: config.update(moe_intermediate_size=128))
    refuses(tmp_path, r"model.layers.1.mlp.*config.json implies \[128, 128\]")


def test_tensor_parallel_size_that_does_not_divide_is_refused(tmp_path, refuses):
    make_checkpoint(tmp_path, num_attention_heads=6)
    refuses(tmp_path, "4 does not divide num_attention_heads = 6", tensor_parallel_size=4)


def test_config_without_weights_points_to_dummy_weights(tmp_path, refuses):
    (tmp_path / "config.json").write_text(json.dumps(make_config()))
    refuses(tmp_path, "--load-format dummy")


def test_command_line_prints_the_cause_and_no_traceback(tmp_path):
    make_checkpoint(tmp_path, edit=lambda _, tensors: tensors.pop(f"{EXPERT}.weight"))
    command = [sys.executable, "-m", "glm_jax", "generate", tmp_path, "-tp", "2", "--prompt", "Hi"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode != 0 and not done.stdout
    assert f"{EXPERT}.weight" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("scale", [0, np.nan, np.inf])
def test_unusable_global_scale_is_named(tmp_path, scale):
    tensors = writer.encode_matrix("m", np.eye(16), Format.COMPRESSED_TENSORS_NVFP4)
    tensors["m.weight_global_scale"][:] = scale
    writer.write_checkpoint(tmp_path, {}, tensors)
    with pytest.raises(GlmError, match=r"m\.weight_global_scale"):
        CheckpointSource(Checkpoint(tmp_path), 0, 1, np.float32).matrix("m", (16, 16))


def test_shard_cut_after_opening_is_named(tmp_path):
    writer.write_checkpoint(tmp_path, {}, {"v": np.ones(100, np.float32)})
    checkpoint = Checkpoint(tmp_path)
    rewrite(lambda data: data[:-4])(tmp_path / "model.safetensors")
    with pytest.raises(GlmError, match=r"model\.safetensors is cut short inside v"):
        checkpoint.read("v")
