"""The packed layout and the routed experts, against NumPy on the matrices as they are stored."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax._src.core.errors import KernelUnavailableError
from glm_jax._src.ops.kernels import HOPPER, PORTABLE, REFERENCE
from glm_jax._src.ops.moe.packing import pack_experts, project
from glm_jax._src.ops.moe.stored import StoredExperts
from tests.support.experts import (
    decode,
    expected_rows,
    random_experts,
    random_routes,
    require_hopper,
    rows_by_route,
    run_kernel,
    worst_row_error,
)

emulated = functools.partial(pytest.param, marks=pytest.mark.emulated)
BOTH_KERNELS = [
    REFERENCE,
    pytest.param(PORTABLE, marks=[pytest.mark.gpu, pytest.mark.emulated]),
]
# BF16 activations and results are off by 0.2% each; FP8 weights are also rounded to BF16.
BF16_ERROR = 8e-3


def run(kernels, x, ids, experts):
    function = kernels.routed_experts
    if kernels is REFERENCE:
        return rows_by_route(*jax.jit(function)(x, ids, experts))
    handler = "glm_hopper_experts" if kernels is HOPPER else "glm_routed_experts"
    return rows_by_route(*run_kernel(handler, function, x, ids, experts))


def tokens_and_routes(tokens, hidden, count, top_k, dtype=jnp.bfloat16):
    """The second token, if there is one, is padding full of NaN."""
    rng = np.random.default_rng(tokens)
    x = rng.standard_normal((tokens, hidden), np.float32).astype(dtype)
    ids = random_routes(rng, tokens, count, top_k)
    x[1:2], ids[1:2] = np.nan, -1
    return x, ids


@pytest.mark.parametrize(
    ("format", "tokens", "hidden", "width"),
    [("nvfp4", 4, 96, 16), ("fp8", 200, 128, 128), ("dense", 1, 72, 40)],
)
def test_reference_is_exact_in_float32(format, tokens, hidden, width):
    stored = random_experts(format, 5, hidden, width, jnp.float32)
    x, ids = tokens_and_routes(tokens, hidden, 5, 4, np.float32)
    rows = run(REFERENCE, x, ids, pack_experts(*stored))
    assert worst_row_error(rows, expected_rows(x, ids, stored)) < 3e-6


@pytest.mark.parametrize("kernels", BOTH_KERNELS)
def test_gate_and_up_keep_their_own_global_scales(kernels):
    def ones(scale):
        codes, blocks = np.full((1, 64, 32), 0x22, np.uint8), np.ones((1, 64, 4), jnp.float8_e4m3fn)
        return StoredExperts("nvfp4", codes, blocks, np.float32([scale]))

    experts = pack_experts(ones(0.5), ones(2), ones(1))
    x = np.eye(1, 64, dtype=jnp.bfloat16)
    rows = run(kernels, x, np.zeros((1, 1), np.int32), experts)
    np.testing.assert_allclose(rows, 64 * 0.5 / (1 + np.exp(-0.5)) * 2, rtol=BF16_ERROR)


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.parametrize("tokens", [1, 4], ids=["scaled sums", "scaled weights"])
@pytest.mark.parametrize("scale", [2.0**-9, 7 * 2.0**-9, 448], ids=["least", "subnormal", "most"])
def test_every_code_keeps_its_value_at_the_ends_of_the_scales(tokens, scale):
    """Each row of weights has one code, and a token picks one column."""

    def matrix(codes):
        blocks = np.full((1, 64, 4), scale, jnp.float8_e4m3fn)
        values = np.broadcast_to(np.uint8(codes * 0x11)[:, None], (1, 64, 32))
        return StoredExperts("nvfp4", values, blocks, np.float32([1 / scale]))

    rows = np.arange(64)
    stored = [matrix(rows % 8), matrix(rows % 8), matrix(rows % 16)]
    x, ids = np.eye(tokens, 64, dtype=jnp.bfloat16), np.zeros((tokens, 1), np.int32)
    actual = run(PORTABLE, x, ids, pack_experts(*stored))
    np.testing.assert_allclose(actual, expected_rows(x, ids, stored), rtol=BF16_ERROR)


@pytest.mark.gpu
@pytest.mark.emulated
def test_fewer_multiprocessors_give_the_same_bits():
    """Two blocks claim most down items in bundles, of which a tile's last is short."""
    experts = pack_experts(*random_experts("nvfp4", 5, 1088, 64, jnp.bfloat16))
    x, ids = tokens_and_routes(4, 1088, 5, 4)
    held = functools.partial(PORTABLE.routed_experts, max_sms=2)
    rows = rows_by_route(*run_kernel("glm_routed_experts", held, x, ids, experts))
    np.testing.assert_array_equal(rows, run(PORTABLE, x, ids, experts))


def test_packing_changes_no_weight():
    stored = random_experts("nvfp4", 5, 96, 16, jnp.float32)
    experts = pack_experts(*stored)
    matrix = jax.jit(project)(np.eye(128), experts.gate_up[3]).T[1:32:2, :96]
    np.testing.assert_array_equal(matrix * experts.scales[3, 1], decode(stored[1], 3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "tokens", "count", "top_k", "hidden", "width"),
    [
        emulated("nvfp4", 1, 4, 2, 1088, 64),  # a second stage with one block in it
        emulated("nvfp4", 35, 3, 2, 64, 320),  # several tiles an expert
        emulated("nvfp4", 24, 128, 4, 320, 320),  # tall items, of which a tile's last is short
        emulated("fp8", 16, 64, 4, 192, 512),
        emulated("fp8", 20, 2, 2, 320, 64),
        emulated("dense", 35, 2, 2, 320, 64),
        emulated("nvfp4", 130, 3, 1, 320, 64),  # the grouped GEMM from here
        emulated("fp8", 130, 2, 1, 64, 64),
        emulated("dense", 130, 1, 1, 192, 64),
        emulated("nvfp4", 260, 9, 8, 64, 64),  # two blocks share the grouping
        ("nvfp4", 128, 32, 8, 1024, 2048),
        ("dense", 128, 64, 8, 1024, 512),
        ("fp8", 1000, 16, 8, 1024, 192),
    ],
)
def test_kernels_match_numpy(format, tokens, count, top_k, hidden, width):
    stored = random_experts(format, count, hidden, width)
    x, ids = tokens_and_routes(tokens, hidden, count, top_k)
    rows = run(PORTABLE, x, ids, pack_experts(*stored))
    assert worst_row_error(rows, expected_rows(x, ids, stored)) < BF16_ERROR


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "width"), [("nvfp4", 512), ("fp8", 256), ("dense", 256)])
def test_hopper_kernel_matches_numpy_at_every_height_of_tile(format, width):
    require_hopper()
    heights = [*range(1, 153, 8), 8, 0, 128, 152, 153, 305]
    ids = np.repeat(np.arange(len(heights), dtype=np.int32), heights)
    x, _ = tokens_and_routes(len(ids) + 1, 768, 1, 1)
    ids = np.insert(np.random.default_rng(0).permutation(ids), 1, -1)[:, None]
    stored = random_experts(format, len(heights), 768, width)
    rows = run(HOPPER, x, ids, pack_experts(*stored))
    assert worst_row_error(rows, expected_rows(x, ids, stored)) < BF16_ERROR


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(2, 256, 256), (129, 256, 64)])
def test_hopper_set_leaves_other_shapes_to_the_portable_kernels(tokens, hidden, width):
    experts = jax.eval_shape(lambda: pack_experts(*random_experts("nvfp4", 2, hidden, width)))
    program = jax.jit(HOPPER.routed_experts).lower(
        *tokens_and_routes(tokens, hidden, 2, 1), experts
    )
    assert "glm_routed_experts" in program.as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", [PORTABLE, HOPPER], ids=["portable", "hopper"])
@pytest.mark.parametrize(
    ("format", "count", "batches"),
    [("nvfp4", 256, (4, 128, 2048)), ("fp8", 48, (28, 512)), ("dense", 24, (1, 512))],
)
def test_kernels_match_the_reference_at_real_shapes_and_repeat_their_bits(
    kernels, format, count, batches
):
    if kernels is HOPPER:
        require_hopper()
    experts = pack_experts(*random_experts(format, count, 6144, 512))

    def by_route(kernels, x, ids, experts):
        rows, route_map = kernels.routed_experts(x, ids, experts)
        return jnp.where(route_map[..., None] < 0, 0, rows[route_map]).astype(jnp.float32)

    kernel, reference = (
        jax.jit(functools.partial(by_route, each)) for each in (kernels, REFERENCE)
    )
    for tokens in batches:
        x, spread = tokens_and_routes(tokens, 6144, count, 8)
        crowded = np.where(spread < 0, -1, count - 1 - np.arange(8, dtype=np.int32))
        for ids in (spread, crowded, np.full_like(spread, -1)):
            rows = kernel(x, ids, experts)
            assert worst_row_error(rows, reference(x, ids, experts)) < BF16_ERROR
            assert all(jnp.array_equal(kernel(x, ids, experts), rows) for _ in range(10))


def test_kernel_refuses_float32():
    experts = jax.eval_shape(lambda: pack_experts(*random_experts("nvfp4", 2, 64, 64)))
    x, ids = tokens_and_routes(1, 64, 2, 1, np.float32)
    with pytest.raises(KernelUnavailableError, match="bfloat16, not float32"):
        PORTABLE.routed_experts(x, ids, experts)
