"""Brings OpenAI-style messages and tools into the one form that every GLM template renders."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic_core

from glm_jax._src.core.errors import RequestError
from glm_jax._src.text.large_json import JsonSize
from glm_jax._src.text.tags import END_THINK, THINK

MAX_MESSAGES = 1 << 16
MAX_NESTING = 64
# An argument's value lies seven levels into what the template is given.
MAX_VALUE_NESTING = MAX_NESTING - 7

# Templates drop a role that they do not know, without a word.
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# Only the kind reaches the template, which tells the model what it is missing. Nothing is fetched.
_MEDIA = {
    spelling: kind
    for kind in ("image", "video", "audio")
    for spelling in (kind, f"{kind}_url", f"input_{kind}")
}
# The templates have no words for these, and would drop them in silence.
_FILES = ("file", "input_file", "document")
_FILE_NOTE = "[A file is attached here. You cannot read it, since you take only text.]"


def normalize_messages(
    messages: Sequence[Mapping[str, Any]], separator: str = ""
) -> list[dict[str, Any]]:
    """`separator` goes between a message's text parts."""
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= MAX_MESSAGES:
        raise RequestError(f"`messages` must list at least one message, at most {MAX_MESSAGES}.")
    size = JsonSize()
    return [
        new
        for i, old in enumerate(messages)
        for new in _messages(old, f"messages[{i}]", separator, size)
    ]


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
        if tool.get("defer_loading") is not None:  # Templates look for it inside the function.
            fields.setdefault("defer_loading", tool["defer_loading"])
        normalized.append({"type": "function", "function": fields})
    return normalized


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(name.strip())


def _messages(
    message: Mapping[str, Any], where: str, separator: str, size: JsonSize
) -> list[dict[str, Any]]:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"{where} needs a `role` among {', '.join(_ROLES)}.")
    parts = _parts(message.get("content"), where)
    normalized = {"role": _ROLES[role], "content": _visible(parts, separator)}
    for key in ("name", "tool_call_id"):
        if isinstance(message.get(key), str):
            normalized[key] = message[key]
    if role == "assistant":
        return [normalized | _assistant_fields(message, parts, normalized["content"], where, size)]
    references = [part for part in parts if part["type"] == "tool_reference"]
    if references and normalized["role"] == "tool":
        # A template shows either the tools that a result refers to or its text, so each gets one.
        return [normalized | {"content": references}] + [normalized] * bool(normalized["content"])
    return [normalized]


def _parts(content: object, where: str) -> list[dict[str, str]]:
    if content is None or isinstance(content, str):
        content = [content or ""]
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where}: `content` must be a string or a list of parts.")
    return [_part(part, where) for part in content]


def _part(part: object, where: str) -> dict[str, str]:
    if not isinstance(part, Mapping):
        part = {"text": part}
    kind = str(part.get("type", "text"))
    if kind in _MEDIA:
        return {"type": _MEDIA[kind]}
    if kind in _FILES:
        return {"type": "text", "text": _FILE_NOTE}
    if kind == "redacted_thinking":
        return {"type": kind}
    if kind == "tool_reference":
        return {
            "type": kind,
            "name": _string(part, "name" if "name" in part else "tool_name", where),
        }
    if kind == "thinking":
        return {"type": kind, "text": _string(part, "text" if "text" in part else kind, where)}
    if kind not in _TEXT_KEYS:
        raise RequestError(f"{where}: content of type {kind[:40]!r} is not supported.")
    return {"type": "text", "text": _string(part, _TEXT_KEYS[kind], where)}


def _string(part: Mapping[str, Any], key: str, where: str) -> str:
    if not isinstance(part.get(key), str):
        raise RequestError(f"{where}: a content part needs a string in `{key}`.")
    return part[key]


def _visible(parts: list[dict[str, str]], separator: str) -> str | list[dict[str, str]]:
    """A string, unless there are media."""
    shown = (part for part in parts if part["type"] == "text" or part["type"] in _MEDIA)
    merged: list[dict[str, str]] = []
    for kind, run in itertools.groupby(shown, lambda part: part["type"]):
        if kind == "text":
            # Joined here, so that a control token cut across two parts is still seen as text.
            merged.append({"type": kind, "text": separator.join(part["text"] for part in run)})
        else:
            merged += run
    if all(part["type"] == "text" for part in merged):
        return merged[0]["text"] if merged else ""
    return merged


def _assistant_fields(
    message: Mapping[str, Any],
    parts: list[dict[str, str]],
    content: object,
    where: str,
    size: JsonSize,
) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    reasoning = message.get("reasoning_content")
    if reasoning is None:
        reasoning = message.get("reasoning")
    if reasoning is None and (thoughts := [p["text"] for p in parts if p["type"] == "thinking"]):
        reasoning = "".join(thoughts)
    if reasoning is None and isinstance(content, str) and END_THINK in content:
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
            _tool_call(call, f"{where}.tool_calls[{i}]", size) for i, call in enumerate(calls)
        ]
    elif isinstance(call := message.get("function_call"), Mapping) and call.get("name"):
        # OpenAI's older form. One without a name is a client's placeholder for none.
        fields["tool_calls"] = [_tool_call(call, f"{where}.function_call", size)]
    return fields


def _tool_call(call: object, where: str, size: JsonSize) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not _is_name(function.get("name")):
        raise RequestError(f"{where} needs a function with a name.")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        size.add(arguments.encode(errors="replace"), "The text of the past calls' `arguments`")
        try:
            arguments = _read_arguments(arguments) if arguments.strip() else None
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


def _read_arguments(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        # A call that was cut off comes back as it was sent, and is read as far as it goes.
        return pydantic_core.from_json(text.encode(), allow_partial="trailing-strings")
