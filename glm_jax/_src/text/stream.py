"""Turns generated tokens into text one at a time, and finds stop strings in it."""

from __future__ import annotations

import codecs
from collections.abc import Sequence

from glm_jax._src.text.tags import END_THINK, REASONING_ENDS, find_first, partial_match_length
from glm_jax._src.text.tokenizer import Tokenizer


class TextStream:
    """Holds back split characters and whatever may yet become a stop string.

    With `starts_in_reasoning`, stop strings apply only after the reasoning has ended: a stop
    inside it would leave the client with no answer.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        min_tokens: int = 0,
        include_stop: bool = False,
        skip_special_tokens: bool = True,
        starts_in_reasoning: bool = False,
    ) -> None:
        self.stop_string: str | None = None
        self._tokenizer = tokenizer
        self._stop = tuple(filter(None, stop))
        self._tokens_before_stop = min_tokens
        self._include_stop = include_stop
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._in_reasoning = starts_in_reasoning
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token_id: int) -> str:
        """Returns the text that is now safe to send. Sets `stop_string` on a match."""
        self._tokens_before_stop -= 1
        if self.stop_string is not None or token_id in self._skipped:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token_id))
        if not self._stop:
            return text
        text, num_seen = self._held + text, len(self._held)
        if not self._in_reasoning:
            return self._release_answer(text, num_seen)
        start, tag = find_first(text, REASONING_ENDS)
        if tag is None:
            return self._release(text, REASONING_ENDS)
        self._in_reasoning = False
        end = start + len(tag) if tag == END_THINK else start
        return text[:end] + self._release_answer(text[end:], 0)

    def flush(self) -> str:
        """Returns what is still held, once the last token has been pushed."""
        held, self._held = self._held, ""
        return "" if self.stop_string is not None else held + self._utf8.decode(b"", final=True)

    def _release_answer(self, text: str, num_seen: int) -> str:
        if self._tokens_before_stop < 0:
            # A match must end in the new text. The first to end wins, however tokens cut it.
            matches = [
                (start + len(stop), start, stop)
                for stop in self._stop
                if (start := text.find(stop, max(0, num_seen - len(stop) + 1))) >= 0
            ]
            if matches:
                end, start, self.stop_string = min(matches)
                return text[: end if self._include_stop else start]
        return self._release(text, self._stop)

    def _release(self, text: str, patterns: Sequence[str]) -> str:
        cut = len(text) - partial_match_length(text, patterns)
        self._held = text[cut:]
        return text[:cut]
