"""Gives a tool call's raw argument values the types that the tool's schema declares."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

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
    try:
        value = json.loads(word)
        encoded = json.dumps(value, ensure_ascii=False, allow_nan=False)
        encoded.encode()  # An escape may have spelled a lone surrogate.
        kind = _TYPE_NAMES[type(value)]
    except (ValueError, RecursionError):
        kind = None
    if kind not in (None, "string") and (
        kind in types or (kind == "integer" and "number" in types)
    ):
        return encoded
    if "boolean" in types and word.lower() in _BOOLEANS:
        return _BOOLEANS[word.lower()]
    if "string" not in types:
        if kind is not None:
            return encoded
        if types & {"integer", "number"} and word.isascii() and word.isdigit():
            return word.lstrip("0") or "0"
    return json.dumps(raw, ensure_ascii=False)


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
