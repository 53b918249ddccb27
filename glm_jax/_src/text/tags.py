"""GLM's reply tags, and searching for strings in text that is still arriving."""

from __future__ import annotations

from collections.abc import Sequence

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
KEY, END_KEY = "<arg_key>", "</arg_key>"
VALUE, END_VALUE = "<arg_value>", "</arg_value>"
ALL = (THINK, END_THINK, CALL, END_CALL, KEY, END_KEY, VALUE, END_VALUE)

# The model sometimes starts a call without closing its reasoning.
REASONING_ENDS = (END_THINK, CALL)


def partial_match_length(text: str, patterns: Sequence[str]) -> int:
    """The length of the longest end of `text` that more text could turn into a pattern."""
    longest = 0
    for pattern in patterns:
        start = text.find(pattern[0], max(0, len(text) - len(pattern) + 1))
        while start >= 0 and not pattern.startswith(text[start:]):
            start = text.find(pattern[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest
