"""What an API implements to write a reply, and JSON that is written in pieces of bounded cost."""

import abc
import dataclasses
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pydantic_core import to_json

from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.events import Event, Usage
from glm_jax._src.text.tokenizer import Tokenizer

Json = dict[str, Any]

# Stands for a `LazyList` or `RawJson` in encoded text. It is never sent, so no client can spell it.
_PLACEHOLDER = secrets.token_hex(16)
_ENCODED_PLACEHOLDER = to_json(_PLACEHOLDER)


@dataclasses.dataclass(frozen=True)
class ReplyContext:
    model: str
    tokenizer: Tokenizer
    # Of the events read so far.
    usage: Callable[[], Usage]


class Encoder(abc.ABC):
    """Writes one request's reply. A payload is JSON, and any list in it may be a `LazyList`."""

    # Whether each server-sent event is named after its payload's `type`.
    names_events = False
    # Follows the last event of a stream.
    terminator = b""
    # Whether a choice's first event is written with its prompt, or something of the same length.
    repeats_prompt = False

    @abc.abstractmethod
    def whole(self, choices: Iterable[Event]) -> Json:
        """The unstreamed reply, from one joined event for each choice."""

    def start(self) -> Iterable[Json]:
        return ()

    @abc.abstractmethod
    def step(self, event: Event) -> Iterable[Json]: ...

    def end(self) -> Iterable[Json]:
        return ()

    @abc.abstractmethod
    def failure(self, error: ApiError) -> Iterable[Json]:
        """Takes the place of `end`."""


class LazyList:
    """A JSON array that is built and encoded `batch_size` items at a time, and never held whole."""

    def __init__(self, items: Iterable[Any], batch_size: int = 64) -> None:
        self._items, self._batch_size = iter(items), batch_size

    def pieces(self) -> Iterator[bytes]:
        yield b"["
        separator = b""
        while batch := list(itertools.islice(self._items, self._batch_size)):
            yield separator
            yield from _pieces(batch, slice(1, -1))
            separator = b","
        yield b"]"


class RawJson:
    """Text that is JSON already, and is sent as it stands."""

    def __init__(self, text: str) -> None:
        self._text = text

    def pieces(self) -> Iterator[bytes]:
        yield self._text.encode()


def json_pieces(value: Any) -> Iterator[bytes]:
    return _pieces(value, slice(None))


def _pieces(value: Any, kept: slice) -> Iterator[bytes]:
    lists: list[LazyList | RawJson] = []

    def set_aside(lazy: LazyList | RawJson) -> str:
        lists.append(lazy)
        return _PLACEHOLDER

    data = to_json(value, fallback=set_aside, inf_nan_mode="null")
    first, *rest = data[kept].split(_ENCODED_PLACEHOLDER)
    yield first
    for lazy, text in zip(lists, rest, strict=True):
        yield from lazy.pieces()
        yield text


def event_pieces(payloads: Iterable[Json], *, named: bool) -> Iterator[bytes]:
    """Each payload as a server-sent event."""
    for payload in payloads:
        yield b"event: %s\ndata: " % payload["type"].encode() if named else b"data: "
        for piece in json_pieces(payload):
            # JSON allows these raw, but clients that use `str.splitlines` would cut an event there.
            for separator in ("\x85", "\u2028", "\u2029") if not piece.isascii() else ():
                piece = piece.replace(separator.encode(), b"\\u%04x" % ord(separator))
            yield piece
        yield b"\n\n"
