"""Brings OpenAI-style messages and tools into the one form that every GLM template renders."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from glm_jax._src.core.errors import RequestError
from glm_jax._src.text.tags import END_THINK, THINK

MAX_MESSAGES = 1 << 16

# Templates drop a role that they do not know, without a word.
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def normalize_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= MAX_MESSAGES:
        raise RequestError(f"`messages` must list at least one message, at most {MAX_MESSAGES}.")
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def normalize_tools(tools: Sequence[Mapping[str, Any]] | None) -> list[dict[str, Any]]:
    """Keeps each function's keys in the order sent, since the template prints them so."""
    if not isinstance(tools, list | tuple | None):
        raise RequestError("`tools` must be a list.")
    normalized = []
    for i, tool in enumerate(tools or ()):
        if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
            raise RequestError(f"tools[{i}]: only tools of type 'function' are supported.")
        function = tool.get("function", tool)
        if not isinstance(function, Mapping) or not _is_name(function.get("name")):
            raise RequestError(f"tools[{i}] needs a function with a name.")
        if not isinstance(function.get("parameters") or {}, Mapping):
            raise RequestError(f"tools[{i}]: `parameters` must be a JSON Schema object.")
        fields = {k: v for k, v in function.items() if v is not None and k != "type"}
        normalized.append({"type": "function", "function": fields})
    return normalized


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(name.strip())


def _message(message: Mapping[str, Any], where: str) -> dict[str, Any]:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"{where} needs a `role` among {', '.join(_ROLES)}.")
    normalized = {"role": _ROLES[role], "content": _text(message.get("content"), where)}
    for key in ("name", "tool_call_id"):
        if isinstance(message.get(key), str):
            normalized[key] = message[key]
    if role == "assistant":
        return normalized | _assistant_fields(message, normalized["content"], where)
    return normalized


def _text(content: object, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where}: `content` must be a string or a list of text parts.")
    # Joined here, so that a control token cut across two parts is still seen as text.
    return "".join(_part_text(part, where) for part in content)


def _part_text(part: object, where: str) -> str:
    if isinstance(part, Mapping):
        kind = part.get("type", "text")
        if kind not in ("text", "input_text", "output_text", "refusal"):
            raise RequestError(
                f"{where}: content of type {str(kind)[:40]!r} is not supported. "
                "The model reads only text."
            )
        part = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(part, str):
        raise RequestError(f"{where}: a content part needs a string in `text`.")
    return part


def _assistant_fields(message: Mapping[str, Any], content: str, where: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    reasoning = message.get("reasoning_content")
    if reasoning is None:
        reasoning = message.get("reasoning")
    if reasoning is None and END_THINK in content:
        # Reasoning sent back inline. The template would split it, but sees no tags in text.
        reasoning, _, fields["content"] = content.partition(END_THINK)
        reasoning = reasoning.rpartition(THINK)[2]
    if reasoning is not None:
        if not isinstance(reasoning, str):
            raise RequestError(f"{where}: past reasoning must be a string.")
        fields["reasoning_content"] = reasoning
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple):
        raise RequestError(f"{where}: `tool_calls` must be a list.")
    if calls:
        fields["tool_calls"] = [
            _tool_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)
        ]
    return fields


def _tool_call(call: object, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not _is_name(function.get("name")):
        raise RequestError(f"{where} needs a function with a name.")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments) if arguments.strip() else None
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{where}: `arguments` is not valid JSON: {error}") from None
    if arguments is not None and not isinstance(arguments, Mapping):
        raise RequestError(f"{where}: `arguments` must be a JSON object.")
    normalized = {
        "type": "function",
        "function": {"name": function["name"], "arguments": dict(arguments or {})},
    }
    if isinstance(call, Mapping) and isinstance(call.get("id"), str):
        normalized["id"] = call["id"]
    return normalized
