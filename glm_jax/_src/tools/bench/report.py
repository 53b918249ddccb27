"""The one format in which every benchmark reports."""

import importlib.metadata
import json
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from glm_jax._src.core.errors import ConfigError

Row = Mapping[str, Any]


def write_report(
    path: str | Path | None,
    rows: Sequence[Row],
    *,
    versions: Mapping[str, str] | None = None,
    **extra: Any,
) -> None:
    """Writes `{"device", "versions", "rows"}`, unless `path` is None."""
    if path is None:
        return
    report = {
        "device": jax.local_devices()[0].device_kind,
        "versions": {**installed_versions(), **(versions or {})},
        **extra,
        "rows": list(rows),
    }
    try:
        Path(path).write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("glm-jax", "jax", "jaxlib", "flax"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = "source"
    return versions


def format_table(rows: Sequence[Row]) -> str:
    def cell(value: Any) -> str:
        return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)

    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, *([cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)
