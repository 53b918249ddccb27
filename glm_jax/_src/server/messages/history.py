"""Translates Anthropic's messages and content blocks to those that chat templates read."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from glm_jax._src.core.errors import RequestError
from glm_jax._src.server.encoding import Json
from glm_jax._src.text.messages import MAX_MESSAGES

# Claude Code opens its system prompt with this line. It differs between conversations, which
# would then share no prefix.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
# What Anthropic's hosted tools left in a history that began there.
_HOSTED_BLOCK = re.compile(r"\w+_tool_(use|result)|container_upload")


class TextBlock(pydantic.BaseModel):
    type: str = Field(examples=["text", "image"])
    text: str | None = None


Texts = str | Annotated[list[TextBlock], Field(fail_fast=True)]


class Source(pydantic.BaseModel):
    type: str
    data: str | None = None
    content: Texts | None = None


class ResultBlock(TextBlock):
    """Any block that a tool's result may hold. `type` says which fields it has."""

    tool_name: str | None = None
    title: str | None = None
    source: Source | str | None = None
    content: Texts | None = None


class Block(ResultBlock):
    """Any block of a message."""

    type: str = Field(examples=["text", "thinking", "tool_use", "tool_result", "image"])
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    # A hosted tool's result may be an object.
    content: str | Annotated[list[ResultBlock], Field(fail_fast=True)] | Json | None = None  # type: ignore[assignment]


class Message(pydantic.BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], Field(fail_fast=True)]


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


def to_chat_messages(system: Texts, messages: Sequence[Message]) -> list[Json]:
    translated = list(_system(_blocks(system)))
    for message in messages:
        translate = {"system": _system, "user": _user, "assistant": _assistant}[message.role]
        translated += translate(_blocks(message.content))
    return translated


def _blocks(content: str | Sequence[TextBlock] | Json | None) -> list[Any]:
    if isinstance(content, dict):
        raise RequestError("A block's `content` must be a string or a list of blocks.")
    if isinstance(content, str):
        return [TextBlock(type="text", text=content)]
    return [block for block in content or () if not _HOSTED_BLOCK.fullmatch(block.type)]


def _system(blocks: list[Block]) -> Iterator[Json]:
    parts = _parts(blocks)
    for part in parts:
        if part.get("text"):
            part["text"] = _BILLING_LINE.sub("", part["text"])
    if parts := [part for part in parts if part.get("text") != ""]:
        yield {"role": "system", "content": parts}


def _user(blocks: list[Block]) -> Iterator[Json]:
    if not blocks:  # Left out, it would turn the reply before it into one to continue.
        yield {"role": "user", "content": ""}
    for is_result, run in itertools.groupby(blocks, lambda block: block.type == "tool_result"):
        if not is_result:
            yield {"role": "user", "content": _parts(list(run))}
            continue
        for block in run:
            content = _parts(_blocks(block.content))
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


def _assistant(blocks: list[Block]) -> Iterator[Json]:
    yield {
        "role": "assistant",
        "content": _parts([block for block in blocks if block.type != "tool_use"]),
        "tool_calls": [
            {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
            for block in blocks
            if block.type == "tool_use"
        ],
    }


def _parts(blocks: list[Any]) -> list[Json]:
    """`text.messages` knows most blocks as they are, and refuses those that nobody knows."""
    parts: list[Json] = []
    for block in blocks:
        source = getattr(block, "source", None)
        if block.type == "search_result" and isinstance(source, str):
            parts += [_heading(block.title, source), *_parts(_blocks(block.content))]
        elif block.type == "document" and isinstance(source, Source) and _is_text(source):
            parts += [_heading(block.title), *_parts(_blocks(source.content or source.data))]
        else:
            fields = {"type", "text", "thinking", "tool_name"}
            parts.append(block.model_dump(include=fields, exclude_none=True))
    return parts


def _is_text(source: Source) -> bool:
    return source.type in ("text", "content")


def _heading(*lines: object) -> Json:
    return {"type": "text", "text": "".join(f"{line}\n" for line in lines if isinstance(line, str))}
