"""Reads the JSON Lines that `generate` takes, as any editor or shell saves them."""

import dataclasses
import json
import re
import sys
from pathlib import Path
from typing import Any

from glm_jax._src.core.errors import RequestError

_LINE_END = re.compile(r"\r\n|\r|\n")


@dataclasses.dataclass(frozen=True)
class Input:
    # How an error names it.
    where: str
    fields: dict[str, Any]


def read_inputs(path: str) -> list[Input]:
    """Each line's object. `path` is a file, or `-` for standard input."""
    name = "standard input" if path == "-" else path
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise RequestError(f"cannot read {name}: {error.strerror}") from None

    inputs = []
    for number, line in enumerate(_LINE_END.split(_decode(data, name)), start=1):
        # Files that were joined keep a byte-order mark each.
        if (line := line.lstrip("\ufeff")).strip():
            where = f"{name}, line {number}"
            inputs.append(Input(where, _parse(line, where)))
    if not inputs:
        raise RequestError(f"{name} holds no input")
    return inputs


def _decode(data: bytes, name: str) -> str:
    # Windows PowerShell redirects to UTF-16.
    encoding = json.detect_encoding(data).removesuffix("-sig")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(data[: error.start].decode(encoding, errors="replace")))
        raise RequestError(
            f"{name}, line {number}: byte 0x{data[error.start]:02x} is not valid "
            f"{encoding.upper()}; save the file as UTF-8"
        ) from None


def _parse(line: str, where: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise RequestError(
            f"{where}, column {error.colno}: broken JSON ({error.msg.removesuffix(' at')}); "
            "each line must hold one whole object"
        ) from None
    except (RecursionError, ValueError):
        raise RequestError(f"{where}: the JSON nests too deep or holds too long a number") from None
    # A table that is saved as JSON Lines has null in its empty cells.
    given = {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else {}
    if ("prompt" in given) == ("messages" in given):
        raise RequestError(f"{where}: expected an object with either `prompt` or `messages`")
    return given
