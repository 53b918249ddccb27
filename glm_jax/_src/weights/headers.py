"""Finds a checkpoint's shards, and reads from their headers where each tensor lies."""

import json
import logging
import math
import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from glm_jax._src.core.errors import CheckpointError
from glm_jax._src.core.json_file import read_json_object

logger = logging.getLogger(__name__)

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
_THREADS = 8


class Tensor(NamedTuple):
    """Where one tensor lies. `dtype` is the safetensors name, such as BF16."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    shard: Path
    offset: int


class ShardFolder:
    """The shards of a local folder. `HubFolder` adds those that are not downloaded yet."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> set[str]:
        return {path.name for path in self.path.glob("[!.]*.safetensors")}

    def holds(self, shard: str) -> bool:
        return (self.path / shard).is_file()

    def read_start(self, shard: str, count: int) -> tuple[bytes, int]:
        """Returns up to `count` bytes from the shard's start, and its whole size."""
        try:
            with (self.path / shard).open("rb") as file:
                return file.read(count), os.fstat(file.fileno()).st_size
        except OSError as error:
            raise CheckpointError(f"cannot read {self.path / shard}: {error.strerror}") from error

    def fetch(self, shards: Sequence[str]) -> None:
        """Makes sure that these shards are files under `path`."""


def read_headers(folder: ShardFolder, mtp_prefix: str | None) -> dict[str, Tensor]:
    """Every tensor by name. Proves that each shard is present and whole."""
    shard_of = _read_index(folder.path)
    shards = sorted(set(shard_of.values())) if shard_of else _list_shards(folder)
    if missing := [shard for shard in shards if not folder.holds(shard)]:
        others = f", and so are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise CheckpointError(f"the shard {folder.path / missing[0]} is missing{others}")

    tensors: dict[str, Tensor] = {}
    with ThreadPoolExecutor(_THREADS, "glm-jax-header") as pool:
        for shard, header in zip(shards, pool.map(lambda s: _read_header(folder, s), shards)):
            _add(tensors, (t for t in header if shard_of.get(t.name, shard) == shard))

    # Quantizers drop the MTP layer, and publishers put it back in a file that the index omits.
    if mtp_prefix and not any(name.startswith(mtp_prefix) for name in tensors):
        for shard in sorted(folder.names() - set(shards)):
            try:
                header = _read_header(folder, shard)
            except CheckpointError as error:
                logger.warning("Not looking for the MTP layer in one file: %s", error)
                continue
            _add(tensors, (tensor for tensor in header if tensor.name.startswith(mtp_prefix)))
    return tensors


def _add(tensors: dict[str, Tensor], new: Iterable[Tensor]) -> None:
    for tensor in new:
        first = tensors.setdefault(tensor.name, tensor)
        if first is not tensor:
            raise CheckpointError(
                f"{tensor.name} is stored twice, in {first.shard} and {tensor.shard}"
            )


def _read_index(folder: Path) -> dict[str, str]:
    """Maps tensor names to shard files. Empty when the checkpoint has no index."""
    path = folder / INDEX_FILE
    if not path.exists():
        return {}
    shard_of = read_json_object(path).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
        raise CheckpointError(f"{path} has no weight_map from tensor names to file names")
    return shard_of


def _list_shards(folder: ShardFolder) -> list[str]:
    """The shards of a checkpoint without an index, with those that their numbering implies."""
    shards = folder.names()
    if not shards:
        raise CheckpointError(
            f"{folder.path} holds no .safetensors files; to run a config alone on random weights, "
            "pass --load-format dummy"
        )
    if numbered := _NUMBERED_SHARD.fullmatch(min(shards)):
        stem, first, total = numbered.groups()
        if int(first) > 0:  # Shards counted from zero leave the last number open.
            numbers = range(1, int(total) + 1)
            shards = shards | {f"{stem}-{n:0{len(first)}}-of-{total}.safetensors" for n in numbers}
    return sorted(shards)


def _read_header(folder: ShardFolder, name: str) -> list[Tensor]:
    shard = folder.path / name
    start, size = folder.read_start(name, 8)
    header_bytes = int.from_bytes(start, "little")
    data_start = 8 + header_bytes
    if start == b"version ":
        raise CheckpointError(f"{shard} is a Git LFS pointer; run `git lfs pull`")
    if header_bytes > _MAX_HEADER_BYTES:
        raise CheckpointError(f"{shard} is not a safetensors file")
    if data_start > size:
        raise CheckpointError(f"{shard} is cut short: its {size} bytes end in the header")
    header = folder.read_start(name, data_start)[0][8:]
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
