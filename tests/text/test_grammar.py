"""Grammars against random walks through their masks, the reply parser and an outside validator."""

import json
import random
import re

import numpy as np
import pytest

from glm_jax import StructuredOutputsParams as Output
from glm_jax._src.core.errors import RequestError
from glm_jax._src.text.grammar.compiler import GrammarCompiler
from glm_jax._src.text.grammar.limits import MAX_BYTES
from glm_jax._src.text.grammar.matcher import Matcher, make_masks
from glm_jax._src.text.tokenizer import Tokenizer
from tests.support import constraints
from tests.support.chat_files import write_tokenizer
from tests.support.constraints import assert_valid, assert_valid_calls, random_schema, tool

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [tool("get", CITY), tool("get_all", {})]
GET = "<tool_call>get<arg_key>city</arg_key><arg_value>Bern</arg_value></tool_call>"
GET_ALL = "<tool_call>get_all</tool_call>"
OWN_DOCUMENT = {"$id": "urn:a", "$defs": {"b": {}}, "$ref": "#/$defs/b"}
WRONG_KEY = GET.replace("city", "town")


class Walker:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.eos = tokenizer.control_id("<|user|>")
        eos_ids = [tokenizer.control_id("<|endoftext|>"), self.eos]
        self.compile = GrammarCompiler(tokenizer, tokenizer.vocab_size + 9, eos_ids).compile
        self.eos_ids = set(eos_ids)

    def allowed(self, matcher, drafts=()):
        masks, rows = make_masks([(matcher, drafts)], 1 + len(drafts))
        bits = np.unpackbits(masks[rows[0]].view(np.uint8), axis=1, bitorder="little")
        return [np.flatnonzero(row[: self.tokenizer.vocab_size]).tolist() for row in bits]

    def accepts(self, grammar, text, starts_in_reasoning=False):
        matcher = Matcher(grammar, starts_in_reasoning)
        for token_id in [*self.tokenizer.encode(text), self.eos]:
            if token_id not in self.allowed(matcher)[0]:
                return False
            assert matcher.advance(token_id) is None
        return True

    def walk(self, grammar, rng, starts_in_reasoning=False):
        """A whole reply. Control tokens are favoured, so that free text comes to an end."""
        matcher, token_ids = Matcher(grammar, starts_in_reasoning), []
        while not self.eos_ids.intersection(token_ids[-1:]):
            (allowed,) = self.allowed(matcher)
            token_ids.append(rng.choice(allowed[-17:] if rng.random() < 0.2 else allowed))
            assert matcher.advance(token_ids[-1]) is None
        return token_ids

    def text(self, grammar, rng):
        return self.tokenizer.decode(self.walk(grammar, rng)[:-1])

    def check_calls(self, parameters, rng, count):
        tools = [tool("f", parameters)]
        grammar = self.compile(None, tools, "required", False)
        for _ in range(count):
            reply = constraints.parse(self.tokenizer, self.walk(grammar, rng), tools)
            assert_valid_calls(reply, tools)


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    return Walker(Tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer"))))


def test_whatever_a_schema_lets_through_validates_as_an_answer_and_as_a_call(walker):
    rng = random.Random(0)
    for _ in range(150):
        schema = random_schema(rng)
        assert_valid(schema, walker.text(walker.compile(Output(json=schema)), rng))
        walker.check_calls(schema, rng, 3)


@pytest.mark.parametrize("name", constraints.FORMATS)
def test_a_raw_string_keeps_its_format(walker, name):
    string = {"type": "string", "format": name}
    walker.check_calls({"properties": {"a": string}, "required": ["a"]}, random.Random(0), 30)


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "object"},
        {"properties": {"a": {}, "b": True, "c": False}, "required": ["a", "other"]},
        {"properties": {"a": {"type": "integer"}}, "additionalProperties": {"type": "boolean"}},
        {"properties": {"a": {"type": "integer"}, "b": {"$ref": "#/properties/a"}}},
        {"type": "object", "properties": {"child": {"$ref": "#"}}, "additionalProperties": False},
        {"$ref": "#/definitions/city", "definitions": {"city": CITY}},
        {"allOf": [CITY, {"properties": {"city": {"maxLength": 1}}}]},
        {"anyOf": [CITY, {"properties": {"city": {"const": 5}, "n": {"type": "null"}}}]},
        {"properties": {"a": {"type": "string", "nullable": True, "pattern": "^(null|x)$"}}},
    ],
)
def test_the_top_level_of_a_tool_takes_many_shapes(walker, parameters):
    walker.check_calls(parameters, random.Random(0), 20)


def test_a_call_is_allowed_just_as_the_template_writes_it(walker):
    values = {
        "code": 'if a < b:\n\tprint("é\\")\n',
        "note": "12",
        "when": "2024-02-29T23:59:00+01:00",
        "edits": [{"line": 3, "old": "a\n"}],
        "limit": None,
        "extra": "x",
    }
    properties = {
        "code": {"type": "string"},
        "skipped": {"type": "string"},
        "note": {"type": ["string", "null"]},
        "when": {"type": "string", "format": "date-time"},
        "edits": {"type": "array", "items": {"type": "object"}},
        "limit": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    }
    parameters = {"properties": properties, "additionalProperties": True}
    arguments = "".join(
        f"<arg_key>{key}</arg_key><arg_value>"
        f"{value if isinstance(value, str) else json.dumps(value)}</arg_value>"
        for key, value in values.items()
    )
    grammar = walker.compile(None, [tool("edit", parameters)], "required")
    assert walker.accepts(grammar, f"<tool_call>edit{arguments}</tool_call>")


@pytest.mark.parametrize(
    ("options", "allowed", "forbidden"),
    [
        ({"tool_choice": "required"}, [GET, GET_ALL + GET], ["", "Hi", "Hi" + GET, WRONG_KEY]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [GET_ALL], [GET + GET]),
        ({"tool_choice": {"function": {"name": "get"}}}, [GET], [GET_ALL, GET + GET]),
        ({"tool_choice": "none"}, ["", "Hi"], [GET, "Hi" + GET_ALL, "<arg_key>"]),
        ({"parallel_tool_calls": False}, ["Hi", "Hi" + WRONG_KEY], [GET + GET]),
        (
            {"tools": [tool("get", CITY, strict=True), TOOLS[1]]},
            ["", "Hi" + GET + "\n" + GET, WRONG_KEY.replace("get", "get_all")],
            [WRONG_KEY, "<tool_call>get</tool_call>"],
        ),
        ({"structured_outputs": Output(json_object=True)}, ["{}", GET], ["Hi", "{}" + GET]),
        ({"structured_outputs": Output(choice=["a"]), "tool_choice": "none"}, ["a"], [GET]),
    ],
)
def test_tool_choice(walker, options, allowed, forbidden):
    grammar = walker.compile(**{"tools": TOOLS, **options})
    assert [text for text in allowed + forbidden if walker.accepts(grammar, text)] == allowed


def test_a_request_with_nothing_to_enforce_has_no_grammar(walker):
    assert walker.compile(None, [tool("f", {"not": {}})], "auto") is None
    assert walker.compile(None, [], "none", False) is None


@pytest.mark.parametrize(
    ("output", "pattern"),
    [
        (Output(regex=r"\d{2}/(é|\w)"), "[0-9]{2}/(é|[a-zA-Z0-9_])"),
        (Output(regex=""), ""),
        (Output(choice=["a", 'a"b\n\x7f', "<think>", "😀", ""]), 'a|a"b\n\x7f|<think>|😀|'),
        (Output(grammar='start: "(" start ")" | "x"'), r"\(*x\)*"),
        (Output(grammar='root ::= "a" [0-3]+'), "a[0-3]+"),
        (Output(json='{"items": {"const": 1}, "type": "array"}'), r"\[[\s1,]*\]"),
        (Output(json=CITY | {"maxProperties": 1}, disable_any_whitespace=True), '{"city":".*"}'),
        (Output(json={"const": [1]}, whitespace_pattern="\t"), r"\[\t?1\t?\]"),
    ],
)
def test_other_kinds_of_output(walker, output, pattern):
    rng = random.Random(0)
    for _ in range(10):
        assert re.fullmatch(pattern, walker.text(walker.compile(output), rng), re.DOTALL)


def test_reasoning_is_free_but_cannot_end_the_reply(walker):
    grammar = walker.compile(Output(choice=["yes"]))
    assert walker.accepts(grammar, "no, <arg_key>{</think>yes", True)
    for text in ("yes", "</think>no", "<tool_call></think>yes"):
        assert not walker.accepts(grammar, text, True)


def test_masks_over_drafts_equal_those_made_token_by_token(walker):
    rng = random.Random(1)
    for _ in range(25):
        schema = random_schema(rng)
        grammar = walker.compile(Output(json=schema), [tool("f", schema, strict=True)])
        token_ids = walker.walk(grammar, rng, True)
        plain, drafting, expected = Matcher(grammar, True), Matcher(grammar, True), []
        for token_id in token_ids:
            expected += walker.allowed(plain)
            plain.advance(token_id)
        for at, token_id in enumerate(token_ids):
            right = token_ids[at:-1][: rng.randint(0, 3)]
            wrong = [rng.choice([walker.eos, *expected[at + len(right)], 0]), rng.randrange(300)]
            rows = walker.allowed(drafting, right + wrong)
            assert rows[: 1 + len(right)] == expected[at : at + 1 + len(right)]
            assert drafting.advance(token_id) is None


def _forced(parameters):
    return {"tools": [tool("f", parameters)], "tool_choice": "required"}


def _nested(depth):
    return json.loads('{"items": ' * depth + "{}" + "}" * depth)


def _chain(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}", "type": "null"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {}}}


def test_an_object_may_have_as_many_optional_properties_as_the_limit_says(walker):
    wide = {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(1000)}}
    assert walker.accepts(walker.compile(Output(json=wide)), '{"p3": null, "p999": null}')


def test_a_grammar_that_turns_out_too_costly_fails_the_reply_instead_of_ending_it(walker):
    many = "|".join(f'"{number}"' for number in range(6000))
    matcher = Matcher(walker.compile(Output(grammar=f'start: "a" <think> ({many})?')), False)
    errors = [
        matcher.advance(token_id) for token_id in [*walker.tokenizer.encode("a<think>"), walker.eos]
    ]
    assert "could not be followed" in str(errors[-1]) and "max is" in str(errors[-1])


def test_a_long_chain_of_references_does_not_overflow_the_stack(walker):
    assert walker.accepts(walker.compile(Output(json=_chain(4900))), "null")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"not": {}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json": {"$ref": "#"}}, "no reply can satisfy it"),
        ({"grammar": "start: start"}, "no reply can satisfy it"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[]"}, "JSON object"),
        ({"json": {"const": {1}}}, "holds a set"),
        ({"json": {"title": "x" * MAX_BYTES}}, "too large"),
        ({"json": _chain(5000)}, "JSON objects in the schema, and the limit is 5,000"),
        ({"json": {"properties": dict.fromkeys(map(str, range(1001)), True)}}, "1,001 properties"),
        ({"grammar": 'a ::= "a"\n' * 501}, "501 GBNF rules"),
        ({"json": _nested(300)}, "recursion|deep"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"grammar": "start: nothing"}, "nothing"),
        ({"grammar": "root ::= ("}, "GBNF"),
        ({"grammar": "start: a\na[max_tokens=3]: /.+/"}, "max_tokens"),
        ({"choice": []}, "one or more"),
        ({"regex": "a", "json_object": True}, "exactly one"),
        ({"regex": 5}, "must be a string"),
        (_forced({"properties": {"a": {"format": "colour"}}}), "tool 'f'.*colour"),
        (_forced({"type": "string"}), "must describe an object"),
        (_forced({"patternProperties": {"a": {}}}), "patternProperties"),
        (_forced({"properties": {" a": {}}}), "space at one end"),
        (_forced({"properties": {"a": OWN_DOCUMENT}}), "malformed"),
        (_forced({"$ref": "#"}), "circle"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "set"}}}, "'set'"),
        ({"tools": TOOLS, "tool_choice": "any"}, "must be 'auto'"),
    ],
)
def test_a_refusal_names_its_cause(walker, options, cause):
    with pytest.raises(RequestError, match=cause):
        walker.compile(**options) if "tool_choice" in options else walker.compile(Output(**options))
