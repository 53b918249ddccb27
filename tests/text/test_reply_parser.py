import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glm_jax._src.text.chat_template import ChatTemplate
from glm_jax._src.text.reply_parser import Reply, ReplyParser, ToolCall
from tests.support.chat_files import TAG_TOKENS, TEMPLATES, write_chat_files


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "$defs": {"n": {"type": "integer"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("f", s={"type": "string"}, n={"type": "number"}, o={"type": ["object", "null"]})]
piece_sizes = st.lists(st.integers(1, 9), min_size=1)
noise = st.lists(
    st.sampled_from([*TAG_TOKENS, "<tool_call>f", "f", "s", "n", "7", " ", "\n", "<", '"', "🙂"])
).map("".join)


def in_pieces(text, sizes, finished=True, **options):
    parser, deltas, sizes = ReplyParser(**options), [], itertools.cycle(sizes)
    while text:
        size = next(sizes)
        deltas.append(parser.push(text[:size]))
        text = text[size:]
    return [*deltas, parser.finish(finished=finished)], parser


def parse_reply(text, **options):
    return Reply.join(in_pieces(text, [len(text)], **options)[0])


@settings(deadline=None, max_examples=400)
@given(noise, piece_sizes, st.booleans(), st.booleans(), st.sampled_from([TOOLS, None]))
def test_any_text_parses_alike_however_it_is_cut(text, sizes, finished, reasoning, tools):
    options = {"starts_in_reasoning": reasoning, "tools": tools, "finished": finished}
    deltas, parser = in_pieces(text, sizes, **options)
    reply = Reply.join(deltas)
    assert reply == parse_reply(text, **options)
    for call in reply.tool_calls[: -1 if parser.inside_call else None]:
        assert isinstance(json.loads(call.arguments), dict)


@pytest.fixture(scope="module", params=TEMPLATES)
def template(request, tmp_path_factory, tokenizer):
    return ChatTemplate(write_chat_files(tmp_path_factory.mktemp("t"), request.param), tokenizer)


values = st.text(max_size=20) | noise.filter(lambda text: "</arg_value>" not in text)
call_arguments = st.fixed_dictionaries(
    {},
    optional={
        "s": values,
        "n": st.integers() | st.floats(allow_nan=False, allow_infinity=False),
        "o": st.none() | st.dictionaries(st.text(max_size=3), values, max_size=2),
    },
)


@settings(deadline=None, max_examples=50)
@given(st.text("ab <\n"), st.text("ab <"), st.lists(call_arguments, max_size=3), piece_sizes)
def test_reads_back_what_the_template_writes(template, tokenizer, reasoning, content, calls, sizes):
    turn = {
        "role": "assistant",
        "reasoning": reasoning,
        "content": content.strip(),
        "tool_calls": [{"function": {"name": "f", "arguments": call}} for call in calls],
    }
    prompt = template.encode([{"role": "user", "content": "?"}, turn], add_generation_prompt=False)
    text = tokenizer.decode(prompt.token_ids).partition("<|assistant|><think>")[2]
    reply = Reply.join(in_pieces(text, sizes, starts_in_reasoning=True, tools=TOOLS)[0])
    assert (reply.reasoning, reply.content) == (reasoning, content.strip())
    assert [json.loads(call.arguments) for call in reply.tool_calls] == calls


@pytest.mark.parametrize(
    ("schema", "raw", "expected"),
    [
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "integer"}, "[7]", [7]),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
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
    [call] = parse_reply(text, starts_in_reasoning=False, tools=[tool("f", x=schema)]).tool_calls
    assert call.arguments == json.dumps({"x": expected})


def test_whitespace_between_tags_is_tolerated():
    call = "<tool_call> f\n<arg_key> n </arg_key>\n<arg_value>7</arg_value>\n</tool_call>\n"
    reply = parse_reply(f"On it.\n{call}{call}", starts_in_reasoning=False, tools=TOOLS)
    assert reply == Reply("", "On it.", [ToolCall(i, "f", '{"n": 7}') for i in range(2)])


def test_long_string_argument_streams_before_it_ends():
    parser = ReplyParser(starts_in_reasoning=False, tools=TOOLS)
    parser.push("<tool_call>f<arg_key>s</arg_key><arg_value>")
    assert parser.push('say "hi"').tool_calls == [ToolCall(0, None, 'say \\"hi\\"')]


@pytest.mark.parametrize("tools", [TOOLS, None])
def test_undeclared_call_is_content(tools):
    text = "<tool_call>g<arg_key>s</arg_key><arg_value>x</arg_value></tool_call>"
    assert parse_reply(f"hm{text}", starts_in_reasoning=True, tools=tools) == Reply("hm", text)


def test_call_that_was_cut_off_is_not_made_to_look_whole():
    text = "<tool_call>f<arg_key>s</arg_key><arg_value>rm -r /tmp"
    [call] = parse_reply(text, starts_in_reasoning=False, tools=TOOLS, finished=False).tool_calls
    assert call.arguments == '{"s": "rm -r /tmp'


def test_reasoning_that_was_cut_off_is_not_an_answer():
    assert parse_reply("so", starts_in_reasoning=True, finished=False) == Reply("so", "")
