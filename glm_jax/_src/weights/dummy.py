"""Seeded random weights, made on the device from a config alone.

A value is a hash of the tensor's name and of its place in the whole tensor, so every
tensor-parallel size sees the same model.
"""

import dataclasses
import functools
import math
import zlib
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.engine_config import DenseWeightDtype
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.ops.fp8_matrix import Fp8Matrix
from glm_jax._src.ops.moe.stored import FP8_BLOCK, NVFP4_BLOCK, StoredExperts
from glm_jax._src.weights.checkpoint import Window, format_for_slice, rank_window
from glm_jax._src.weights.quantize import to_fp8_matrix
from glm_jax._src.weights.source import Split

_Kind = Literal["uniform", "fp4_pairs", "fp4_scales"]

# Below this many values, numpy is done before XLA has compiled.
_HOST_VALUES = 1 << 20
# Root mean square of a random E2M1 code times a random block scale from 64 to 240.
_NVFP4_RMS = 436.0
_FP8_RMS = 128.0


@dataclasses.dataclass(frozen=True)
class DummySource:
    """A `WeightSource` that reads nothing. With `abstract` it returns zeros, for `eval_shape`."""

    config: ModelConfig
    rank: int
    ranks: int
    dtype: np.dtype
    abstract: bool = False
    dense_dtype: DenseWeightDtype = "bfloat16"
    prefix: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", jnp.dtype(self.dtype))

    def scope(self, prefix: str) -> "DummySource":
        return dataclasses.replace(self, prefix=f"{self.prefix}{prefix}.")

    def vector(self, name: str, size: int) -> jax.Array:
        # A router bias of zero leaves every expert equally likely.
        return self._full((size,), 0.0 if name.endswith("bias") else 1.0)

    def matrix(self, name: str, shape: tuple[int, int], split: Split = None) -> jax.Array:
        name = self.prefix + name
        window = rank_window(name, shape, split, self.rank, self.ranks)
        return self._draw(name, (), shape, window, self.dtype, self._deviation(name, shape))

    def projection(
        self, name: str, shape: tuple[int, int], split: Split = None, by_block: bool = False
    ) -> jax.Array | Fp8Matrix:
        # Published checkpoints with FP8 experts have FP8 projections too.
        dtype = self.config.expert_format if self.dense_dtype == "auto" else self.dense_dtype
        matrix = self.matrix(name, shape, split)
        return to_fp8_matrix(matrix) if dtype == "fp8" else matrix

    def experts(
        self, projection: str, count: int, shape: tuple[int, int], split: Split
    ) -> StoredExperts:
        name = f"{self.prefix}experts.{projection}"
        window = rank_window(name, shape, split, self.rank, self.ranks)
        deviation = self._deviation(name, shape)
        format = format_for_slice(self.config.expert_format, window)
        if format == "nvfp4" and name.startswith(f"model.layers.{self.config.num_hidden_layers}."):
            format = "dense"  # Every published NVFP4 checkpoint leaves its MTP layer in BF16.

        draw = functools.partial(self._draw, name, (count,), shape, window)
        if format == "dense":
            return StoredExperts(format, draw(self.dtype, deviation), None, None)
        if format == "fp8":
            blocks = (count, *(size // FP8_BLOCK for size in window.shape))
            scales = self._full(blocks, deviation / _FP8_RMS)
            return StoredExperts(format, draw(jnp.float8_e4m3fn, _FP8_RMS), scales, None)
        return StoredExperts(
            format,
            draw(jnp.uint8, kind="fp4_pairs"),
            draw(jnp.float8_e4m3fn, kind="fp4_scales"),
            self._full((count,), deviation / _NVFP4_RMS),
        )

    def _deviation(self, name: str, shape: tuple[int, int]) -> float:
        if name.endswith("embed_tokens"):
            return 1.0
        if name.endswith(("o_proj", "down_proj")):
            # All blocks together add less than the embedding holds. Otherwise attention averages
            # the tokens of a deep model into one state, and they all pick the same experts.
            return 1 / math.sqrt(shape[1] * 2 * self.config.num_hidden_layers)
        return 1 / math.sqrt(shape[1])

    def _full(self, shape: tuple[int, ...], value: float) -> jax.Array:
        if self.abstract:
            return jnp.zeros(shape, jnp.float32)
        return jax.device_put(np.full(shape, value, np.float32))

    def _draw(
        self,
        name: str,
        stack: tuple[int, ...],
        whole: tuple[int, int],
        window: Window,
        dtype: Any,
        deviation: float = 1.0,
        kind: _Kind = "uniform",
    ) -> jax.Array:
        per_item = {"uniform": 1, "fp4_pairs": 2, "fp4_scales": NVFP4_BLOCK}[kind]
        shape = (*stack, len(window.rows), len(window.columns) // per_item)
        if self.abstract:
            return jnp.zeros(shape, dtype)
        seed = zlib.crc32(f"{name} {kind}".encode())
        corner = (window.rows.start, window.columns.start // per_item)
        place = np.array([seed, *corner, whole[0], whole[1] // per_item], np.uint32)
        arguments = (shape, jnp.dtype(dtype), kind, place, np.float32(deviation * math.sqrt(3)))
        if math.prod(shape) <= _HOST_VALUES:
            return jax.device_put(_hashed_values(np, *arguments))
        return _hashed_values_on_device(jnp, *arguments)


def _hashed_values(
    xp: Any, shape: tuple[int, ...], dtype: np.dtype, kind: _Kind, place: Any, bound: Any
) -> Any:
    seed, first_row, first_column, whole_rows, whole_columns = (place[i] for i in range(5))
    stack, rows, columns = (xp.arange(size, dtype=np.uint32) for size in (1, *shape)[-3:])
    rows = stack[:, None, None] * whole_rows + rows[:, None] + first_row
    bits = _mix(_mix(rows * whole_columns + columns + first_column) ^ seed).reshape(shape)
    if kind == "fp4_pairs":
        return (bits >> 24).astype(np.uint8)
    if kind == "fp4_scales":
        return (0x68 + (bits >> 28)).astype(np.uint8).view(dtype)
    centered = ((bits >> 16).astype(np.float32) - np.float32(32767.5)) * np.float32(2**-15)
    return (centered * bound).astype(dtype)


_hashed_values_on_device = jax.jit(_hashed_values, static_argnums=(0, 1, 2, 3))


def _mix(bits: Any) -> Any:
    """MurmurHash3's finalizer. It fuses into one kernel and compiles far faster than Threefry."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
