"""Finds files of a peer's wheel without importing it, so `pip install --no-deps` is enough."""

import importlib.metadata
from pathlib import Path

from op_races import harness


def locate(distribution: str, path: str) -> Path:
    try:
        installed = importlib.metadata.distribution(distribution)
    except importlib.metadata.PackageNotFoundError:
        raise harness.MissingPeerError(f"pip install --no-deps {distribution}") from None
    harness.PEER_VERSIONS[distribution] = installed.version
    return Path(str(installed.locate_file(path)))
