"""What a rank gets from a checkpoint, against plain decoding of the stored tensors."""

import json
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest

from glm_jax._src.weights import checkpoint as source
from glm_jax._src.weights import shards, writer
from glm_jax._src.weights.checkpoint import CheckpointSource
from glm_jax._src.weights.formats import Format
from glm_jax._src.weights.shards import Checkpoint
from tests.support.experts_decoding import decode_experts

E4M3 = ml_dtypes.float8_e4m3fn
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def open_source(folder, tensors, rank=0, ranks=1, dtype=np.float32):
    writer.write_checkpoint(folder, {}, tensors)
    return CheckpointSource(Checkpoint(folder), rank, ranks, dtype)


def random_matrix(shape, seed=0):
    rng = np.random.default_rng(seed)
    ramp = np.outer(np.linspace(1, 3, shape[0]), np.linspace(1, 3, shape[1]))
    return (rng.standard_normal(shape) * ramp * (1 + seed)).astype(np.float32)


def decode(tensors, name):
    """The formats' definitions, on whole tensors and with ml_dtypes' own tables."""
    part = {k.removeprefix(name + "."): v for k, v in tensors.items() if k.startswith(name + ".")}
    weight = part.get("weight", part.get("weight_packed"))
    if weight.dtype == np.uint8:
        codes = np.stack([weight & 15, weight >> 4], axis=-1).reshape(len(weight), -1)
        values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        values *= part["weight_scale"].astype(np.float32).repeat(16, axis=1)
        return values * part.get("weight_scale_2", 1) / part.get("weight_global_scale", 1)
    values = weight.astype(np.float32)
    if "weight_scale_inv" in part:
        scales = np.kron(part["weight_scale_inv"], np.ones((128, 128), np.float32))
        return values * scales[: len(values), : values.shape[1]]
    return values * part.get("weight_scale", 1)


def expert_tensors(shape, format_of, count=3):
    tensors = {}
    for expert in range(count):
        for i, projection in enumerate(PROJECTIONS):
            matrix = random_matrix(shape[::-1] if i == 2 else shape, seed=3 * expert + i)
            name = f"experts.{expert}.{projection}"
            tensors |= writer.encode_matrix(name, matrix, format_of(expert, projection))
    return tensors


@pytest.mark.parametrize("format", Format, ids=lambda format: format.name)
@pytest.mark.parametrize(("split", "ranks"), [(None, 4), (0, 4), (1, 4), (1, 16)])
def test_slices_that_cut_through_blocks_keep_their_scales(
    tmp_path, monkeypatch, format, split, ranks
):
    monkeypatch.setattr(source, "_BAND_VALUES", 5000)
    monkeypatch.setattr(shards, "_SCRATCH_BYTES", 3000)
    shape = (300, 336)  # At 16 ranks a slice even starts inside a byte of FP4.
    tensors = writer.encode_matrix("m", random_matrix(shape), format)
    whole = decode(tensors, "m")
    for rank in range(ranks):
        actual = open_source(tmp_path, tensors, rank, ranks).matrix("m", shape, split)
        expected = whole if split is None else np.split(whole, ranks, split)[rank]
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("format", "tolerance"),
    [
        (Format.DENSE, 0.003),
        (Format.FP8_BLOCK, 0.03),
        (Format.FP8_TENSOR, 0.03),
        (Format.MODELOPT_NVFP4, 0.11),
        (Format.COMPRESSED_TENSORS_NVFP4, 0.11),
    ],
)
def test_written_matrix_comes_back_within_its_formats_error(tmp_path, format, tolerance):
    matrix = random_matrix((200, 272))
    matrix[:128, :128] = 0
    loaded = open_source(tmp_path, writer.encode_matrix("m", matrix, format), dtype="bfloat16")
    actual = loaded.matrix("m", matrix.shape)
    assert actual.dtype == ml_dtypes.bfloat16
    assert np.linalg.norm(np.float32(actual) - matrix) < tolerance * np.linalg.norm(matrix)


@pytest.mark.parametrize(
    ("stored", "width", "expected"),
    [
        (Format.MODELOPT_NVFP4, 256, "nvfp4"),
        (Format.COMPRESSED_TENSORS_NVFP4, 256, "nvfp4"),
        (Format.FP8_BLOCK, 256, "fp8"),
        (Format.FP8_TENSOR, 256, "fp8"),
        (Format.DENSE, 256, "dense"),
        (Format.MODELOPT_NVFP4, 32, "dense"),  # A rank's 8 columns are half a block.
        (Format.FP8_BLOCK, 128, "dense"),
    ],
)
def test_experts_stay_quantized_where_slices_are_whole_blocks(tmp_path, stored, width, expected):
    tensors = expert_tensors((width, 192), lambda *_: stored)
    for rank in range(4):
        weights = open_source(tmp_path, tensors, rank, 4)
        for projection, shape, split in [("up", (width, 192), 0), ("down", (192, width), 1)]:
            experts = weights.experts(f"{projection}_proj", 3, shape, split)
            whole = np.stack([decode(tensors, f"experts.{e}.{projection}_proj") for e in range(3)])
            assert experts.format == expected
            np.testing.assert_allclose(
                decode_experts(experts), np.split(whole, 4, split + 1)[rank], rtol=1e-6
            )


def test_one_expert_in_another_format_makes_the_whole_layer_dense(tmp_path):
    def format_of(expert, projection):
        odd_one = (expert, projection) == (1, "down_proj")
        return Format.FP8_BLOCK if odd_one else Format.MODELOPT_NVFP4

    tensors = expert_tensors((64, 64), format_of)
    weights = open_source(tmp_path, tensors)
    for projection in PROJECTIONS:
        experts = weights.experts(projection, 3, (64, 64), None)
        assert experts.format == "dense"
        expected = decode(tensors, f"experts.1.{projection}")
        np.testing.assert_allclose(experts.values[1], expected, rtol=1e-6)


@pytest.mark.parametrize("format", [Format.MODELOPT_NVFP4, Format.COMPRESSED_TENSORS_NVFP4])
def test_gate_and_up_keep_their_own_global_scales(tmp_path, format):
    ones = np.full((64, 32), 0x22, np.uint8), np.ones((64, 4), E4M3)
    tensors = {}
    for projection, scale in zip(PROJECTIONS, (0.5, 2, 1)):
        tensors |= writer.nvfp4_tensors(f"experts.0.{projection}", *ones, scale, format)
    weights = open_source(tmp_path, tensors)
    assert (decode_experts(weights.experts("gate_proj", 1, (64, 64), 0)) == 0.5).all()
    assert (decode_experts(weights.experts("up_proj", 1, (64, 64), 0)) == 2).all()


def test_last_partial_fp8_block_keeps_its_scale(tmp_path):
    tensors = {
        "kv_a_proj_with_mqa.weight": np.ones((576, 128), E4M3),
        "kv_a_proj_with_mqa.weight_scale_inv": np.arange(1, 6, dtype=np.float32)[:, None],
    }
    matrix = np.asarray(open_source(tmp_path, tensors).matrix("kv_a_proj_with_mqa", (576, 128)))
    assert (matrix[127] == 1).all() and (matrix[128] == 2).all() and (matrix[512:] == 5).all()


def test_float32_router_bias_survives_bfloat16_activations(tmp_path):
    bias = np.array([6.99, 7.01], np.float32)
    weights = open_source(tmp_path, {"mlp.gate.bias": bias}, dtype="bfloat16")
    np.testing.assert_array_equal(weights.scope("mlp").scope("gate").vector("bias", 2), bias)


def test_arrays_land_on_the_default_device(tmp_path):
    weights = open_source(tmp_path, writer.encode_matrix("m", np.eye(4), Format.DENSE))
    device = jax.devices("cpu")[-1]
    with jax.default_device(device):
        assert weights.matrix("m", (4, 4)).devices() == {device}


def test_abstract_source_gives_the_real_shapes_without_reading(tmp_path, monkeypatch):
    def load(weights):
        experts = weights.experts("down_proj", 3, (192, 256), 1)
        return experts, weights.matrix("experts.0.up_proj", (256, 192), 0)

    tensors = expert_tensors((256, 192), lambda *_: Format.MODELOPT_NVFP4)
    real = load(open_source(tmp_path, tensors, 1, 4))
    abstract = CheckpointSource(Checkpoint(tmp_path), 1, 4, np.float32, abstract=True)
    monkeypatch.delattr(shards.os, "preadv")
    shapes = jax.eval_shape(lambda: load(abstract))
    assert [(a.shape, a.dtype) for a in jax.tree.leaves(shapes)] == [
        (a.shape, a.dtype) for a in jax.tree.leaves(real)
    ]


@pytest.mark.parametrize("split", [0, 1])
def test_host_memory_follows_the_slice_and_not_the_tensor(tmp_path, monkeypatch, split):
    monkeypatch.setattr(source, "_THREADS", 2)
    matrix = np.zeros((4096, 4096), ml_dtypes.bfloat16)
    weights = open_source(tmp_path, {"m.weight": matrix}, 3, 8, "bfloat16")
    tracemalloc.start()
    try:
        weights.matrix("m", matrix.shape, split)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert matrix.nbytes / 8 <= peak < matrix.nbytes / 4


def test_as_many_tensors_as_the_published_nvfp4_checkpoint(tmp_path):
    names = [f"model.layers.{i // 3072}.mlp.experts.{i % 3072}.scale" for i in range(232_385)]
    header = json.dumps(
        {
            name: {"dtype": "F32", "shape": [1], "data_offsets": [4 * i, 4 * i + 4]}
            for i, name in enumerate(names)
        }
    ).encode()
    data = np.arange(len(names), dtype="<f4").tobytes()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    checkpoint = Checkpoint(tmp_path)
    assert len(checkpoint) == len(names)
    assert checkpoint.read(names[200_000]) == 200_000
    assert checkpoint.has_prefix("model.layers.75")
    assert not checkpoint.has_prefix("model.layers.76")
    assert not checkpoint.has_prefix("model.layers.7.mlp.exp")
