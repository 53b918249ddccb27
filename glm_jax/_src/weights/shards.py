"""Reads slices of tensors from safetensors shards.

The safetensors library cannot return FP8 as numpy, and its memory maps count every page touched
against the process. So this reads the headers itself, and the data with plain positioned reads.
"""

import bisect
import json
import math
import os
import re
import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from glm_jax._src.core.errors import CheckpointError
from glm_jax._src.core.json_file import read_json_object

INDEX_FILE = "model.safetensors.index.json"

DTYPES: dict[str, np.dtype] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "U8": np.dtype(np.uint8),
}

_NUMBERED_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_SCRATCH_BYTES = 1 << 20  # Whole rows pass through this much memory when columns are cut out.


class Tensor(NamedTuple):
    """Where one tensor lies. `dtype` is the safetensors name, such as BF16."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    shard: Path
    offset: int


class Checkpoint:
    """The tensors of a folder. Opening it proves that every shard is present and whole."""

    def __init__(self, folder: str | Path):
        self.folder = Path(folder)
        self._tensors: dict[str, Tensor] = {}
        shard_of = _read_index(self.folder)
        shards = sorted(set(shard_of.values())) if shard_of else _list_shards(self.folder)
        _require_present(self.folder, shards)
        for shard in shards:
            for tensor in _read_header(self.folder / shard):
                if shard_of.get(tensor.name, shard) != shard:
                    continue
                first = self._tensors.setdefault(tensor.name, tensor)
                if first is not tensor:
                    raise CheckpointError(
                        f"{tensor.name} is stored twice, in {first.shard} and {tensor.shard}"
                    )
        self._names = sorted(self._tensors)
        self._descriptors: dict[Path, int] = {}
        self._open_lock = threading.Lock()
        weakref.finalize(self, _close_all, self._descriptors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self._tensors[name]
        except KeyError:
            raise CheckpointError(f"the checkpoint {self.folder} lacks {name}") from None

    def has_prefix(self, name: str) -> bool:
        """Whether any tensor lies under the module `name`, such as `model.layers.78`."""
        prefix = name.rstrip(".") + "."
        at = bisect.bisect_left(self._names, prefix)
        return at < len(self._names) and self._names[at].startswith(prefix)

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
                self._descriptors[shard] = os.open(shard, os.O_RDONLY)
            return self._descriptors[shard]


def _close_all(descriptors: dict[Path, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)


def _read_index(folder: Path) -> dict[str, str]:
    """Maps tensor names to shard files. Empty when the checkpoint has no index."""
    path = folder / INDEX_FILE
    if not path.exists():
        return {}
    shard_of = read_json_object(path).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
        raise CheckpointError(f"{path} has no weight_map from tensor names to file names")
    return shard_of


def _list_shards(folder: Path) -> list[str]:
    """The shards of a checkpoint without an index, with those that their numbering implies."""
    shards = {path.name for path in folder.glob("[!.]*.safetensors")}
    if not shards:
        raise CheckpointError(
            f"{folder} holds no .safetensors files; to run a config alone on random weights, "
            "pass --load-format dummy"
        )
    if numbered := _NUMBERED_SHARD.fullmatch(min(shards)):
        stem, first, total = numbered.groups()
        if int(first) > 0:  # Shards counted from zero leave the last number open.
            numbers = range(1, int(total) + 1)
            shards |= {f"{stem}-{n:0{len(first)}}-of-{total}.safetensors" for n in numbers}
    return sorted(shards)


def _require_present(folder: Path, shards: list[str]) -> None:
    missing = [shard for shard in shards if not (folder / shard).is_file()]
    if missing:
        others = f", and so are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise CheckpointError(f"the shard {folder / missing[0]} is missing{others}")


def _read_header(shard: Path) -> list[Tensor]:
    try:
        with shard.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            start = file.read(8)
            header_bytes = int.from_bytes(start, "little")
            if start == b"version ":
                raise CheckpointError(f"{shard} is a Git LFS pointer; run `git lfs pull`")
            if header_bytes > _MAX_HEADER_BYTES:
                raise CheckpointError(f"{shard} is not a safetensors file")
            if 8 + header_bytes > size:
                raise CheckpointError(f"{shard} is cut short: its {size} bytes end in the header")
            header = file.read(header_bytes)
    except OSError as error:
        raise CheckpointError(f"cannot read {shard}: {error.strerror}") from error

    data_start = 8 + header_bytes
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        tensors = [_parse_entry(name, entry, shard, data_start) for name, entry in entries.items()]
        needed = data_start + max((e["data_offsets"][1] for e in entries.values()), default=0)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise CheckpointError(f"{shard} has a damaged header: {error}") from error
    if size < needed:
        raise CheckpointError(f"{shard} is cut short: it has {size} of {needed} bytes")
    return tensors


def _parse_entry(name: str, entry: dict[str, Any], shard: Path, data_start: int) -> Tensor:
    dtype, shape, (begin, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    # A type that we cannot read is refused only if the model asks for that tensor.
    if begin < 0 or (dtype in DTYPES and end - begin != math.prod(shape) * DTYPES[dtype].itemsize):
        raise ValueError(f"{name} is {dtype} {list(shape)} but takes bytes {begin} to {end}")
    return Tensor(name, dtype, shape, shard, data_start + begin)
