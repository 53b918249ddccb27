"""Splits a reply into reasoning, content and tool calls while it is still arriving.

    reasoning</think>content<tool_call>NAME<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>

A whole reply is parsed by joining its deltas, so streamed and unstreamed results cannot differ.
"""

from __future__ import annotations

import dataclasses
import enum
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from glm_jax._src.text import arguments, tags
from glm_jax._src.text.messages import normalize_tools
from glm_jax._src.text.tag_tokens import TagTokens

_TAG = re.compile("|".join(tags.ALL))


@dataclasses.dataclass
class ToolCall:
    """A call, or a piece of one. Only the first piece has the name."""

    index: int
    name: str | None
    arguments: str = ""


@dataclasses.dataclass
class Reply:
    """A reply, or a piece of one."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)

    @staticmethod
    def join(pieces: Iterable[Reply]) -> Reply:
        pieces = list(pieces)
        calls: dict[int, ToolCall] = {}
        for piece in pieces:
            for call in piece.tool_calls:
                joined = calls.setdefault(call.index, ToolCall(call.index, call.name))
                joined.arguments += call.arguments
        return Reply(
            "".join(piece.reasoning for piece in pieces),
            "".join(piece.content for piece in pieces),
            list(calls.values()),
        )


class _State(enum.Enum):
    """Where the parser is. Each value lists the tags that end that state."""

    REASONING = tags.REASONING_ENDS
    CONTENT = (tags.CALL,)
    NAME = (tags.KEY, tags.END_CALL)
    KEY = (tags.END_KEY, tags.VALUE, tags.END_CALL)
    BEFORE_VALUE = (tags.VALUE, tags.KEY, tags.END_CALL)
    VALUE = (tags.END_VALUE,)
    AFTER_VALUE = (tags.KEY, tags.END_CALL, tags.CALL)


class ReplyParser:
    """Call `push` with each piece of text, then `finish` once.

    Without tools, call tags are ordinary text. A call to a name that was not declared is handed
    over as content, where the client can at least see it. With `tag_tokens`, which must have been
    given the tokens of the text, only tags that were tokens count.
    """

    def __init__(
        self,
        *,
        starts_in_reasoning: bool,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tag_tokens: TagTokens | None = None,
    ) -> None:
        self.num_calls = 0
        self._tag_tokens = tag_tokens
        self._length = 0
        self._schemas = {
            tool["function"]["name"]: tool["function"].get("parameters") or {}
            for tool in normalize_tools(tools)
        }
        self._state = _State.REASONING if starts_in_reasoning else _State.CONTENT
        self._held = ""  # May be the start of a tag.
        self._field: list[str] = []  # The reasoning, name, key or value read so far.
        self._space = ""  # Whitespace in content, dropped if only calls follow.
        self._after_call = False
        self._schema: Mapping[str, Any] = {}
        self._key = ""
        self._types: frozenset[str] = frozenset()
        self._num_arguments = 0
        self._delta = Reply()

    def push(self, text: str) -> Reply:
        self._length += len(text)
        text = self._held + text
        while found := self._next_tag(text):
            start, tag = found
            self._read(text[:start])
            self._advance(tag)
            text = text[start + len(tag) :]
        cut = len(text) - tags.partial_match_length(text, self._ending_tags())
        self._read(text[:cut])
        self._held = text[cut:]
        return self._take_delta()

    def finish(self, *, finished: bool) -> Reply:
        """`finished` means that the model ended the reply itself, and was not cut off.

        The arguments of a call that was cut off stay unterminated JSON, so that no client runs
        half an edit.
        """
        self._read(self._held)
        state, field = self._state, "".join(self._field)
        if state is _State.REASONING:
            if finished:
                # It answered without closing its reasoning. Do not leave the client with nothing.
                self._delta.content = field
        elif state is _State.NAME and not (finished and field.strip() in self._schemas):
            self._write_content(tags.CALL + field)
        elif finished and state in (_State.NAME, _State.AFTER_VALUE):
            self._advance(tags.END_CALL)
        if not self._after_call:
            self._delta.content += self._space
        return self._take_delta()

    @property
    def inside_call(self) -> bool:
        """Whether a call was announced and its arguments are still open."""
        return self._state not in (_State.REASONING, _State.CONTENT, _State.NAME)

    @property
    def made_whole_calls(self) -> bool:
        return self.num_calls > 0 and not self.inside_call

    @property
    def _streams_value(self) -> bool:
        return self._types == {"string"}

    def _ending_tags(self) -> tuple[str, ...]:
        if self._schemas:
            return self._state.value
        return tags.REASONING_ENDS if self._state is _State.REASONING else ()

    def _next_tag(self, text: str) -> tuple[int, str] | None:
        """The first tag that ends this state. `text` is the end of the reply so far."""
        offset, ends = self._length - len(text), self._ending_tags()
        for found in _TAG.finditer(text):
            tag, start = found[0], found.start()
            if tag in ends and (
                not self._tag_tokens or self._tag_tokens.is_real(tag, offset + start)
            ):
                return start, tag
        return None

    def _read(self, text: str) -> None:
        if not text:
            return
        if self._state is _State.CONTENT:
            self._write_content(text)
        elif self._state is _State.VALUE and self._streams_value:
            self._write_arguments(json.dumps(text, ensure_ascii=False)[1:-1])
        else:
            self._field.append(text)
            if self._state is _State.REASONING:
                self._delta.reasoning += text

    def _advance(self, tag: str) -> None:
        field = "".join(self._field)
        self._field.clear()
        if self._state is _State.NAME and not self._open_call(field.strip()):
            self._write_content(tags.CALL + field + tag)
            self._state = _State.CONTENT
            return
        if self._state is _State.KEY:
            self._key = field.strip()

        if tag == tags.END_THINK:
            self._state = _State.CONTENT
        elif tag == tags.CALL and not self._schemas:
            self._write_content(tag)
            self._state = _State.CONTENT
        elif tag in (tags.CALL, tags.END_CALL):
            if self._state not in (_State.REASONING, _State.CONTENT):
                self._write_arguments("}" if self._num_arguments else "{}")
            self._state = _State.NAME if tag == tags.CALL else _State.CONTENT
        elif tag == tags.KEY:
            self._state = _State.KEY
        elif tag == tags.END_KEY:
            self._state = _State.BEFORE_VALUE
        elif tag == tags.VALUE:
            self._open_value()
            self._state = _State.VALUE
        else:
            self._write_arguments(
                '"' if self._streams_value else arguments.to_json(field, self._types)
            )
            self._state = _State.AFTER_VALUE

    def _open_call(self, name: str) -> bool:
        if name not in self._schemas:
            return False
        self._delta.tool_calls.append(ToolCall(self.num_calls, name))
        self.num_calls += 1
        self._schema, self._num_arguments = self._schemas[name], 0
        self._space, self._after_call = "", True
        return True

    def _open_value(self) -> None:
        self._types = arguments.permitted_types(self._schema, self._key)
        opening = ", " if self._num_arguments else "{"
        quote = '"' if self._streams_value else ""
        self._write_arguments(f"{opening}{json.dumps(self._key, ensure_ascii=False)}: {quote}")
        self._num_arguments += 1

    def _write_arguments(self, text: str) -> None:
        if not self._delta.tool_calls:
            self._delta.tool_calls.append(ToolCall(self.num_calls - 1, None))
        self._delta.tool_calls[-1].arguments += text

    def _write_content(self, text: str) -> None:
        words = text.rstrip() if self._schemas else text
        if words:
            self._delta.content += self._space + words
            self._space, self._after_call = "", False
        self._space += text[len(words) :]

    def _take_delta(self) -> Reply:
        delta, self._delta = self._delta, Reply()
        return delta
