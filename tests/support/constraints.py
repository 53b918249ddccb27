"""Varied schemas, and a check of a reply against its schema by an outside validator."""

import json
import queue
import random
from typing import NamedTuple

import jsonschema_rs

from glm_jax import SamplingParams, StructuredOutputsParams
from glm_jax._src.text import reply
from glm_jax._src.text.declared_tools import DeclaredTools
from glm_jax._src.text.reply_parser import ReplyParser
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
    {"type": "number"},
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
    """A finished reply's parts, as the server would return them."""
    parser = ReplyParser(
        starts_in_reasoning=starts_in_reasoning,
        tools=DeclaredTools(tools),
        tag_tokens=TagTokens(tokenizer).extend(token_ids),
    )
    text = tokenizer.decode(token_ids, skip_special_tokens=True)
    return reply.join(parser.push(text) + parser.finish(finished=True))


def assert_valid(schema, text):
    # Python reads 1e999 as infinity, which the validator would not take for a number.
    value = json.loads(text, parse_float=lambda word: max(-1e308, min(float(word), 1e308)))
    validator = jsonschema_rs.Draft202012Validator(schema, validate_formats=True)
    assert validator.is_valid(value), f"{text} does not satisfy {schema}"


def assert_valid_calls(parts, tools):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    assert {part.kind for part in parts} - {"reasoning"} == {"call"}
    for part in parts:
        if part.kind == "call":
            assert_valid(schemas[part.name], part.text)


class Case(NamedTuple):
    """A seeded request. With neither an answer's schema nor tools, it is free."""

    prompt: list[int]
    params: SamplingParams
    starts_in_reasoning: bool
    tools: list[dict] | None = None
    tool_choice: str | dict | None = None

    def check(self, tokenizer, token_ids):
        parts = parse(tokenizer, token_ids, self.tools, self.starts_in_reasoning)
        if self.tools:
            assert_valid_calls(parts, self.tools)
        elif output := self.params.structured_outputs:
            (content,) = [part.text for part in parts if part.kind == "content"]
            assert_valid(output.json, content)


def random_case(seed, tokenizer, kind, max_tokens):
    """`kind` is "json", "required", "named" or "free"."""
    rng = random.Random(seed)
    tools = tool_choice = output = None
    if kind == "json":
        output = StructuredOutputsParams(json=random_schema(rng))
    elif kind != "free":
        tools = [tool(name, random_schema(rng)) for name in ("get", "get_all", "set")]
        tool_choice = kind if kind == "required" else rng.choice(tools)
    reasons = kind != "free" and rng.random() < 0.3
    params = SamplingParams(
        max_tokens=max_tokens,
        seed=seed,
        temperature=rng.choice([0.7, 1, 3]),
        top_k=rng.choice([0, 0, 50]),
        top_p=rng.choice([1, 0.95]),
        # Random weights would think for hundreds of tokens.
        logit_bias={tokenizer.control_id("</think>"): 8 * reasons},
        structured_outputs=output,
    )
    prompt = [rng.randrange(256) for _ in range(rng.randint(1, 70))]
    return Case(prompt, params, reasons, tools, tool_choice)


class Ending(NamedTuple):
    token_ids: list[int]
    finish_reason: str


def run_cases(engine, cases):
    """Submits them all at once, and returns an `Ending` for each."""
    arrivals = [queue.SimpleQueue() for _ in cases]
    for case, own in zip(cases, arrivals):
        output = case.params.structured_outputs
        grammar = engine.input_processor.grammars.compile(output, case.tools, case.tool_choice)
        options = {"starts_in_reasoning": case.starts_in_reasoning, "grammar": grammar}
        engine.submit(case.prompt, case.params, own.put, **options)
    outputs = []
    for own in arrivals:
        deltas = [own.get(timeout=600)]
        while not deltas[-1].finish_reason:
            deltas.append(own.get(timeout=600))
        assert deltas[-1].error is None, deltas[-1].error
        token_ids = [token_id for delta in deltas for token_id in delta.token_ids]
        outputs.append(Ending(token_ids, deltas[-1].finish_reason))
    return outputs
