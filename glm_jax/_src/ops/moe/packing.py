"""How expert weights lie on the device. `custom_calls/moe/formats.cuh` reads the same layout.

A matrix is padded with zeros and cut into blocks of 64 x 64, held as [N/64, K/64, block]. A block
carries its own scales, and its values stand in the order in which the lanes of a warp feed them
to the tensor cores. In the names used below, a block's

    row    = 8 group + 2 tile + half     (8 lane groups, 4 MMA tiles, 2 halves of a tile)
    column = 16 quad + 0..15             (4 lanes a group; 16 columns are one NVFP4 scale's)

Gate and up rows alternate in one matrix, so `half` tells them apart.
"""

from typing import Any, NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.ops.fp8_matrix import Fp8Matrix
from glm_jax._src.ops.layer_slice import Operand
from glm_jax._src.ops.linear import interleave_rows, linear_reference
from glm_jax._src.ops.moe.stored import NVFP4_BLOCK, ExpertFormat, StoredExperts

BLOCK = 64
# The length of a block tells its format. Quantized ones are uint32 words: values, then scales.
_NVFP4_VALUES, _FP8_VALUES = 512, 1024
_FORMATS: dict[int, ExpertFormat] = {576: "nvfp4", 1032: "fp8", 4096: "dense"}

# Where the 8 E2M1 codes of a word keep their two low bits, their third bit and their sign. They are
# placed so that a shift and a mask turn two neighbouring columns into two BF16 values.
_LOW_BITS = np.array([6, 22, 3, 19, 0, 16, 29, 13], np.uint32)
_THIRD_BIT = np.array([8, 24, 5, 21, 2, 18, 26, 10], np.uint32)
_SIGN_BIT = np.array([15, 31, 12, 28, 9, 25, 27, 11], np.uint32)

# The axes of a plain matrix, and those of its blocks.
_Order = tuple[str, str]
_SIZES = {"g": 8, "t": 4, "h": 2, "q": 4, "w": 2, "s": 4, "p": 2, "e": 2}
_NVFP4_ORDER = ("(N g t h) (K q w)", "N K (t g q w h)")  # w: word of 8 columns
_NVFP4_SCALE_ORDER = ("(N g t h) (K q)", "N K (t g q h)")
_FP8_ORDER = ("(N g t h) (K q w p)", "N K (t w g q p h)")  # w: 8 columns; p: word of 4
# s: MMA step of 4 columns; p: pair; e: element
_DENSE_ORDER = ("(N g t h) (K q s p e)", "N K (t s g q p h e)")


class Experts(NamedTuple):
    """This rank's slice of E experts."""

    gate_up: Operand  # [E, 2 I/64, H/64, block]
    down: Operand  # [E, H/64, I/64, block]
    scales: Operand  # float32 [E, 3]: the global scales of gate, up and down

    @property
    def format(self) -> ExpertFormat:
        return format_of(self.down)

    @property
    def width(self) -> int:
        """I, with its padding."""
        return self.down.shape[2] * BLOCK


class SharedExpert(NamedTuple):
    """One dense or FP8 expert, with no E axis."""

    gate_up: Operand
    down: Operand


def format_of(blocks: Operand) -> ExpertFormat:
    return _FORMATS[blocks.shape[-1]]


@jax.jit
def pack_shared_expert(gate: Any, up: Any, down: Any) -> SharedExpert:
    """Of three plain matrices, or of three `Fp8Matrix` whose blocks have one scale each."""
    if isinstance(gate, Fp8Matrix):
        values, scales = zip(*((m.values, m.scales[::BLOCK]) for m in (gate, up, down)))
        return SharedExpert(_pack_fp8(values[:2], scales[:2]), _pack_fp8(values[2:], scales[2:]))
    gate_up = interleave_rows(_pad(gate, BLOCK), _pad(up, BLOCK))
    return SharedExpert(_arrange(gate_up, _DENSE_ORDER), _arrange(_pad(down, BLOCK), _DENSE_ORDER))


@jax.jit
def pack_experts(gate: StoredExperts, up: StoredExperts, down: StoredExperts) -> Experts:
    """Repacks without changing any value. Gate and up keep their own global scales."""

    def pack_one(*matrices: StoredExperts) -> Any:
        values = tuple(matrix.values for matrix in matrices)
        if gate.format == "dense":
            return pack_shared_expert(*values)
        scales: Any = tuple(matrix.block_scales for matrix in matrices)
        pack = _pack_nvfp4 if gate.format == "nvfp4" else _pack_fp8
        return pack(values[:2], scales[:2]), pack(values[2:], scales[2:])

    ones = jnp.ones(len(gate.values), jnp.float32)
    scales = [ones if m.global_scales is None else m.global_scales for m in (gate, up, down)]
    gate_up_blocks, down_blocks = jax.vmap(pack_one)(gate, up, down)
    return Experts(gate_up_blocks, down_blocks, jnp.stack(scales, axis=1))


def unpack(blocks: jax.Array) -> jax.Array:
    """One dense or FP8 matrix as [N, K], with its padding. FP8 becomes float32."""
    return _unpack_fp8(blocks) if format_of(blocks) == "fp8" else _restore(blocks, _DENSE_ORDER)


def project(x: jax.Array, blocks: jax.Array) -> jax.Array:
    """`x` [T, K] through one packed matrix, in float32 and without its global scale."""
    x = x.astype(jnp.float32)
    if format_of(blocks) == "nvfp4":
        # Interleaving the planes again would cost the CPU five times what decoding them does.
        planes = x.reshape(len(x), -1, 8).transpose(2, 0, 1)
        return jax.vmap(linear_reference)(planes, _nvfp4_planes(blocks)).sum(axis=0)
    return linear_reference(x, unpack(blocks).astype(jnp.float32))


def _pack_nvfp4(values: tuple[jax.Array, ...], scales: tuple[jax.Array, ...]) -> jax.Array:
    nibbles = _to_words(_merge(values, BLOCK // 2))
    words = jnp.zeros_like(nibbles)
    for column in range(8):
        code = nibbles >> 4 * column
        words |= (code & 3) << _LOW_BITS[column] | (code >> 2 & 1) << _THIRD_BIT[column]
        words |= (code >> 3 & 1) << _SIGN_BIT[column]
    scale_bytes = _arrange(_merge(scales, BLOCK // NVFP4_BLOCK), _NVFP4_SCALE_ORDER)
    return jnp.concatenate([_arrange(words, _NVFP4_ORDER), _to_words(scale_bytes)], axis=-1)


def _nvfp4_planes(blocks: jax.Array) -> jax.Array:
    """Float32 [8, N, K/8]: plane i holds the columns i, i + 8, and so on."""
    words = _restore(blocks[..., :_NVFP4_VALUES], _NVFP4_ORDER)
    scales = _restore(_to_e4m3(blocks[..., _NVFP4_VALUES:]), _NVFP4_SCALE_ORDER)
    scales = jnp.repeat(scales.astype(jnp.float32), 2, axis=1)
    # Without the barrier, XLA repeats the shuffles above for each of a word's 8 values.
    words, scales = jax.lax.optimization_barrier((words, scales))
    low, third, sign = (words >> at[:, None, None] for at in (_LOW_BITS, _THIRD_BIT, _SIGN_BIT))
    step = (low & 3).astype(jnp.int32).astype(jnp.float32)
    # Codes 0 to 7 mean 0, 0.5, 1, 1.5, 2, 3, 4, 6.
    value = jnp.where(third & 1 == 0, step / 2, jnp.where(step < 3, step + 2, 6)) * scales
    return jnp.where(sign & 1 == 1, -value, value)


def _pack_fp8(values: tuple[jax.Array, ...], scales: tuple[jax.Array, ...]) -> jax.Array:
    words = _arrange(_swap_middle_bytes(_to_words(_merge(values, BLOCK))), _FP8_ORDER)
    # A block's even rows have one scale and its odd rows another; six words of padding follow.
    halves = jnp.repeat(jnp.stack([scales[0], scales[-1]], axis=-1), len(scales), axis=0)
    tail = jnp.pad(jax.lax.bitcast_convert_type(halves, jnp.uint32), ((0, 0), (0, 0), (0, 6)))
    return jnp.concatenate([words, tail], axis=-1)


def _unpack_fp8(blocks: jax.Array) -> jax.Array:
    words = _swap_middle_bytes(_restore(blocks[..., :_FP8_VALUES], _FP8_ORDER))
    values = _to_e4m3(jax.lax.optimization_barrier(words)).astype(jnp.float32)
    scales = jax.lax.bitcast_convert_type(blocks[..., _FP8_VALUES : _FP8_VALUES + 2], jnp.float32)
    split = values.reshape(len(blocks), BLOCK // 2, 2, -1, BLOCK)
    return (split * scales.transpose(0, 2, 1)[:, None, :, :, None]).reshape(values.shape)


def _swap_middle_bytes(words: jax.Array) -> jax.Array:
    """Puts neighbouring columns 16 bits apart, where a pair of BF16 values wants them."""
    return words & np.uint32(0xFF0000FF) | words << 8 & 0xFF0000 | words >> 8 & 0xFF00


def _pad(matrix: jax.Array, columns: int) -> jax.Array:
    return jnp.pad(matrix, ((0, -matrix.shape[0] % BLOCK), (0, -matrix.shape[1] % columns)))


def _merge(matrices: tuple[jax.Array, ...], columns: int) -> jax.Array:
    """The padded bytes of one matrix, or of gate and up with their rows alternating."""
    padded = [_pad(jax.lax.bitcast_convert_type(m, jnp.uint8), columns) for m in matrices]
    return interleave_rows(*padded) if len(padded) == 2 else padded[0]


def _to_words(octets: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(octets.reshape(*octets.shape[:-1], -1, 4), jnp.uint32)


def _to_e4m3(words: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(words, jnp.float8_e4m3fn).reshape(*words.shape[:-1], -1)


def _arrange(matrix: jax.Array, order: _Order) -> jax.Array:
    sizes = {axis: size for axis, size in _SIZES.items() if axis in order[0]}
    return einops.rearrange(matrix, " -> ".join(order), **sizes)


def _restore(blocks: jax.Array, order: _Order) -> jax.Array:
    return _arrange(blocks, (order[1], order[0]))
