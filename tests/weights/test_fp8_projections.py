"""`--dense-weight-dtype`: which matrices are held in FP8, and with what values."""

import jax
import numpy as np
import pytest

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.ops.fp8_matrix import Fp8Matrix, pack_matrix, plain_matrix
from glm_jax._src.ops.moe.packing import pack_shared_expert, unpack
from glm_jax._src.runner.layout import Layout
from glm_jax._src.weights import writer
from glm_jax._src.weights.checkpoint import CheckpointSource
from glm_jax._src.weights.formats import Format
from glm_jax._src.weights.shards import Checkpoint
from tests.support.checkpoints import make_checkpoint

NAME, SHAPE = "proj", (192, 1536)
WEIGHTS = np.random.default_rng(0).standard_normal(SHAPE, np.float32) * np.arange(1, 1537)


def source(folder, format, dense_dtype, rank=0, ranks=1):
    tensors = writer.encode_matrix(NAME, WEIGHTS.astype(jax.numpy.bfloat16), format)
    writer.write_checkpoint(folder, {}, tensors)
    return CheckpointSource(Checkpoint(folder), rank, ranks, np.float32, dense_dtype=dense_dtype)


@jax.jit
def through_packing(matrix):
    return plain_matrix(pack_matrix(matrix), np.zeros((1, matrix.values.shape[1]), np.float32))


@pytest.mark.parametrize("format", [Format.FP8_BLOCK, Format.FP8_TENSOR])
@pytest.mark.parametrize("split", [0, 1])
def test_stored_fp8_keeps_every_value_in_a_slice_that_starts_inside_a_tile(tmp_path, format, split):
    rank = source(tmp_path, format, "auto", rank=3, ranks=8)
    packed = through_packing(rank.projection(NAME, SHAPE, split))
    np.testing.assert_array_equal(packed, rank.matrix(NAME, SHAPE, split))


def test_a_slice_that_cuts_a_run_of_columns_is_widened(tmp_path):
    rank = source(tmp_path, Format.FP8_BLOCK, "auto", rank=1, ranks=16)
    assert not isinstance(rank.projection(NAME, SHAPE, 1), Fp8Matrix)


@pytest.mark.parametrize(
    ("format", "ranks", "stays"),
    [(Format.FP8_BLOCK, 3, True), (Format.FP8_BLOCK, 2, False), (Format.FP8_CHANNEL, 1, False)],
)
@pytest.mark.parametrize("dense_dtype", ["auto", "fp8"])
def test_a_shared_expert_gets_one_scale_a_block(tmp_path, format, ranks, stays, dense_dtype):
    tensors = writer.encode_matrix(NAME, (WEIGHTS.T * np.arange(1, 193)).T, format)
    writer.write_checkpoint(tmp_path, {}, tensors)
    rank = CheckpointSource(Checkpoint(tmp_path), ranks - 1, ranks, np.float32, False, dense_dtype)
    matrix = rank.projection(NAME, SHAPE, 0, by_block=True)
    assert isinstance(matrix, Fp8Matrix) == (stays or dense_dtype == "fp8")
    if isinstance(matrix, Fp8Matrix):
        packed = pack_shared_expert(matrix, matrix, matrix).down
        np.testing.assert_array_equal(unpack(packed)[: len(matrix.values)], matrix.widened())


def test_quantizing_at_load_gives_the_values_of_an_fp8_checkpoint(tmp_path):
    quantized = source(tmp_path / "a", Format.DENSE, "fp8", 1, 4).projection(NAME, SHAPE, 1)
    published = source(tmp_path / "b", Format.FP8_BLOCK, "bfloat16", 1, 4).matrix(NAME, SHAPE, 1)
    np.testing.assert_array_equal(through_packing(quantized), published)


PROJECTIONS = {"query_up", "output", "mlp_gate_up", "mlp_down"}
WITH_EXPERTS = {"down", "query_up", "output", "shared_gate_up", "shared_down"}


@pytest.mark.parametrize(
    ("recipe", "dense_dtype", "expected"),
    [
        ("fp8-block", "bfloat16", (set(), set())),
        ("fp8-block", "auto", (PROJECTIONS, WITH_EXPERTS)),
        ("modelopt-mixed", "auto", ({"mlp_gate_up", "mlp_down"}, set())),
        ("modelopt-nvfp4", "fp8", (PROJECTIONS | {"down"}, WITH_EXPERTS)),
        ("fp8-block", "fp8", (PROJECTIONS | {"down"}, WITH_EXPERTS)),
    ],
)
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_setting_chooses_the_fp8_stacks(tmp_path, recipe, dense_dtype, expected, load_format):
    """Layer 0 has an indexer and a dense MLP, and layer 1 neither."""
    if (recipe, load_format) == ("modelopt-mixed", "dummy"):
        expected = (set(), set())  # A config does not say which of its dense matrices are FP8.
    folder = make_checkpoint(tmp_path, recipe, num_hidden_layers=2)
    config = EngineConfig(str(folder), dense_weight_dtype=dense_dtype, load_format=load_format)
    (store,) = Layout.settle(config).stores.values()
    found = {"0": set(), "1": set()}
    for module, arrays in store.modules(store.shapes).items():
        for name, array in arrays.items():
            if array.dtype in (np.uint8, np.uint32) and not name.startswith("expert_"):
                found[module.split(".")[2]].add(name)
    assert tuple(found.values()) == expected
