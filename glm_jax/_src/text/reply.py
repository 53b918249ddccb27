"""A parsed reply: reasoning, content and tool calls, in the order that the model wrote them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Literal

Kind = Literal["reasoning", "content", "call"]


@dataclasses.dataclass(frozen=True, slots=True)
class Part:
    """A run of reasoning, a run of content or one call; or a piece of one of those."""

    kind: Kind
    # A call's text is its arguments, as JSON.
    text: str
    # Calls count from 0. Only a call's first piece has its name.
    index: int = 0
    name: str | None = None

    def continues(self, previous: Part | None) -> bool:
        return previous is not None and (self.kind, self.index) == (previous.kind, previous.index)


def join(pieces: Iterable[Part]) -> list[Part]:
    """Merges the pieces of each part."""
    parts = []
    for _, run in itertools.groupby(pieces, lambda piece: (piece.kind, piece.index)):
        first, *rest = run
        if rest:
            text = first.text + "".join(piece.text for piece in rest)
            first = Part(first.kind, text, first.index, first.name)
        parts.append(first)
    return parts


def text_of(parts: Iterable[Part], kind: Kind) -> str:
    return "".join(part.text for part in parts if part.kind == kind)
