"""Writes the Lark rules for tool calls, in the format that `reply_parser` reads.

    <tool_call>NAME<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>

The tags are tokens, which no regex matches, so a value can hold any text.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from glm_jax._src.core.errors import RequestError
from glm_jax._src.text import arguments, tags
from glm_jax._src.text.grammar import schemas
from glm_jax._src.text.grammar.schemas import ANY_TEXT, Branch, literal

# Each value that has a $ref carries its tool's whole schema, so rules can outgrow the request.
_MAX_RULE_CHARS = 8 << 20
# As the chat template prints a value, so that a call that comes back hits the prefix cache.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OBJECT_KEYWORDS_REFUSED = ("patternProperties", "minProperties", "maxProperties", "enum", "const")
_LOCAL_REFERENCE = re.compile(r'"\$ref": "#(?=[/"])')

# The parser strips a key.
_ANY_KEY = r"/[^\s\x1c-\x1f](.*[^\s\x1c-\x1f])?/"
# Where an argument may be a string or something else, the parser reads these as the latter.
_SPACE = r"[\s\x1c-\x1f]*"
_NUMBER = r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_LOOKS_LIKE = {
    "null": "null",
    "boolean": "(?i:true|false)|0|1",
    "integer": "-?[0-9]+",
    "number": _NUMBER,
    "object": r"\{(?s:.*)",
    "array": r"\[(?s:.*)",
}


class CallRules:
    """Collects the rules for the calls of one request."""

    def __init__(self, tag_ids: Mapping[str, int]) -> None:
        self._tag = {tag: f"<[{token_id}]>" for tag, token_id in tag_ids.items()}
        self._names: dict[str, str] = {}
        self._num_chars = 0

    @property
    def text(self) -> str:
        return "\n".join(f"{name}: {body}" for body, name in self._names.items())

    def free_call(self, name: str) -> str:
        """Any keys and values."""
        return self._call(name, self._argument(_ANY_KEY, ANY_TEXT) + "*")

    def checked_call(self, name: str, parameters: Mapping[str, Any]) -> str:
        """Arguments that satisfy `parameters`, in the order of its properties."""
        expander = schemas.Expander(parameters)
        options = [
            self._arguments(branch, parameters, expander)
            for branch in expander.branches([parameters])
            if "object" in schemas.branch_types(branch)
        ]
        if not options:
            raise RequestError("it must describe an object")
        return self._call(name, f"({' | '.join(options)})")

    def _call(self, name: str, body: str) -> str:
        return self._define(
            f"{self._tag[tags.CALL]} {self._word(name)} {body} {self._tag[tags.END_CALL]}"
        )

    def _arguments(
        self, branch: Branch, root: Mapping[str, Any], expander: schemas.Expander
    ) -> str:
        for keyword in _OBJECT_KEYWORDS_REFUSED:
            if any(keyword in schema for schema in branch):
                raise RequestError(f"{keyword} is not supported at its top level")
        required = dict.fromkeys(key for schema in branch for key in schema.get("required", ()))
        keys = dict.fromkeys(key for schema in branch for key in schema.get("properties", ()))

        def value_of(key: str | None) -> str:
            own = [
                schema.get("properties", {}).get(key, schema.get("additionalProperties", True))
                for schema in branch
            ]
            types = arguments.permitted_types(root, " " if key is None else key)
            return self._value(expander.branches(own), types, root)

        parts = []
        for key in keys | required:
            if value := value_of(key):
                parts.append(self._argument(self._word(key), value) + "?" * (key not in required))
            elif key in required:
                raise RequestError(f"no value of the required property {key!r:.80} can be written")
        if _invites_other_keys(branch) and (value := value_of(None)):
            # Keys of other branches too, since the parser would give them those branches' types.
            declared = keys | required | _all_keys(root, expander)
            other = " & ".join([_ANY_KEY, *(f"~{literal(key)}" for key in declared)])
            parts.append(self._argument(self._define(other, "TEXT"), value) + "*")
        return " ".join(parts) or '""'

    def _value(
        self, branches: list[Branch], read_as: frozenset[str], root: Mapping[str, Any]
    ) -> str:
        """The values of `branches` that the parser reads back unchanged. Empty if none."""
        strings, others = [], []
        for branch in branches:
            types = schemas.branch_types(branch)
            if "string" in types & read_as:
                strings.append(schemas.string_terminal(branch))
            if "string" in read_as:
                types &= read_as | ({"integer"} if "number" in read_as else set())
            if types := types - {"string"}:
                others.append({"allOf": [*branch, {"type": sorted(types)}]})
        options = []
        if strings:
            text = " | ".join(strings)
            if taken := [_LOOKS_LIKE[name] for name in _LOOKS_LIKE if name in read_as]:
                text = f"({text}) & ~/{_SPACE}({'|'.join(taken)}){_SPACE}/"
            options.append(self._define(text, "TEXT"))
        if others:
            options.append(self._define(f"%json {_standalone({'anyOf': others}, root)}"))
        return " | ".join(options)

    def _argument(self, key: str, value: str) -> str:
        tag = self._tag
        return self._define(
            f"{tag[tags.KEY]} {key} {tag[tags.END_KEY]} "
            f"{tag[tags.VALUE]} ({value}) {tag[tags.END_VALUE]}"
        )

    @staticmethod
    def _word(name: str) -> str:
        if not name or name != name.strip():
            raise RequestError(f"the name {name!r:.80} is empty, or has a space at one end")
        return literal(name)

    def _define(self, body: str, prefix: str = "rule") -> str:
        """Names `body`. An upper-case name makes it one lexeme, which is what keeps masks fast."""
        if body not in self._names:
            self._names[body] = f"{prefix}_{len(self._names)}"
            self._num_chars += len(body)
            if self._num_chars > _MAX_RULE_CHARS:
                raise RequestError(f"it expands to over {_MAX_RULE_CHARS >> 20} MiB of rules")
        return self._names[body]


def _invites_other_keys(branch: Branch) -> bool:
    """JSON Schema permits undeclared keys by default, but a tool that lists its own wants none."""
    if any("additionalProperties" in schema for schema in branch):
        return True
    return any(branch) and not any("properties" in schema for schema in branch)


def _all_keys(root: Mapping[str, Any], expander: schemas.Expander) -> dict[str, None]:
    parts = [schema for branch in expander.branches([root]) for schema in branch]
    return dict.fromkeys(key for schema in parts for key in schema.get("properties", ()))


def _standalone(part: dict[str, Any], root: Mapping[str, Any]) -> str:
    """A part of `root` as a schema of its own, with `root` inside it if it refers there."""
    schema = {"x-guidance": _JSON_STYLE, **part}
    if _LOCAL_REFERENCE.search(json.dumps(part)):
        schema["$defs"] = {"root": {k: v for k, v in root.items() if k not in ("$id", "$schema")}}
    return _LOCAL_REFERENCE.sub(r"\g<0>/$defs/root", json.dumps(schema))
