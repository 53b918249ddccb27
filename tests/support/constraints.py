"""Varied schemas, and a check of a reply against its schema by an outside validator."""

import json

import jsonschema_rs

from glm_jax._src.text.reply_parser import Reply, ReplyParser
from glm_jax._src.text.tag_tokens import TagTokens

FORMATS = "date time date-time duration email hostname ipv4 ipv6 uuid uri".split()  # noqa: SIM905
# Small enough that a model which knows no JSON comes to their end.
_LEAVES = [
    {"type": "string", "maxLength": 6},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
    {"type": "string", "pattern": "a/|^b", "maxLength": 4},
    {"enum": ["red", " two words ", 'é"\\\n', "null", "7", "</arg_value>"]},
    {"enum": ["1", 2, None, True, "x", [1, "a"], {"k": 1.5}]},
    {"const": "only"},
    {"type": "integer"},
    {"type": "integer", "minimum": -5, "exclusiveMaximum": 300, "multipleOf": 5},
    {"type": "number", "minimum": 0, "maximum": 2.5},
    {"type": "boolean"},
    {"type": "null"},
    {"type": ["string", "null"], "maxLength": 4},
    {
        "anyOf": [
            {"type": "string", "pattern": "^[0-9n]{1,2}$"},
            {"type": "integer", "minimum": 500},
        ]
    },
    {"anyOf": [{"type": "string", "pattern": "^[01x]$"}, {"const": False}]},
    {"oneOf": [{"const": "a"}, {"const": "b"}]},
    {"allOf": [{"$ref": "#/$defs/word"}, {"minLength": 2}]},
    {"$ref": "#/$defs/list"},
    {"anyOf": [{"$ref": "#/$defs/list"}, {"$ref": "#/$defs/word"}]},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
]
_DEFINITIONS = {
    "word": {"type": "string", "pattern": "^[a-z{]{1,4}$"},
    "list": {
        "type": "object",
        "properties": {"next": {"anyOf": [{"$ref": "#/$defs/list"}, {"type": "null"}]}},
        "required": ["next"],
        "additionalProperties": False,
    },
}
_KEYS = ["id", "name", "file path", "größe", 'a"b', "n"]


def random_schema(rng):
    return {**_object(rng, 2), "$defs": _DEFINITIONS}


def _object(rng, depth):
    keys = rng.sample(_KEYS, rng.randint(1, 3))
    return {
        "type": "object",
        "properties": {key: _value(rng, depth) for key in keys},
        "required": [key for key in keys if rng.random() < 0.7],
        "additionalProperties": False,
    }


def _value(rng, depth):
    draw = rng.random() if depth else 1
    if draw < 0.12:
        return _object(rng, depth - 1)
    if draw < 0.25:
        bounds = {"minItems": rng.randint(0, 1), "maxItems": 2}
        return {"type": "array", "items": _value(rng, depth - 1), **bounds}
    return rng.choice(_LEAVES)


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def parse(tokenizer, token_ids, tools=None, starts_in_reasoning=False):
    """A finished reply as the server would return it."""
    parser = ReplyParser(
        starts_in_reasoning=starts_in_reasoning,
        tools=tools,
        tag_tokens=TagTokens(tokenizer).extend(token_ids),
    )
    text = tokenizer.decode(token_ids, skip_special_tokens=True)
    return Reply.join([parser.push(text), parser.finish(finished=True)])


def assert_valid(schema, text):
    # Python reads 1e999 as infinity, which the validator would not take for a number.
    value = json.loads(text, parse_float=lambda word: max(-1e308, min(float(word), 1e308)))
    validator = jsonschema_rs.Draft202012Validator(schema, validate_formats=True)
    assert validator.is_valid(value), f"{text} does not satisfy {schema}"


def assert_valid_calls(reply, tools):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    assert reply.tool_calls
    for call in reply.tool_calls:
        assert_valid(schemas[call.name], call.arguments)
