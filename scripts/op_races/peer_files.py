"""Finds files of a peer's wheel without importing it, so `pip install --no-deps` is enough."""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from op_races import harness


def locate(distribution: str, path: str) -> Path:
    try:
        installed = importlib.metadata.distribution(distribution)
    except importlib.metadata.PackageNotFoundError:
        raise harness.MissingPeerError(f"pip install --no-deps {distribution}") from None
    harness.PEER_VERSIONS[distribution] = installed.version
    return Path(str(installed.locate_file(path)))


def import_bundled(distribution: str, path: str) -> ModuleType:
    """Imports a package that lies inside a wheel as a top-level one, without its parents."""
    folder = locate(distribution, path)
    spec = importlib.util.spec_from_file_location(folder.name, folder / "__init__.py")
    assert spec and spec.loader
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package
