import itertools
import json
import re

import pydantic_core
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glm_jax._src.text import reply
from glm_jax._src.text.chat_template import ChatTemplate
from glm_jax._src.text.declared_tools import DeclaredTools
from glm_jax._src.text.reply_parser import ReplyParser
from tests.support.chat_files import TAG_TOKENS, TEMPLATES, write_chat_files


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "$defs": {"n": {"type": "integer"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


FIELDS = {"s": {"type": "string"}, "n": {"type": "number"}, "o": {"type": ["object", "null"]}}
# One name begins with the other, and with one of its keys.
TOOLS = [tool("f", **FIELDS), tool("fs", **FIELDS)]
piece_sizes = st.lists(st.integers(1, 9), min_size=1)
noise = st.lists(
    st.sampled_from([*TAG_TOKENS, "<tool_call>f", "f", "s", "n", "7", " ", "\n", "<", '"', "🙂"])
).map("".join)


def in_pieces(text, sizes, finished=True, tools=TOOLS, starts_in_reasoning=False):
    """The reply's parts, and whether its last call was cut off."""
    parser = ReplyParser(starts_in_reasoning=starts_in_reasoning, tools=DeclaredTools(tools))
    pieces, sizes = [], itertools.cycle(sizes)
    while text:
        size = next(sizes)
        pieces += parser.push(text[:size])
        text = text[size:]
    return reply.join(pieces + parser.finish(finished=finished)), parser.inside_call


def summary(parts):
    calls = [(part.name, part.text) for part in parts if part.kind == "call"]
    return reply.text_of(parts, "reasoning"), reply.text_of(parts, "content"), calls


def parse_reply(text, **options):
    """(reasoning, content, [(name, arguments)]), which must not depend on how the text is cut."""
    whole = in_pieces(text, [len(text)], **options)
    assert whole == in_pieces(text, [1], **options)
    return summary(whole[0])


def sent_back(parts):
    reasoning, content, calls = summary(parts)
    calls = [{"function": {"name": name, "arguments": text}} for name, text in calls]
    turn = {"role": "assistant", "reasoning": reasoning, "content": content, "tool_calls": calls}
    return [{"role": "user", "content": "?"}, turn]


def check_any_reply(template, text, sizes, **options):
    parts, was_cut = in_pieces(text, sizes, **options)
    assert (parts, was_cut) == in_pieces(text, [len(text)], **options)
    _, content, calls = summary(parts)
    for _, arguments in calls[: -1 if was_cut else None]:
        assert isinstance(pydantic_core.from_json(arguments, allow_inf_nan=False), dict)
    assert not any(tag in content for tag in TAG_TOKENS)
    template.encode(sent_back(parts))
    return calls, was_cut


@pytest.fixture(scope="module", params=TEMPLATES)
def template(request, tmp_path_factory, tokenizer):
    return ChatTemplate(write_chat_files(tmp_path_factory.mktemp("t"), request.param), tokenizer)


@settings(deadline=None, max_examples=150)
@given(noise, piece_sizes, st.booleans(), st.booleans(), st.sampled_from([TOOLS, None]))
def test_any_text_parses_alike_however_it_is_cut(template, text, sizes, finished, thinks, tools):
    options = {"starts_in_reasoning": thinks, "tools": tools, "finished": finished}
    check_any_reply(template, text, sizes, **options)


def arguments_of(values):
    numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    objects = st.none() | st.dictionaries(st.text(max_size=3), values, max_size=2)
    return st.fixed_dictionaries({}, optional={"s": values, "n": numbers, "o": objects})


def written(template, tokenizer, reasoning, content, calls):
    """The reply that the template would have the model write."""
    parts = [reply.Part("reasoning", reasoning), reply.Part("content", content)]
    parts += [reply.Part("call", json.dumps(arguments), name=name) for name, arguments in calls]
    prompt = template.encode(sent_back(parts), add_generation_prompt=False)
    return tokenizer.decode(prompt.token_ids).partition("<|assistant|><think>")[2]


names = st.sampled_from(["f", "fs"])
plain = st.text(max_size=20)
quoting = plain | noise.filter(lambda text: "arg_value>" not in text)


@settings(deadline=None, max_examples=50)
@given(
    st.text("ab <\n"),
    st.text("af <").map(str.strip),
    st.lists(st.tuples(names, arguments_of(quoting)), max_size=3),
    piece_sizes,
)
def test_reads_back_what_the_template_writes(template, tokenizer, reasoning, content, calls, sizes):
    text = written(template, tokenizer, reasoning, content, calls)
    *texts, found = summary(in_pieces(text, sizes, starts_in_reasoning=True)[0])
    assert texts == [reasoning, content]
    assert [(name, json.loads(arguments)) for name, arguments in found] == calls


@settings(deadline=None, max_examples=25)
@given(
    st.text("ab <\n"),
    st.text("ab <"),
    st.lists(st.tuples(names, arguments_of(plain)), min_size=1, max_size=2),
    piece_sizes,
    st.sampled_from(TAG_TOKENS),
)
def test_reply_damaged_by_one_tag(template, tokenizer, reasoning, content, calls, sizes, other):
    text = written(template, tokenizer, reasoning, content, calls)
    for tag in re.finditer("|".join(TAG_TOKENS), text):
        before, after = text[: tag.start()], text[tag.end() :]
        for damage in ("", tag[0] * 2):
            found, was_cut = check_any_reply(
                template, before + damage + after, sizes, starts_in_reasoning=True
            )
            assert [(name, json.loads(arguments)) for name, arguments in found] == calls
            assert not was_cut
        # These have no plain reading, but must do no harm: a wrong tag, a stray one, and the end.
        for damaged in (before + other + after, before + other + tag[0] + after):
            check_any_reply(template, damaged, sizes, starts_in_reasoning=True)
        check_any_reply(template, before, sizes, starts_in_reasoning=True, finished=False)


@pytest.mark.parametrize(
    ("schema", "raw", "expected"),
    [
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "integer"}, "[7]", [7]),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "0", False),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "array"]}, '"quoted"', '"quoted"'),
        ({"type": "array"}, '["\\ud800"]', '["\\ud800"]'),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"anyOf": [{"type": "string"}, {"$ref": "#/$defs/n"}]}, "7", 7),
        ({"$ref": "#/properties/x"}, "7", "7"),
        ({}, "7", "7"),
        (True, "7", "7"),
    ],
)
def test_argument_type_follows_the_schema(schema, raw, expected):
    text = f"<tool_call>f<arg_key>x</arg_key><arg_value>{raw}</arg_value></tool_call>"
    assert parse_reply(text, tools=[tool("f", x=schema)])[2] == [("f", json.dumps({"x": expected}))]


@pytest.mark.parametrize(
    ("raw", "expected"),
    [("1e999", "1e999"), ("9" * 5000, None), ("[" * 57 + "]" * 57, "[" * 57 + "]" * 57)]
    + [("[" * depth + "]" * depth, None) for depth in (58, 5000)],
    ids=lambda value: f"{value!s:.5}{len(str(value))}",
)
def test_extreme_value_stays_json_only_if_it_can_be_sent_back(template, raw, expected):
    text = f"<tool_call>f<arg_key>n</arg_key><arg_value>{raw}</arg_value></tool_call>"
    calls, _ = check_any_reply(template, text, [100])
    assert calls == [("f", f'{{"n": {expected or json.dumps(raw)}}}')]


def test_whitespace_between_tags_is_tolerated():
    call = "<tool_call> f\n<arg_key> n </arg_key>\n<arg_value>7</arg_value>\n</tool_call>\n"
    assert parse_reply(f"On it.\n{call}{call}") == ("", "On it.", [("f", '{"n": 7}')] * 2)


def test_long_string_argument_streams_before_it_ends():
    parser = ReplyParser(starts_in_reasoning=False, tools=DeclaredTools(TOOLS))
    parser.push("<tool_call>f<arg_key>s</arg_key><arg_value>")
    assert parser.push('say "hi"') == [reply.Part("call", 'say \\"hi\\"')]


def test_thoughts_after_a_stray_call_tag_stream_again():
    parser = ReplyParser(starts_in_reasoning=True)
    parser.push("<tool_call>" + "so " * 100)
    assert parser.push("then") == [reply.Part("reasoning", "then")]


@pytest.mark.parametrize("value", ["a</tool_call>b", "<arg_key>k</arg_key>", "a</arg_value>b"])
def test_value_may_quote_a_tag(value):
    text = f"<tool_call>f<arg_key>s</arg_key><arg_value>{value}</arg_value></tool_call>"
    assert parse_reply(text) == ("", "", [("f", json.dumps({"s": value}))])


def test_parts_keep_their_order():
    text = "a</think>b<tool_call>f</tool_call>c<think>d</think>e"
    parts, _ = in_pieces(text, [3], starts_in_reasoning=True)
    kinds = ["reasoning", "content", "call", "content", "reasoning", "content"]
    assert [(p.kind, p.text) for p in parts] == list(zip(kinds, ["a", "b", "{}", "c", "d", "e"]))


def test_call_that_was_cut_off_is_not_made_to_look_whole():
    text = "<tool_call>f<arg_key>s</arg_key><arg_value>rm -r /tmp"
    assert parse_reply(text, finished=False)[2] == [("f", '{"s": "rm -r /tmp')]


def test_reasoning_that_was_cut_off_is_not_an_answer():
    assert parse_reply("so", starts_in_reasoning=True, finished=False) == ("so", "", [])
