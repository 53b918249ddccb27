"""Splits a reply into reasoning, content and tool calls while it is still arriving.

    reasoning</think>content<tool_call>NAME<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>

A whole reply is parsed by joining its pieces, so streamed and unstreamed results cannot differ.
Any one tag of a call may be missing or repeated, and no tag ever reaches the content.
"""

from __future__ import annotations

import enum
import io
import re

from glm_jax._src.text import reply, tags
from glm_jax._src.text.arguments import ArgumentWriter
from glm_jax._src.text.declared_tools import MAX_NAME_LENGTH, DeclaredTools
from glm_jax._src.text.reply import Part
from glm_jax._src.text.tag_tokens import TagTokens
from glm_jax._src.text.tags import CALL, END_CALL, END_KEY, END_THINK, END_VALUE, KEY, THINK, VALUE

_TAG = re.compile("|".join(tags.IN_REPLIES))
_CALL_TAGS = (CALL, END_CALL, KEY, END_KEY, VALUE, END_VALUE)
_TAG_STARTS = {tag[:end] for tag in tags.IN_REPLIES for end in range(1, len(tag))}


class _State(enum.Enum):
    REASONING = enum.auto()
    CONTENT = enum.auto()
    # After `<tool_call>`, while it is not yet certain that a call follows.
    NAME = enum.auto()
    KEY = enum.auto()
    BEFORE_VALUE = enum.auto()
    VALUE = enum.auto()
    AFTER_VALUE = enum.auto()


class ReplyParser:
    """Call `push` with each piece of text, then `finish` once.

    With `tag_tokens`, which must have been given the tokens of the text, only tags that were
    tokens count.
    """

    def __init__(
        self,
        *,
        starts_in_reasoning: bool,
        tools: DeclaredTools | None = None,
        tag_tokens: TagTokens | None = None,
    ) -> None:
        self.num_calls = 0
        self._tools, self._tag_tokens = tools or DeclaredTools(), tag_tokens
        self._state = _State.REASONING if starts_in_reasoning else _State.CONTENT
        self._pieces: list[Part] = []
        self._length = 0
        self._held = ""  # May be the start of a tag.
        # The text since the last tag, where it is not sent at once.
        self._field = io.StringIO(newline="")

        # The open run of reasoning: its first character, or None, and its text without tags.
        self._reasoning_start: int | None = 0 if starts_in_reasoning else None
        self._thoughts: list[str] = []
        self._num_closed_reasoning_tokens = 0

        self._tail = ""  # Content that may be the name of a call whose `<tool_call>` is missing.
        self._space = ""  # Whitespace in content, dropped if only calls follow.
        self._after_call = False

        self._call_start = 0
        self._call = ArgumentWriter({})
        self._key = ""
        # All since a tag in a value that may or may not end it, as (text, offset if it is a tag).
        self._doubtful: list[tuple[str, int | None]] = []

    def push(self, text: str) -> list[Part]:
        offset = self._length - len(self._held)
        self._length += len(text)
        text, done = self._held + text, 0
        for found in _TAG.finditer(text):
            if not self._tag_tokens or self._tag_tokens.is_real(found[0], offset + found.start()):
                self._read_text(text[done : found.start()])
                self._read_tag(found[0], offset + found.start())
                done = found.end()
        cut = text.rfind("<", done)
        if cut < 0 or text[cut:] not in _TAG_STARTS:
            cut = len(text)
        self._read_text(text[done:cut])
        self._held = text[cut:]
        return self._take_pieces()

    def finish(self, *, finished: bool) -> list[Part]:
        """`finished` means that the model ended the reply itself, and was not cut off.

        The arguments of a call that was cut off stay unterminated JSON, so that no client runs
        half an edit.
        """
        self._read_text(self._held)
        if self._doubtful:
            self._settle_doubt(value_ended=finished)
        if self._state is _State.NAME:
            text = self._take_field()
            if finished and text.strip() in self._tools.schemas:
                self._open_call(text.strip())
                self._close_call()
            elif self._reasoning_start is not None or not self._tools.begins_name(text):
                self._give_up_call(text)
        if self._state is _State.AFTER_VALUE:
            text = self._take_field()
            self._write_arguments(self._call.close_value())
            if finished:
                self._close_call()
                self._write_content(text)
        elif self._state is _State.REASONING and finished:
            # It answered without closing its reasoning. Do not leave the client with nothing.
            self._write("content", self._space + "".join(self._thoughts))
            self._space = ""
        self._flush_tail()
        if not self._after_call:
            self._write("content", self._space)
        return self._take_pieces()

    @property
    def inside_call(self) -> bool:
        """Whether a call was announced and its arguments are still open."""
        return self._state not in (_State.REASONING, _State.CONTENT, _State.NAME)

    @property
    def num_reasoning_tokens(self) -> int:
        """Without the tags around them. Needs `tag_tokens`."""
        end = self._call_start if self._state is _State.NAME else self._length
        return self._num_closed_reasoning_tokens + self._count_open_reasoning(end)

    def _read_text(self, text: str) -> None:
        if not text:
            return
        if self._doubtful:
            self._doubtful.append((text, None))
        elif self._state is _State.REASONING:
            self._thoughts.append(text)
            self._write("reasoning", text)
        elif self._state is _State.CONTENT:
            text = self._tail + text
            self._tail = self._tools.possible_name(text) if self._tools.schemas else ""
            self._write_content(text.removesuffix(self._tail))
        elif self._state is _State.VALUE:
            self._write_arguments(self._call.extend_value(text))
        else:
            self._field.write(text)
            # Too long for a name, even with a key run on to it.
            limit = self._tools.longest_name + MAX_NAME_LENGTH
            if self._state is _State.NAME and self._field.tell() > limit:
                self._give_up_call(self._take_field())

    def _read_tag(self, tag: str, offset: int) -> None:
        if self._state is _State.REASONING:
            self._tag_in_reasoning(tag, offset)
        elif self._state is _State.CONTENT:
            self._tag_in_content(tag, offset)
        elif self._state is _State.NAME:
            self._tag_after_name(tag, offset)
        elif self._state is _State.VALUE:
            self._tag_in_value(tag, offset)
        else:
            self._tag_between_values(tag, offset)

    def _tag_in_reasoning(self, tag: str, offset: int) -> None:
        if tag == END_THINK:
            self._end_reasoning(offset)
            self._state = _State.CONTENT
        elif tag == CALL:  # The model sometimes starts a call without closing its reasoning.
            self._state, self._call_start = _State.NAME, offset
        else:
            self._write("reasoning", tag)

    def _tag_in_content(self, tag: str, offset: int) -> None:
        name = self._tools.name_at_end(self._tail) if tag in (KEY, END_CALL) else ""
        self._tail = self._tail.removesuffix(name)
        self._flush_tail()
        if name:  # `<tool_call>` is missing.
            self._open_call(name)
            self._read_tag(tag, offset)
        elif tag == CALL:
            self._state, self._call_start = _State.NAME, offset
        elif tag == THINK:
            self._state, self._reasoning_start = _State.REASONING, offset + len(tag)

    def _tag_after_name(self, tag: str, offset: int) -> None:
        text = self._take_field()
        name = text.strip()
        if tag == CALL and not name:
            return
        if tag in (END_KEY, VALUE):  # `<arg_key>` is missing, so the key has run on to the name.
            known = self._tools.name_before_key(name)
            self._field.write(name.removeprefix(known) if known else "")
            name = known
        elif tag == CALL:  # `</tool_call>` is missing.
            name = name if name in self._tools.schemas else ""
        elif tag not in (KEY, END_CALL) or not self._tools.is_name(name):
            name = ""
        if name:
            self._open_call(name)
        else:
            self._give_up_call(text)
        self._read_tag(tag, offset)

    def _tag_in_value(self, tag: str, offset: int) -> None:
        """A value may quote tags. `<arg_key>` or `</tool_call>` ends one only if no
        `</arg_value>` comes to do so, before the next `<arg_value>` or the end of the reply.
        """
        if self._doubtful:
            if tag in (VALUE, END_VALUE):
                self._settle_doubt(value_ended=tag == VALUE)
                self._read_tag(tag, offset)
            else:
                self._doubtful.append((tag, offset))
        elif tag == END_VALUE:
            self._state = _State.AFTER_VALUE
        elif tag in (KEY, END_CALL):
            self._doubtful.append((tag, offset))
        elif tag != VALUE or self._call.has_value:
            self._read_text(tag)

    def _tag_between_values(self, tag: str, offset: int) -> None:
        if tag not in _CALL_TAGS:
            return
        text, state = self._take_field(), self._state
        word = text.strip()
        if state is _State.AFTER_VALUE and tag == END_VALUE:
            if word:  # The one before was quoted.
                self._write_arguments(self._call.extend_value(END_VALUE + text))
            return
        if state is _State.BEFORE_VALUE and (tag == END_VALUE or (word and tag in (KEY, END_CALL))):
            # `<arg_value>` is missing.
            self._write_arguments(self._call.open_value(self._key) + self._call.extend_value(text))
            self._state = _State.AFTER_VALUE
            self._read_tag(tag, offset)
            return
        self._write_arguments(self._call.close_value())
        if tag in (END_KEY, VALUE):
            if state is not _State.BEFORE_VALUE:
                self._key = word
            self._state = _State.BEFORE_VALUE
            if tag == VALUE:
                self._write_arguments(self._call.open_value(self._key))
                self._state = _State.VALUE
        elif tag in (CALL, END_CALL):
            self._close_call()
            self._read_tag(tag, offset)
        else:
            self._state = _State.KEY

    def _settle_doubt(self, *, value_ended: bool) -> None:
        items, self._doubtful = self._doubtful, []
        if value_ended:
            self._state = _State.AFTER_VALUE
        for text, offset in items:
            if value_ended and offset is not None:
                self._read_tag(text, offset)
            else:
                self._read_text(text)

    def _open_call(self, name: str) -> None:
        self._end_reasoning(self._call_start)
        self._pieces.append(Part("call", "", self.num_calls, name))
        self.num_calls += 1
        self._call = ArgumentWriter(self._tools.schemas.get(name, {}))
        self._state, self._space, self._after_call = _State.KEY, "", True

    def _close_call(self) -> None:
        self._write_arguments(self._call.close())
        self._state = _State.CONTENT

    def _give_up_call(self, text: str) -> None:
        """No call follows `<tool_call>`, so `text` belongs to what came before it."""
        self._state = _State.CONTENT if self._reasoning_start is None else _State.REASONING
        if self._state is _State.REASONING:
            self._write("reasoning", CALL)
        self._read_text(text)

    def _end_reasoning(self, offset: int) -> None:
        self._num_closed_reasoning_tokens += self._count_open_reasoning(offset)
        self._reasoning_start, self._thoughts = None, []

    def _count_open_reasoning(self, end: int) -> int:
        if self._reasoning_start is None or self._tag_tokens is None:
            return 0
        return self._tag_tokens.count(self._reasoning_start, end)

    def _flush_tail(self) -> None:
        self._write_content(self._tail)
        self._tail = ""

    def _write_content(self, text: str) -> None:
        words = text.rstrip() if self._tools.schemas else text
        if words:
            self._write("content", self._space + words)
            self._space, self._after_call = "", False
        self._space += text[len(words) :]

    def _write_arguments(self, text: str) -> None:
        if text:
            self._pieces.append(Part("call", text, self.num_calls - 1))

    def _write(self, kind: reply.Kind, text: str) -> None:
        if text:
            self._pieces.append(Part(kind, text))

    def _take_field(self) -> str:
        text, self._field = self._field.getvalue(), io.StringIO(newline="")
        return text

    def _take_pieces(self) -> list[Part]:
        pieces, self._pieces = self._pieces, []
        return reply.join(pieces)
