"""Tells the tags that the model emitted as tokens from text that only spells them."""

from __future__ import annotations

import bisect
import codecs
from array import array
from collections.abc import Iterable

from glm_jax._src.text import tags
from glm_jax._src.text.tokenizer import Tokenizer


class TagTokens:
    """Follows a reply's tokens. A model that quotes `</think>` from a file closes nothing.

    Offsets count characters of the reply.
    """

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool = True) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._tag_of = {tokenizer.control_id(tag): tag for tag in tags.IN_REPLIES}
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = 0
        self._token_offsets = array("I")
        self._tag_offsets: set[int] = set()

    def extend(self, token_ids: Iterable[int]) -> TagTokens:
        for token_id in token_ids:
            offset = self._length
            if token_id not in self._skipped:
                self._length += len(self._utf8.decode(self._tokenizer.token_bytes(token_id)))
                if token_id in self._tag_of:
                    offset = self._length - len(self._tag_of[token_id])
                    self._tag_offsets.add(offset)
            self._token_offsets.append(offset)
        return self

    def is_real(self, tag: str, offset: int) -> bool:
        """A tag with no token can only be spelled."""
        return offset in self._tag_offsets or self._tokenizer.control_id(tag) is None

    def count(self, start: int, end: int) -> int:
        """How many tokens begin from offset `start` up to `end`."""
        offsets = self._token_offsets
        return bisect.bisect_left(offsets, end) - bisect.bisect_left(offsets, start)
