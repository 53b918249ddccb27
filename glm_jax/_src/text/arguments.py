"""Writes a tool call's raw arguments as JSON, in the types that the tool's schema declares."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from glm_jax._src.text.messages import MAX_VALUE_NESTING

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    dict: "object",
    list: "array",
    str: "string",
}
_BOOLEANS = {"true": "true", "1": "true", "false": "false", "0": "false"}
# Python refuses to read a number of more than 4300 digits.
_MAX_DIGITS = 4000


class ArgumentWriter:
    """Each method returns the JSON that can now be sent. A string is sent as it is written."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._parameters = parameters
        self._num_arguments = 0
        # Of the open value, if there is one.
        self._types: frozenset[str] | None = None
        self._raw: list[str] = []
        self.has_value = False

    def open_value(self, key: str) -> str:
        self._types, self._raw, self.has_value = permitted_types(self._parameters, key), [], False
        opening = ", " if self._num_arguments else "{"
        self._num_arguments += 1
        quote = '"' if self._types == {"string"} else ""
        return f"{opening}{json.dumps(key, ensure_ascii=False)}: {quote}"

    def extend_value(self, text: str) -> str:
        self.has_value = True
        if self._types == {"string"}:
            return json.dumps(text, ensure_ascii=False)[1:-1]
        self._raw.append(text)
        return ""

    def close_value(self) -> str:
        types, self._types = self._types, None
        if types is None:
            return ""
        return '"' if types == {"string"} else to_json("".join(self._raw), types)

    def close(self) -> str:
        return "}" if self._num_arguments else "{}"


def permitted_types(parameters: Mapping[str, Any], key: str) -> frozenset[str]:
    """The JSON types allowed for one argument. A string, where the schema does not say."""
    properties = [
        schema["properties"].get(key)
        for schema in _alternatives(parameters, parameters)
        if isinstance(schema.get("properties"), Mapping)
    ]
    declared = [schema for schema in properties if schema is not None]
    types: set[str] = set()
    for schema in _alternatives(declared or parameters.get("additionalProperties"), parameters):
        types.update(name for name in _as_list(schema.get("type")) if isinstance(name, str))
        values = _as_list(schema.get("enum")) + ([schema["const"]] if "const" in schema else [])
        types.update(_TYPE_NAMES.get(type(value), "string") for value in values)
        if schema.get("nullable") is True:
            types.add("null")
    return frozenset(types or {"string"})


def to_json(raw: str, types: frozenset[str]) -> str:
    """`raw` as JSON: a permitted type, with string last; else any JSON; else the raw text."""
    word = raw.strip()
    if "null" in types and word == "null":
        return "null"
    kind, encoded = _read_json(word)
    if kind not in (None, "string") and (
        kind in types or (kind == "integer" and "number" in types)
    ):
        return encoded
    if "boolean" in types and word.lower() in _BOOLEANS:
        return _BOOLEANS[word.lower()]
    if "string" not in types:
        if kind is not None:
            return encoded
        if types & {"integer", "number"} and re.fullmatch(f"[0-9]{{1,{_MAX_DIGITS}}}", word):
            return word.lstrip("0") or "0"
    return json.dumps(raw, ensure_ascii=False)


def _read_json(text: str) -> tuple[str | None, str]:
    """Its type and usual spelling. No type unless it is JSON that a client could send back."""
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
        encoded = json.dumps(value, ensure_ascii=False)
        encoded.encode()  # An escape may have spelled a lone surrogate.
    except (ValueError, RecursionError):
        return None, text
    if _nesting(value) > MAX_VALUE_NESTING:
        return None, text
    # A number beyond the range of floats stays as it was written.
    return _TYPE_NAMES[type(value)], text if "Infinity" in encoded else encoded


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _nesting(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]
    return depth


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _alternatives(schemas: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """`schemas`, and all that they reach through anyOf, oneOf, allOf and local references."""
    found: dict[int, Mapping[str, Any]] = {}
    pending = list(_as_list(schemas))
    while pending:
        schema = pending.pop()
        if isinstance(schema, Mapping) and id(schema) not in found:
            found[id(schema)] = schema
            for combinator in ("anyOf", "oneOf", "allOf"):
                pending.extend(_as_list(schema.get(combinator)))
            pending.append(_resolve(schema.get("$ref"), root))
    return list(found.values())


def _resolve(reference: object, root: Mapping[str, Any]) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for name in reference.split("/")[1:]:
        target = target.get(name) if isinstance(target, Mapping) else None
    return target
