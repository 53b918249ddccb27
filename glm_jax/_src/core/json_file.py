"""Reads a checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from glm_jax._src.core.errors import CheckpointError, GlmError


def read_json_object(
    path: Path, *, optional: bool = False, error: type[GlmError] = CheckpointError
) -> dict[str, Any]:
    """Takes any Unicode encoding that an editor saves. An absent `optional` file is empty."""
    if optional and not path.exists():
        return {}
    try:
        raw = json.loads(path.read_bytes())
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from None
    except (ValueError, RecursionError) as cause:
        raise error(f"{path} is not valid JSON: {cause}") from None
    if not isinstance(raw, dict):
        raise error(f"{path} must hold a JSON object, not {type(raw).__name__}")
    return raw
