"""One rank's view of a checkpoint. Host memory holds one parameter's slice at a time."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.engine_config import DenseWeightDtype
from glm_jax._src.core.errors import CheckpointError, ConfigError
from glm_jax._src.ops.fp8_matrix import Fp8Matrix
from glm_jax._src.ops.moe.stored import FP8_BLOCK, NVFP4_BLOCK, ExpertFormat, StoredExperts
from glm_jax._src.weights import formats, quantize
from glm_jax._src.weights.formats import Format, StoredMatrix
from glm_jax._src.weights.shards import DTYPES, Checkpoint
from glm_jax._src.weights.source import Split

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_E4M3 = DTYPES["F8_E4M3"]
_BAND_VALUES = 1 << 20  # One thread decodes this many values at a time.
_THREADS = min(16, 2 * (os.cpu_count() or 1))

_E4M3_VALUES = np.arange(256, dtype=np.uint8).view(_E4M3).astype(np.float32)
_E2M1_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_E2M1_VALUES = np.concatenate([_E2M1_MAGNITUDES, -_E2M1_MAGNITUDES])
# The two values in each byte. The low nibble is the even element.
_E2M1_PAIRS = np.stack([np.tile(_E2M1_VALUES, 16), np.repeat(_E2M1_VALUES, 16)], axis=1)


class Window(NamedTuple):
    """A rectangle of a matrix."""

    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)


def rank_window(name: str, shape: tuple[int, int], split: Split, rank: int, ranks: int) -> Window:
    """The part of the matrix `name` that `rank` holds."""
    axes = [range(size) for size in shape]
    if split is not None:
        run, left_over = divmod(shape[split], ranks)
        if left_over:
            raise ConfigError(
                f"tensor-parallel size {ranks} does not divide the {shape[split]} "
                f"{('rows', 'columns')[split]} of {name}"
            )
        axes[split] = range(rank * run, (rank + 1) * run)
    return Window(*axes)


def format_for_slice(stored: ExpertFormat, window: Window) -> ExpertFormat:
    """Experts stay quantized only where a rank's slice is whole blocks."""
    block = {"nvfp4": NVFP4_BLOCK, "fp8": FP8_BLOCK, "dense": 1}[stored]
    return "dense" if any(size % block for size in window.shape) else stored


@dataclasses.dataclass(frozen=True)
class CheckpointSource:
    """A `WeightSource` that puts this rank's slices on the current default device.

    With `abstract` it makes every check that the headers allow, reads no data and returns zeros:
    under `jax.eval_shape` that finds a model's shapes, and a bad checkpoint, before any loading.
    """

    checkpoint: Checkpoint
    rank: int
    ranks: int
    dtype: np.dtype
    abstract: bool = False
    dense_dtype: DenseWeightDtype = "bfloat16"
    prefix: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", jnp.dtype(self.dtype))

    def scope(self, prefix: str) -> "CheckpointSource":
        return dataclasses.replace(self, prefix=f"{self.prefix}{prefix}.")

    def vector(self, name: str, size: int) -> jax.Array:
        tensor = formats.require(self.checkpoint[self.prefix + name], formats.FLOAT_TYPES, (size,))
        if self.abstract:
            return jnp.zeros(size, jnp.float32)
        return jax.device_put(self.checkpoint.read(tensor.name).astype(np.float32))

    def matrix(self, name: str, shape: tuple[int, int], split: Split = None) -> jax.Array:
        stored = formats.find_matrix(self.checkpoint, self.prefix + name, shape)
        window = rank_window(self.prefix + name, shape, split, self.rank, self.ranks)
        return self._load_in_bands(window, self.dtype, functools.partial(self._decode, stored))

    def projection(
        self, name: str, shape: tuple[int, int], split: Split = None, by_block: bool = False
    ) -> jax.Array | Fp8Matrix:
        stored = formats.find_matrix(self.checkpoint, self.prefix + name, shape)
        window = rank_window(self.prefix + name, shape, split, self.rank, self.ranks)
        # On no rank may the weights that share a scale lie across two of the stored tiles.
        rows_fit, columns_fit = (
            size == whole or size % FP8_BLOCK == 0 for size, whole in zip(window.shape, shape)
        )
        has_blocks = rows_fit and stored.format is not Format.FP8_CHANNEL
        fits = columns_fit and (has_blocks or not by_block)
        if self.dense_dtype == "bfloat16" or stored.values.dtype != "F8_E4M3" or not fits:
            matrix = self.matrix(name, shape, split)
            return quantize.to_fp8_matrix(matrix) if self.dense_dtype == "fp8" else matrix

        def read_values(band: Window, out: np.ndarray) -> None:
            self.checkpoint.read_window(stored.values, band.rows.start, band.columns.start, out)

        runs = Window(window.rows, window.columns[::FP8_BLOCK])
        return Fp8Matrix(
            self._load_in_bands(window, _E4M3, read_values),
            self._load_in_bands(runs, DTYPES["F32"], functools.partial(self._scales_at, stored)),
        )

    def experts(
        self, projection: str, count: int, shape: tuple[int, int], split: Split
    ) -> StoredExperts:
        names = [f"{self.prefix}experts.{expert}.{projection}" for expert in range(count)]
        stored = [formats.find_matrix(self.checkpoint, name, shape) for name in names]
        window = rank_window(names[0], shape, split, self.rank, self.ranks)
        rows, columns = window.shape
        row, column = window.rows.start, window.columns.start

        def stack(
            shape: tuple[int, ...],
            dtype: np.dtype,
            fill: Callable[[StoredMatrix, np.ndarray], None],
        ) -> jax.Array:
            def fill_expert(out: np.ndarray, expert: int) -> None:
                fill(stored[expert], out[expert, ...])

            return self._load((count, *shape), dtype, fill_expert, range(count))

        format = format_for_slice(self._stored_expert_format(count), window)
        if format == "dense":
            values = stack(window.shape, self.dtype, lambda m, out: self._decode(m, window, out))
            return StoredExperts(format, values, None, None)

        read, float32 = self.checkpoint.read_window, DTYPES["F32"]
        if format == "fp8":
            corners = Window(window.rows[::FP8_BLOCK], window.columns[::FP8_BLOCK])
            return StoredExperts(
                format,
                stack(window.shape, _E4M3, lambda m, out: read(m.values, row, column, out)),
                stack(corners.shape, float32, lambda m, out: self._scales_at(m, corners, out)),
                None,
            )

        def read_codes(matrix: StoredMatrix, out: np.ndarray) -> None:
            read(matrix.values, row, column // 2, out)

        def read_block_scales(matrix: StoredMatrix, out: np.ndarray) -> None:
            assert matrix.scales is not None
            read(matrix.scales, row, column // NVFP4_BLOCK, out)

        return StoredExperts(
            format,
            stack((rows, columns // 2), DTYPES["U8"], read_codes),
            stack((rows, columns // NVFP4_BLOCK), _E4M3, read_block_scales),
            stack((), float32, lambda m, out: out.fill(self._global_scale(m))),
        )

    def _stored_expert_format(self, count: int) -> ExpertFormat:
        """The format of all of this layer's experts, or `dense` when they differ."""
        stored = {
            formats.expert_format(self.checkpoint, f"{self.prefix}experts.{expert}.{name}")
            for expert in range(count)
            for name in _PROJECTIONS
        }
        return stored.pop() if len(stored) == 1 else "dense"

    def _load_in_bands(
        self, window: Window, dtype: np.dtype, fill: Callable[[Window, np.ndarray], None]
    ) -> jax.Array:
        step = max(1, _BAND_VALUES // len(window.columns))

        def fill_band(out: np.ndarray, start: int) -> None:
            fill(Window(window.rows[start : start + step], window.columns), out[start:][:step])

        return self._load(window.shape, dtype, fill_band, range(0, len(window.rows), step))

    def _load(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        fill: Callable[[np.ndarray, int], None],
        parts: Sequence[int],
    ) -> jax.Array:
        """Makes a device array by calling `fill(host_array, part)` for every part."""
        if self.abstract:
            return jnp.zeros(shape, dtype)
        out = np.empty(shape, dtype)
        if out.size <= _BAND_VALUES:
            for part in parts:
                fill(out, part)
        else:
            with ThreadPoolExecutor(_THREADS, "glm-jax-read") as pool:
                list(pool.map(lambda part: fill(out, part), parts))
        # Waiting keeps host copies from piling up behind a busy device.
        return jax.block_until_ready(jax.device_put(out))

    def _decode(self, stored: StoredMatrix, window: Window, out: np.ndarray) -> None:
        rows, columns = window
        if stored.format is Format.DENSE and DTYPES[stored.values.dtype] == out.dtype:
            self.checkpoint.read_window(stored.values, rows.start, columns.start, out)
            return
        per_item = 2 if stored.format.is_nvfp4 else 1
        first, end = columns.start // per_item, -(-columns.stop // per_item)
        raw = np.empty((len(rows), end - first), DTYPES[stored.values.dtype])
        self.checkpoint.read_window(stored.values, rows.start, first, raw)
        if stored.format is Format.DENSE:
            out[...] = raw
            return

        table = _E2M1_PAIRS if stored.format.is_nvfp4 else _E4M3_VALUES
        values = table.take(raw.view(np.uint8), axis=0).reshape(len(rows), -1)
        values = values[:, columns.start % per_item :][:, : len(columns)]
        scales = np.empty(window.shape, np.float32)
        self._scales_at(stored, window, scales)
        out[...] = values * scales

    def _scales_at(self, stored: StoredMatrix, places: Window, out: np.ndarray) -> None:
        """Fills `out` with the whole scale of the weight at each of `places`."""
        assert stored.scales is not None
        if stored.format is Format.FP8_TENSOR:
            out.fill(self._read_scalar(stored.scales.name))
            return
        rows, columns = (
            np.arange(axis.start, axis.stop, axis.step) // size
            for axis, size in zip(places, stored.block)
        )
        shape = (rows[-1] - rows[0] + 1, columns[-1] - columns[0] + 1)
        raw = np.empty(shape, DTYPES[stored.scales.dtype])
        self.checkpoint.read_window(stored.scales, int(rows[0]), int(columns[0]), raw)
        scales = raw.astype(np.float32)
        if stored.format.is_nvfp4:
            scales *= self._global_scale(stored)
        out[...] = scales.take(columns - columns[0], axis=1).take(rows - rows[0], axis=0)

    def _global_scale(self, stored: StoredMatrix) -> np.float32:
        assert stored.global_scale is not None
        name = stored.global_scale.name
        scale = self._read_scalar(name)
        if stored.format is Format.MODELOPT_NVFP4:
            return scale
        if scale == 0:
            raise CheckpointError(f"{name} is 0, and weights are divided by it")
        return 1 / scale

    def _read_scalar(self, name: str) -> np.float32:
        scale = self.checkpoint.read(name).astype(np.float32).flat[0]
        if not np.isfinite(scale):
            raise CheckpointError(f"{name} in {self.checkpoint[name].shard} is {scale}")
        return scale
