import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax._src.core.errors import KernelUnavailableError
from glm_jax._src.ops.fp8_matrix import Fp8Matrix, pack_matrix
from glm_jax._src.ops.layer_slice import LayerSlice
from glm_jax._src.ops.linear import gated_mlp_cuda, interleave_rows, linear_cuda, plain_matrix_cuda
from glm_jax._src.weights.quantize import to_fp8_matrix
from tests.support.experts import mlp, run_kernel, worst_row_error

emulated = functools.partial(pytest.param, marks=pytest.mark.emulated)


def normal(seed, rows, columns, scale=1.0):
    values = np.random.default_rng(seed).standard_normal((rows, columns), np.float32)
    return (values * scale).astype(jnp.bfloat16)


def stored(matrix, fp8):
    """The weights as the kernel takes them, and their values."""
    if not fp8:
        return matrix, matrix.astype(np.float32)
    quantized = to_fp8_matrix(matrix)
    # Neighbouring rows and runs of columns get different scales.
    spread = np.random.default_rng(0).uniform(0.5, 2, quantized.scales.shape).astype(np.float32)
    values, scales = np.asarray(quantized.values), np.asarray(quantized.scales) * spread
    packed = jax.jit(pack_matrix)(type(quantized)(values, scales))
    return packed, values.astype(np.float32) * scales.repeat(64, axis=1)


FORMATS = pytest.mark.parametrize("fp8", [False, True], ids=["bfloat16", "fp8"])


@pytest.mark.gpu
@FORMATS
@pytest.mark.parametrize(
    ("tokens", "n", "k"),
    [
        emulated(1, 8, 64),
        emulated(5, 72, 1344),  # a cluster, a short last step and a ragged last group of rows
        emulated(13, 9, 448),
        emulated(28, 64, 192),
        emulated(19, 202, 2432),  # a ragged cluster of four
        emulated(9, 2624, 2048),  # half-empty tiles, and a ring that wraps
        emulated(17, 9000, 832),  # more blocks than multiprocessors
        (4, 2624, 6144),
        (28, 2784, 6144),
        (12, 4096, 2048),
        (17, 8192, 2048),
        (32, 6144, 4096),
        (4, 38720, 6144),
    ],
)
def test_kernel_matches_numpy(tokens, n, k, fp8):
    x, (w, values) = normal(0, tokens, k), stored(normal(1, n, k), fp8)
    expected = x.astype(np.float32) @ values.T

    def both(x, w):
        return [linear_cuda(x, w, out_dtype=t) for t in (jnp.float32, None)]

    wide, narrow = run_kernel("glm_linear", both, x, w)
    assert worst_row_error(wide, expected) < 2e-5
    if tokens > 16 and not fp8:
        # wide.cu gives these BF16 results, and sums in another order.
        np.testing.assert_allclose(np.float32(narrow), wide, rtol=2**-8, atol=1e-3)
    else:
        np.testing.assert_array_equal(narrow, np.asarray(wide).astype(jnp.bfloat16))


@pytest.mark.gpu
@FORMATS
@pytest.mark.parametrize(
    ("tokens", "hidden", "width"), [emulated(3, 128, 192), (4, 6144, 3072), (32, 6144, 3072)]
)
def test_mlp_kernel_matches_numpy_and_keeps_nan_in_its_row(tokens, hidden, width, fp8):
    x = normal(0, tokens, hidden)
    x[-1] = np.nan
    gate, up = (normal(seed, width, hidden, hidden**-0.5) for seed in (1, 2))
    gate_up, pairs = stored(np.asarray(interleave_rows(gate, up)), fp8)
    down, down_values = stored(normal(3, hidden, width, width**-0.5), fp8)
    out = run_kernel("glm_gated_mlp", gated_mlp_cuda, x, gate_up, down)
    assert worst_row_error(out[:-1], mlp(x[:-1], pairs[0::2], pairs[1::2], down_values)) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("with_gains", [False, True])
@pytest.mark.parametrize(("n", "k"), [emulated(1, 64), emulated(37, 576), (2784, 6144)])
def test_widening_rounds_each_weight_once(n, k, with_gains):
    rng = np.random.default_rng(0)
    finite_codes = np.setdiff1d(np.arange(256), [0x7F, 0xFF]).astype(np.uint8)
    values = rng.choice(finite_codes, (n, k)).view(jnp.float8_e4m3fn)
    scales = rng.uniform(1e-4, 2, (n, k // 64)).astype(np.float32)
    gains = normal(1, 1, k)[0] if with_gains else None
    packed = jax.jit(pack_matrix)(Fp8Matrix(values, scales))

    def second_layer(stack, x, gains):
        return plain_matrix_cuda(LayerSlice(stack, np.int32(1)), x, gains)

    actual = run_kernel(
        "glm_widen", second_layer, jnp.stack([~packed, packed]), normal(2, 3, k), gains
    )
    expected = values.astype(np.float32) * scales.repeat(64, axis=1)
    if with_gains:
        expected *= gains.astype(np.float32)
    np.testing.assert_array_equal(actual, expected.astype(jnp.bfloat16))


@pytest.mark.gpu
@pytest.mark.emulated
def test_an_mlp_of_many_tokens_widens_fp8_weights_by_the_kernel():
    x = normal(0, 33, 128)
    gate_up, pairs = stored(normal(1, 2 * 192, 128, 128**-0.5), fp8=True)
    down, down_values = stored(normal(2, 128, 192, 192**-0.5), fp8=True)
    out = run_kernel("glm_widen", gated_mlp_cuda, x, gate_up, down)
    assert worst_row_error(out, mlp(x, pairs[0::2], pairs[1::2], down_values)) < 1e-2


@pytest.mark.parametrize(
    ("dtype", "k", "message"), [(jnp.float32, 64, "float32"), (jnp.bfloat16, 96, "not 96")]
)
def test_kernel_refuses_what_it_cannot_run(dtype, k, message):
    operand = jax.ShapeDtypeStruct((8, k), dtype)
    with pytest.raises(KernelUnavailableError, match=message):
        jax.eval_shape(linear_cuda, operand, operand)
