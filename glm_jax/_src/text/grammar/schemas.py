"""Reads a tool's JSON Schema far enough to spell its arguments in GLM's format.

A string argument is raw text, with no quotes or escapes, so llguidance's JSON compiler cannot
describe it. Every schema that comes here has passed that compiler, which checks its keywords.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import llguidance

from glm_jax._src.core.errors import RequestError

# Schemas without combinators or references, all of which a value must satisfy.
Branch = list[Mapping[str, Any]]

ANY_TEXT = "/(?s:.*)/"

_MAX_EXPANSION_STEPS = 20_000
_MAX_REFERENCE_DEPTH = 64
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_TYPES = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": float,
    "object": dict,
    "array": list,
    "string": str,
}

_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([1-9][0-9]{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_TIME_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAY_SPAN = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,30}"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,3}}"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_SHORT_IPV6 = "|".join(
    (f"({_GROUP}:){{{before}}}:" if before else "::")
    + (f"({_GROUP}(:{_GROUP}){{0,{6 - before}}})?" if before < 7 else "")
    for before in range(8)
)
_URI_CHAR = f"([a-zA-Z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_AUTHORITY = "//([a-zA-Z0-9._~-]+(:[0-9]{1,4})?)?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAY_SPAN}({_TIME_SPAN})?|{_TIME_SPAN}|[0-9]+W)",
    "email": rf"[a-zA-Z0-9_%+-](\.?[a-zA-Z0-9_%+-]){{0,31}}@{_LABEL}(\.{_LABEL}){{1,2}}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|{_SHORT_IPV6}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": (
        f"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}|{_URI_CHAR}+)(/{_URI_CHAR}*)*"
        rf"(\?({_URI_CHAR}|[/?])*)?(#({_URI_CHAR}|[/?])*)?"
    ),
}
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)


class Expander:
    """Multiplies out the combinators of one root schema's parts, within a budget for them all."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._steps_left = _MAX_EXPANSION_STEPS

    def branches(self, schemas: list[Any], depth: int = 0) -> list[Branch]:
        """A value satisfies all of `schemas` when it satisfies one of these branches."""
        if depth > _MAX_REFERENCE_DEPTH:
            raise RequestError("its references go round in a circle, or nest too deeply")
        branches: list[Branch] = [[]]
        for schema in schemas:
            for choices in self._factors(schema, depth + 1):
                self._steps_left -= len(branches) * len(choices)
                if self._steps_left < 0:
                    raise RequestError("it has too many properties and alternatives")
                branches = [branch + choice for branch in branches for choice in choices]
        return branches

    def _factors(self, schema: Any, depth: int) -> Iterator[list[Branch]]:
        if isinstance(schema, bool):
            yield [[]] if schema else []
            return
        yield [[{key: value for key, value in schema.items() if key not in _COMBINATORS}]]
        if "$ref" in schema:
            yield self.branches([self._resolve(schema["$ref"])], depth)
        if "allOf" in schema:
            yield self.branches(schema["allOf"], depth)
        # llguidance accepts a oneOf only when no value can match two of its options.
        for options in (schema[key] for key in ("anyOf", "oneOf") if key in schema):
            yield [branch for option in options for branch in self.branches([option], depth)]

    def _resolve(self, reference: str) -> Any:
        start, *path = unquote(reference).split("/")
        if start != "#":
            raise RequestError(f"$ref {reference!r:.80} must be a path that starts with '#/'")
        target: Any = self._root
        for step in path:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) else name]
        return target


def branch_types(branch: Branch) -> set[str]:
    types = set(_TYPES)
    for schema in branch:
        if "type" in schema:
            named = {schema["type"]} if isinstance(schema["type"], str) else set(schema["type"])
            types &= named | ({"integer"} if "number" in named else set())
        for values in _listed_values(schema):
            kinds = set(map(type, values))
            types &= {name for name, kind in _TYPES.items() if kind in kinds}
    return types


def string_terminal(branch: Branch) -> str:
    """A Lark expression for the raw strings that satisfy `branch`."""
    parts = []
    for schema in branch:
        for values in _listed_values(schema):
            parts.append(" | ".join(literal(v) for v in values if isinstance(v, str)))
        if "minLength" in schema or "maxLength" in schema:
            bounds = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
            parts.append(f"/(?s:.{{{bounds}}})/")
        if "pattern" in schema:
            parts.append(_search(schema["pattern"]))
        if "format" in schema:
            if schema["format"] not in _FORMATS:
                raise RequestError(f"the format {schema['format']!r:.80} is not supported")
            parts.append(regex(_FORMATS[schema["format"]]))
    return " & ".join(f"({part})" for part in parts) or ANY_TEXT


def literal(text: str) -> str:
    # Lark's strings are JSON's, except that it wants DEL escaped.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, 'dw') or '()'}/"


def _listed_values(schema: Mapping[str, Any]) -> Iterator[list[Any]]:
    if "enum" in schema:
        yield schema["enum"]
    if "const" in schema:
        yield [schema["const"]]


def _search(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, unless it is anchored."""
    bare = _ESCAPE_OR_CLASS.sub("", pattern)
    before, after = ("" if anchor in bare else ANY_TEXT for anchor in "^$")
    return f"{before} {regex(pattern)} {after}"
