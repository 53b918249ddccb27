"""JSON from a client, which may hold millions of values.

A parser holds the GIL from start to end, and ten million empty lists take it seconds. So the values
are counted first, and many of them go to the parser a few thousand at a time.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pydantic_core

from glm_jax._src.core.errors import RequestError

# Strings, arrays and objects. The longest conversation allowed takes about half as many.
MAX_NODES = 1 << 20
# Values of any kind. More token ids of a real vocabulary do not fit a body of the default size.
MAX_VALUES = 6 << 20

_SLICE_BYTES = 1 << 18
_MARKS_PER_PIECE = 1 << 15
_MAX_DEPTH = 200  # The parser's own limit.

_IS_MARK = np.isin(np.arange(256), list(b'"[]{},'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1

Text = bytes | bytearray


@dataclasses.dataclass
class JsonSize:
    """A running count, over all the texts of one request."""

    strings: int = 0
    openers: int = 0
    closers: int = 0
    commas: int = 0

    def add(self, data: Text, what: str) -> None:
        """Raises as soon as the count passes a limit."""
        for _, marks in _find_marks(data):
            text = marks.tobytes()
            self.strings += text.count(b'"')
            self.openers += text.count(b"[") + text.count(b"{")
            self.closers += text.count(b"]") + text.count(b"}")
            self.commas += text.count(b",")
            for count, most, kind in (
                (self.nodes, MAX_NODES, "strings, arrays and objects"),
                (self.commas, MAX_VALUES, "values"),
            ):
                if count > most:
                    raise RequestError(f"{what} holds more than the limit of {most} JSON {kind}.")

    @property
    def nodes(self) -> int:
        return self.strings + max(self.openers, self.closers)


def parse(data: Text, what: str) -> Any:
    """Raises RequestError past a limit, and a plain ValueError if the text is not JSON."""
    size = JsonSize()
    if len(data) > _MARKS_PER_PIECE:
        size.add(data, what)
    if size.nodes + size.commas <= _MARKS_PER_PIECE:
        return _parse_whole(data)
    try:
        return _Pieces(data).parse()
    except ValueError as error:  # Its line and column are those of a piece.
        raise ValueError(str(error).partition(" at line ")[0]) from None


def _parse_whole(data: Text) -> Any:
    # This parser also refuses deep nesting and lone surrogates.
    return pydantic_core.from_json(data, allow_inf_nan=False, cache_strings="keys")


def _find_marks(data: Text) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The positions and bytes of brackets, commas and closing quotes, a slice at a time."""
    in_string = escaped = 0
    for start in range(0, len(data), _SLICE_BYTES):
        first = start + escaped
        piece = data[first : start + _SLICE_BYTES].replace(b"\\\\", b"__")
        escaped = piece.endswith(b"\\")
        codes = np.frombuffer(piece.replace(b'\\"', b"__"), np.uint8)
        positions = np.flatnonzero(_IS_MARK[codes])
        marks = codes[positions]
        inside = (in_string + np.cumsum(marks == ord('"'))) % 2
        in_string = int(inside[-1]) if len(inside) else in_string
        yield first + positions[inside == 0], marks[inside == 0]


class _Pieces:
    """Cuts containers at their own commas. Every byte still passes the parser, which judges it."""

    def __init__(self, data: Text) -> None:
        self._data = data
        self._positions, self._marks = map(np.concatenate, zip(*_find_marks(data)))
        self._depths = np.cumsum(_DEPTH_CHANGE[self._marks], dtype=np.int32)

    def parse(self) -> Any:
        if self._depths.max() > _MAX_DEPTH:
            raise ValueError("recursion limit exceeded")
        before, after = self._data[: self._positions[0]], self._data[self._positions[-1] + 1 :]
        if (before + after).strip(b" \t\r\n"):
            raise ValueError("characters outside the outermost brackets")
        return self._container(0, len(self._marks) - 1, 1)

    def _container(self, first: int, last: int, depth: int) -> Any:
        """`first` and `last` are the marks that should be its brackets."""
        brackets = self._marks[[first, last]].tobytes()
        if brackets not in (b"[]", b"{}") or first >= last or self._depths[first] != depth:
            raise ValueError("brackets do not match")
        is_list, inner = brackets == b"[]", slice(first, last)
        is_own = (self._marks[inner] == ord(",")) & (self._depths[inner] == depth)
        cuts = np.concatenate([[first], first + np.flatnonzero(is_own), [last]])
        whole: Any = [] if is_list else {}
        index = 0
        while index < len(cuts) - 1:
            start = cuts[index]
            index = max(index + 1, int(cuts.searchsorted(start + _MARKS_PER_PIECE, "right")) - 1)
            end = cuts[index]
            # One item that is itself too large. In an object, its key's quote comes first.
            child = start + (1 if is_list else 2) if end - start > _MARKS_PER_PIECE else None
            if child is None:
                text = self._between(start, end)
            else:
                value = self._container(child, end - 1, depth + 1)
                text = self._between(start, child) + b" null " + self._between(end - 1, end)
            part = _parse_whole(brackets[:1] + text + brackets[1:])
            if not part and len(cuts) > 2:
                raise ValueError("expected a value between commas")
            if child is not None:
                part = [value] if is_list else dict.fromkeys(part, value)
            (whole.extend if is_list else whole.update)(part)
        return whole

    def _between(self, start: int, end: int) -> Text:
        return self._data[self._positions[start] + 1 : self._positions[end]]
