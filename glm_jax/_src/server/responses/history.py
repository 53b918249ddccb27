"""Translates the Responses API's input items to the messages that chat templates read."""

from collections.abc import Sequence
from typing import Annotated, Any

import pydantic
from pydantic import Field

from glm_jax._src.server.encoding import Json
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.responses.tools import flat_name
from glm_jax._src.text.messages import MAX_MESSAGES

# Calls that OpenAI's hosted tools left in a history that began there.
_HOSTED_ITEMS = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
)


class ContentPart(pydantic.BaseModel):
    type: str = Field("input_text", examples=["input_text", "output_text", "input_image"])
    text: str | None = None
    refusal: str | None = None


Content = str | Annotated[list[ContentPart], Field(fail_fast=True)]


class Item(pydantic.BaseModel):
    """Any input item. `type` says which fields it has."""

    type: str | None = Field(
        None, examples=["message", "reasoning", "function_call", "function_call_output"]
    )
    role: str | None = Field(None, examples=["user", "assistant", "system", "developer"])
    content: Content | None = None
    summary: Content | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    output: Content | None = None


Items = Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]


def to_chat_messages(instructions: str | None, items: Sequence[Item]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    previous = None
    for i, item in enumerate(items):
        kind = item.type or "message"
        if kind in _HOSTED_ITEMS:
            continue
        if kind == "function_call_output":
            content = _parts(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif kind == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": _parts(item.content)})
        elif kind in ("message", "reasoning", "function_call"):
            # One reply comes back as a run of items, in which no message follows another.
            if not messages or messages[-1]["role"] != "assistant" or kind == previous == "message":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            _add_to_reply(messages[-1], kind, item)
        else:
            why = "refers to a stored item, and this server stores nothing"
            why = why if kind == "item_reference" else "is not supported"
            message = f"input[{i}]: an item of type {kind[:40]!r} {why}."
            raise ApiError(400, "invalid_request", message, param="input")
        previous = kind
    if not messages:
        raise ApiError(400, "invalid_request", "`input` holds no message.", param="input")
    return messages


def _add_to_reply(reply: Json, kind: str, item: Item) -> None:
    if kind == "message":
        reply["content"] += _parts(item.content)
    elif kind == "reasoning":
        parts = _parts(item.content or item.summary)
        reply["content"] += [{"type": "thinking", "text": part["text"]} for part in parts]
    else:
        function = {"name": flat_name(item.namespace, item.name), "arguments": item.arguments}
        reply["tool_calls"].append({"id": item.call_id, "function": function})


def _parts(content: Content | None) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [part.model_dump() for part in content or ()]
