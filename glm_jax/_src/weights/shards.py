"""Reads slices of tensors from safetensors shards.

The safetensors library cannot return FP8 as numpy, and its memory maps count every page touched
against the process. So this reads the headers itself, and the data with plain positioned reads.
"""

import bisect
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from glm_jax._src.core.errors import CheckpointError
from glm_jax._src.core.json_file import read_json_object
from glm_jax._src.weights import aliases
from glm_jax._src.weights.headers import DTYPES, INDEX_FILE, ShardFolder, Tensor, read_headers
from glm_jax._src.weights.quant_config import check_quantization

__all__ = ["DTYPES", "INDEX_FILE", "Checkpoint", "Tensor"]

_SCRATCH_BYTES = 1 << 20  # Whole rows pass through this much memory when columns are cut out.
_MAX_LISTED = 8


class Checkpoint:
    """The tensors of a folder. Opening it reads no data, and proves that every shard is whole."""

    def __init__(self, folder: str | Path | ShardFolder):
        self._shards = folder if isinstance(folder, ShardFolder) else ShardFolder(Path(folder))
        self.folder = self._shards.path
        config = read_json_object(self.folder / "config.json", optional=True)
        check_quantization(self.folder, config)
        layers = config.get("num_hidden_layers")
        has_mtp = config.get("num_nextn_predict_layers") and isinstance(layers, int | float)
        mtp_prefix = f"model.layers.{layers:.0f}." if has_mtp else None
        self._tensors = read_headers(self._shards, mtp_prefix)
        aliases.unstack_experts(self._tensors)
        if config.get("tie_word_embeddings"):
            aliases.tie_embeddings(self._tensors)
        self._names = sorted(self._tensors)
        self._descriptors: dict[Path, int] = {}
        self._open_lock = threading.Lock()
        weakref.finalize(self, _close_all, self._descriptors)

    def fetch(self) -> None:
        """Downloads the shards that are still on the Hub, as the first read would."""
        shards = {tensor.shard for tensor in self._tensors.values()}
        self._shards.fetch(sorted(os.path.relpath(shard, self.folder) for shard in shards))

    def __len__(self) -> int:
        return len(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self._tensors[name]
        except KeyError:
            raise CheckpointError(
                f"the checkpoint {self.folder} lacks {name}. Its files are whole, but they are "
                f"not the model of its config.json: {self._describe_nearest(name)}"
            ) from None

    def names_under(self, module: str) -> Iterator[str]:
        """The tensors under a module such as `model.layers.78`, or all of them for ""."""
        prefix = module and module.rstrip(".") + "."
        for at in range(bisect.bisect_left(self._names, prefix), len(self._names)):
            if not self._names[at].startswith(prefix):
                return
            yield self._names[at]

    def has_prefix(self, module: str) -> bool:
        return any(self.names_under(module))

    def _describe_nearest(self, name: str) -> str:
        """What the innermost module around `name` does hold."""
        while name and not self.has_prefix(name):
            name = name.rpartition(".")[0]
        depth = name.count(".") + 1 if name else 0
        parts = sorted({found.split(".")[depth] for found in self.names_under(name)})
        if parts and all(part.isdecimal() for part in parts):
            listed = f"{len(parts)} entries, from {min(parts, key=int)} to {max(parts, key=int)}"
        else:
            listed = ", ".join(parts[:_MAX_LISTED]) + ", ..." * (len(parts) > _MAX_LISTED)
        return f"{name or 'the top level'} holds {listed or 'nothing'}"

    def read(self, name: str) -> np.ndarray:
        """Returns a whole tensor in its stored type."""
        tensor = self[name]
        out = np.empty(tensor.shape, DTYPES[tensor.dtype])
        self._fill(tensor, 0, out)
        return out

    def read_window(self, tensor: Tensor, row: int, column: int, out: np.ndarray) -> None:
        """Fills `out` with the part of a matrix that starts at (`row`, `column`)."""
        rows, columns = out.shape
        row_bytes = tensor.shape[1] * out.itemsize
        if columns == tensor.shape[1]:
            self._fill(tensor, row * row_bytes, out)
            return
        step = max(1, _SCRATCH_BYTES // row_bytes)
        scratch = np.empty((min(step, rows), row_bytes), np.uint8)
        kept = slice(column * out.itemsize, (column + columns) * out.itemsize)
        for start in range(0, rows, step):
            whole_rows = scratch[: rows - start]
            self._fill(tensor, (row + start) * row_bytes, whole_rows)
            out.view(np.uint8)[start : start + step] = whole_rows[:, kept]

    def _fill(self, tensor: Tensor, offset: int, out: np.ndarray) -> None:
        remaining = out.reshape(-1).view(np.uint8)
        offset += tensor.offset
        try:
            descriptor = self._descriptor(tensor.shard)
            while remaining.size:
                count = os.preadv(descriptor, [remaining.data], offset)
                if count == 0:
                    raise CheckpointError(f"{tensor.shard} is cut short inside {tensor.name}")
                remaining, offset = remaining[count:], offset + count
        except OSError as error:
            raise CheckpointError(f"cannot read {tensor.shard}: {error.strerror}") from error

    def _descriptor(self, shard: Path) -> int:
        with self._open_lock:
            if shard not in self._descriptors:
                if not shard.exists():
                    self.fetch()
                self._descriptors[shard] = os.open(shard, os.O_RDONLY)
            return self._descriptors[shard]


def _close_all(descriptors: dict[Path, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
