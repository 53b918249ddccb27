"""Quantizes a matrix on the device, to the same bits as `writer.py` does on the host."""

import jax
import jax.numpy as jnp

from glm_jax._src.ops.fp8_matrix import Fp8Matrix
from glm_jax._src.ops.moe.stored import FP8_BLOCK, NVFP4_BLOCK
from glm_jax._src.weights.formats import FP8_TILE

_E2M1_MAX = 6.0
_E4M3_MAX = 448.0
_E4M3_STEP = 2.0**-9  # The spacing of its smallest values.
# Halfway between neighbouring E2M1 values: 0, 0.5, 1, 1.5, 2, 3, 4, 6.
_E2M1_EDGES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def largest_size(x: jax.Array, axes: tuple[int, ...] | None = None) -> jax.Array:
    """In float32. Compared as bits, among which NaN is the largest: XLA's `max` may drop it."""
    bits = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) & 0x7FFFFFFF
    return jax.lax.bitcast_convert_type(bits.max(axes), jnp.float32)


def to_nvfp4(part: jax.Array, largest: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Codes, block scales and the global scale of `part` of a matrix with that `largest` size."""
    groups = part.astype(jnp.float32).reshape(len(part), -1, NVFP4_BLOCK)
    global_scale = _scale_to(largest, _E2M1_MAX * _E4M3_MAX)
    scales = _scale_to(jnp.abs(groups).max(-1), _E2M1_MAX * global_scale)
    scales = _round_to_e4m3(jnp.maximum(scales, _E4M3_STEP))
    size = _divide(jnp.abs(groups), (scales * global_scale)[..., None])
    codes = jnp.signbit(groups).astype(jnp.uint8) << 3
    for code, edge in enumerate(_E2M1_EDGES):
        codes += size >= edge if code % 2 else size > edge  # A tie goes to the even code.
    pairs = codes.reshape(len(part), -1, 2)
    return pairs[..., 0] | pairs[..., 1] << 4, scales.astype(jnp.float8_e4m3fn), global_scale


def fp8_scales(matrix: jax.Array) -> jax.Array:
    """The scale of each published tile of a whole matrix, given for each `FP8_BLOCK` square."""
    rows, columns = matrix.shape
    padded = jnp.pad(matrix, ((0, -rows % FP8_TILE), (0, -columns % FP8_TILE)))
    tiles = padded.reshape(-1, FP8_TILE, padded.shape[1] // FP8_TILE, FP8_TILE)
    scales = _scale_to(largest_size(tiles, (1, 3)), _E4M3_MAX)
    return _spread(scales, FP8_TILE // FP8_BLOCK)[: rows // FP8_BLOCK, : columns // FP8_BLOCK]


def to_fp8(part: jax.Array, scales: jax.Array) -> jax.Array:
    scaled = _divide(part.astype(jnp.float32), _spread(scales, FP8_BLOCK))
    return _round_to_e4m3(scaled).astype(jnp.float8_e4m3fn)


@jax.jit
def to_fp8_matrix(part: jax.Array) -> Fp8Matrix:
    """In the published tiles, counted from the corner of this rank's `part`."""
    rows, columns = part.shape
    padded = jnp.pad(part, ((0, -rows % FP8_BLOCK), (0, -columns % FP8_BLOCK)))
    scales = fp8_scales(padded)
    values = to_fp8(padded, scales)[:rows, :columns]
    return Fp8Matrix(values, scales.repeat(FP8_BLOCK, axis=0)[:rows])


def _spread(scales: jax.Array, times: int) -> jax.Array:
    return scales.repeat(times, axis=0).repeat(times, axis=1)


def _scale_to(largest: jax.Array, limit: jax.Array | float) -> jax.Array:
    """1 where there is nothing to scale. NaN stays, so that the engine will report it."""
    return jnp.where(largest == 0, 1, _divide(largest, jnp.float32(limit)))


def _divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a / b` in float32 for a positive `b`, correctly rounded.

    A GPU's division, or the reciprocal that XLA puts in its place, may be off by a bit or two, and
    that flips ties. So the quotient's mantissa is corrected by its remainder, in integers.
    """
    (top, top_exponent), (bottom, bottom_exponent) = _split(a), _split(b)
    is_smaller = top < bottom
    top <<= is_smaller  # Now the quotient is from 1 to 2.
    guess = (top.astype(jnp.float32) / bottom.astype(jnp.float32) * 2**23).astype(jnp.int32)
    remainder = (top << 23) - guess * bottom  # Both terms overflow, and their difference does not.
    mantissa = guess + (2 * remainder + bottom) // (2 * bottom)
    exponent = top_exponent - bottom_exponent - is_smaller + 127
    exact = jax.lax.bitcast_convert_type(((exponent - 1) << 23) + mantissa, jnp.float32)
    normal = [(each > 0) & (each < 255) for each in (top_exponent, bottom_exponent, exponent)]
    return jnp.where(normal[0] & normal[1] & normal[2], jnp.copysign(exact, a), a / b)


def _split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The 24-bit mantissa and the stored exponent of a float32."""
    bits = jax.lax.bitcast_convert_type(x, jnp.int32)
    return bits & 0x7FFFFF | 0x800000, bits >> 23 & 0xFF


def _round_to_e4m3(x: jax.Array) -> jax.Array:
    """Still in float32. Some backends convert by way of float16, and so round twice."""
    x = jnp.clip(x, -_E4M3_MAX, _E4M3_MAX)
    subnormal = jnp.round(x / _E4M3_STEP) * _E4M3_STEP
    return jnp.where(jnp.abs(x) < 8 * _E4M3_STEP, subnormal, jax.lax.reduce_precision(x, 8, 3))
