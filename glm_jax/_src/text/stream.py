"""Turns generated tokens into text one at a time, and finds stop strings in it."""

from __future__ import annotations

import bisect
import codecs
from collections.abc import Sequence

from glm_jax._src.text.tags import END_CALL, END_THINK, KEY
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
        self._stop = tuple(sorted(filter(None, stop)))
        self._tokens_before_stop = min_tokens
        self._include_stop = include_stop
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._end_think_id = tokenizer.control_id(END_THINK)
        # A call ends the reasoning too, but `<tool_call>` alone may be only a mention of one.
        self._call_ids = {tokenizer.control_id(KEY), tokenizer.control_id(END_CALL)}
        self._in_reasoning = starts_in_reasoning and self._end_think_id is not None
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token_id: int) -> str:
        """Returns the text that is now safe to send. Sets `stop_string` on a match."""
        self._tokens_before_stop -= 1
        if self.stop_string is not None or token_id in self._skipped:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token_id))
        if self._in_reasoning and token_id not in self._call_ids:
            self._in_reasoning = token_id != self._end_think_id
            return text
        self._in_reasoning = False
        return self._release(self._held + text, len(self._held)) if self._stop else text

    def flush(self) -> str:
        """Returns what is still held, once the last token has been pushed."""
        held, self._held = self._held, ""
        return "" if self.stop_string is not None else held + self._utf8.decode(b"", final=True)

    def _release(self, text: str, num_seen: int) -> str:
        """Linear in the reply: each character is tried once as an end, and dropped once."""
        if self._tokens_before_stop < 0:
            # A match must end in the new text. The first to end wins, however tokens cut it.
            for end in range(num_seen + 1, len(text) + 1):
                if text.endswith(self._stop, 0, end):
                    found = max((s for s in self._stop if text.endswith(s, 0, end)), key=len)
                    self.stop_string = found
                    return text[: end if self._include_stop else end - len(found)]
        cut = 0
        while not self._starts_a_stop(text[cut:]):
            cut += 1
        self._held = text[cut:]
        return text[:cut]

    def _starts_a_stop(self, text: str) -> bool:
        # In sorted order, the strings that go on from `text` come right after it.
        after = bisect.bisect(self._stop, text)
        return after < len(self._stop) and self._stop[after].startswith(text)
