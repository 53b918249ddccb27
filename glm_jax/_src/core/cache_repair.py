"""Deletes damaged entries of jax's compile cache.

jax writes an entry in place, so a full disk or a kill leaves it cut short. It then fails to read
that entry at every start, and never replaces it.
"""

import contextlib
import importlib
import logging
import zlib
from pathlib import Path

logger = logging.getLogger(__name__)

_STAMP = "glm-jax-checked"
_ZSTD_MAGIC = bytes.fromhex("28b52ffd")
# Longer than a tick of any file system's clock.
_SLACK_SECONDS = 2


def repair_compile_cache(folder: Path) -> None:
    """Reads only the entries that have changed since the last call."""
    stamp = folder / _STAMP
    with contextlib.suppress(OSError):  # A cache that we cannot write is left as it is.
        since = stamp.stat().st_mtime - _SLACK_SECONDS if stamp.exists() else 0
        stamp.touch()
        for entry in folder.glob("*-cache"):
            with contextlib.suppress(FileNotFoundError):  # Another rank was quicker.
                if entry.stat().st_ctime >= since and not _is_whole(entry.read_bytes()):
                    entry.unlink()
                    logger.info("deleted the damaged compile cache entry %s", entry)


def _is_whole(data: bytes) -> bool:
    # jax uses Zstandard if one of these is there, and zlib otherwise.
    for name in ("compression.zstd", "zstandard") if data.startswith(_ZSTD_MAGIC) else ("zlib",):
        try:
            codec = importlib.import_module(name)
        except ImportError:
            continue
        try:
            return bool(codec.decompress(data))
        except getattr(codec, "ZstdError", zlib.error):
            return False
    return True  # Another environment wrote it.
