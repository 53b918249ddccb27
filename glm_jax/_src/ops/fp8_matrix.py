"""How a projection's FP8 weights lie on the device. `custom_calls/linear/linear.cu` reads the same.

A packed matrix is uint8 [steps, N, 272]. A step is 256 columns, so that a run of rows is one piece
of memory. Each row has the step's E4M3 codes, then a float32 scale for every 64 of them.
"""

import dataclasses

import einops
import jax
import jax.numpy as jnp

from glm_jax._src.ops.layer_slice import Operand, as_array, read_layer
from glm_jax._src.ops.moe.stored import FP8_BLOCK

_STEP = 256
# Of 16 columns, a lane feeds the tensor cores pair q and pair q + 4. Their codes share a word, each
# pair's 16 bits apart, where two BF16 values want them.
_PLAIN, _PACKED = "n (step run half q e)", "step n (run q e half)"
_SIZES = {"run": _STEP // 16, "half": 2, "q": 4, "e": 2}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8Matrix:
    """A rank's slice of a projection, before packing. A weight is its value times a scale."""

    values: jax.Array  # E4M3 [N, K]
    scales: jax.Array  # float32 [N, K/64], rounded up

    def widened(self) -> jax.Array:
        """Float32 [N, K]."""
        scales = jnp.repeat(self.scales, FP8_BLOCK, axis=1)[:, : self.values.shape[1]]
        return self.values.astype(jnp.float32) * scales


def pack_matrix(matrix: jax.Array | Fp8Matrix) -> jax.Array:
    """Changes no value. A plain matrix stays as it is."""
    if not isinstance(matrix, Fp8Matrix):
        return matrix

    def padded(x: jax.Array, multiple: int) -> jax.Array:
        return jnp.pad(x, ((0, 0), (0, -x.shape[1] % multiple)))

    codes = padded(matrix.values.view(jnp.uint8), _STEP)
    codes = einops.rearrange(codes, f"{_PLAIN} -> {_PACKED}", **_SIZES)
    scales = padded(matrix.scales, _STEP // FP8_BLOCK).view(jnp.uint8)
    scales = einops.rearrange(scales, "n (step b) -> step n b", step=len(codes))
    return jnp.concatenate([codes, scales], axis=2)


def is_fp8(w: Operand) -> bool:
    return w.dtype == jnp.uint8


def count_rows(w: Operand) -> int:
    return w.shape[-2]


def plain_matrix(w: Operand, x: jax.Array, gains: Operand | None = None) -> jax.Array:
    """[N, K], for XLA's product with `x` [T, K]. FP8 is widened to the type of `x`.

    `gains` [K] multiply the columns of an FP8 matrix, whose codes could not take them in.
    """
    if not is_fp8(w):
        return as_array(w)
    codes, scales = jnp.split(read_layer(w, x), [_STEP], axis=2)
    values = einops.rearrange(codes, f"{_PACKED} -> {_PLAIN}", **_SIZES).view(jnp.float8_e4m3fn)
    scales = einops.rearrange(scales.view(jnp.float32), "step n b -> n (step b)")
    matrix = Fp8Matrix(values, scales).widened()[:, : x.shape[1]]
    if gains is not None:
        matrix *= read_layer(gains, x)
    return matrix.astype(x.dtype)
