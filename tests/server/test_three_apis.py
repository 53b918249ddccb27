"""What chat completions, Messages and Responses have in common, under GLM-5.2's template."""

import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.support.api_clients import APIS, Chat, Messages, Responses
from tests.support.scripted_runner import POISON
from tests.support.scripted_server import scripted_server, wait_until

FIELDS = {"path": {"type": "string"}, "lines": {"type": "array"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["path"]}
SCHEMA["additionalProperties"] = False
READ = {"name": "read", "description": "Reads.", "parameters": SCHEMA}
LIST = {"name": "ls", "parameters": {"type": "object"}}
READ_CALL = '<tool_call>read<arg_key>path</arg_key><arg_value> é"\n</arg_value></tool_call>'
LIST_CALL = "<tool_call>ls</tool_call>"
ERRORS = (openai.APIError, anthropic.APIError)

every_api = pytest.mark.parametrize("api", APIS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module", params=["demo", "5.2"])
def server(request, tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("model"), request.param) as running:
        yield running


def last_prompt(server):
    return server.runner.admissions[-1].token_ids.tolist()


def test_tool_loop_gives_the_same_prompts_and_replies_and_resends_the_generated_tokens(server):
    lines = '<arg_key>lines</arg_key><arg_value>[1, {"a": null}]</arg_value></tool_call>'
    first = f" plan\n</think>On it.{READ_CALL.replace('</tool_call>', lines)}{LIST_CALL}"
    results = []
    for api in APIS:
        for stream in (False, True):
            with api(server.url, "Look.", [READ, LIST], stream=stream) as dialogue:
                server.script(first)
                turn = dialogue.reply()
                generated = last_prompt(server) + server.runner.script
                dialogue.answer_calls("three")
                server.script("so</think>Three.")
                results.append((turn, dialogue.reply(), last_prompt(server)))
            assert last_prompt(server)[: len(generated)] == generated
            assert dialogue.cached_tokens >= len(generated) - 64
    assert results == [results[0]] * 6
    calls = [("read", {"path": ' é"\n', "lines": [1, {"a": None}]}), ("ls", {})]
    assert results[0][0][:3] == (" plan\n", "On it.", calls)
    assert results[0][1] == (
        "so",
        "Three.",
        [],
        len(results[0][2]),
        len(server.runner.script) + 1,
        2,
    )


@streamed_or_not
@pytest.mark.parametrize(
    ("api", "limit"), [(Messages, "max_tokens"), (Responses, "max_output_tokens")]
)
def test_cut_call_is_reported_and_accepted_back(server, api, limit, stream):
    server.script(f"</think>{READ_CALL}")
    with api(server.url, "Look.", [READ], stream=stream) as dialogue:
        turn = dialogue.reply(**{limit: len(server.runner.script) - 3})
        if api is Messages:
            assert (dialogue.last.stop_reason, turn.calls) == ("max_tokens", [("read", {})])
        else:
            assert dialogue.last.status == dialogue.last.output[-1].status == "incomplete"
            assert dialogue.last.incomplete_details.reason == "max_output_tokens"
        dialogue.answer_calls("That was cut off.")
        assert dialogue.reply().calls == [("read", {"path": ' é"\n'})]


def strict(api):
    return {"tools": [api.tool(None, READ | {"strict": True})]}


JSON_FORMAT = {"type": "json_schema", "schema": SCHEMA}
# What each API calls a constraint, a reply that obeys it, and one that does not.
CONSTRAINTS = {
    "schema": (
        {
            Chat: {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": SCHEMA},
                }
            },
            Messages: {"output_config": {"format": JSON_FORMAT}},
            Responses: {"text": {"format": JSON_FORMAT | {"name": "a"}}},
        },
        '{"path": "a"}',
        '{"path": 1}',
    ),
    "object": (
        {
            Chat: {"response_format": {"type": "json_object"}},
            Responses: {"text": {"format": {"type": "json_object"}}},
        },
        '{"a": 1}',
        "[1]",
    ),
    "regex": (
        {api: {"extra_body": {"structured_outputs": {"regex": "a+"}}} for api in APIS},
        "aa",
        "ab",
    ),
    "required": (
        {
            Chat: {"tool_choice": "required"},
            Messages: {"tool_choice": {"type": "any"}},
            Responses: {"tool_choice": "required"},
        },
        LIST_CALL,
        "No.",
    ),
    "named": (
        {
            Chat: {"tool_choice": {"type": "function", "function": {"name": "read"}}},
            Messages: {"tool_choice": {"type": "tool", "name": "read"}},
            Responses: {"tool_choice": {"type": "function", "name": "read"}},
        },
        READ_CALL,
        LIST_CALL,
    ),
    "one call": (
        {
            Chat: {"parallel_tool_calls": False},
            Messages: {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            Responses: {"parallel_tool_calls": False},
        },
        LIST_CALL,
        LIST_CALL * 2,
    ),
    "strict": ({api: strict(api) for api in APIS}, READ_CALL, "<tool_call>read</tool_call>"),
}


@pytest.mark.parametrize(
    ("name", "api"), [(name, api) for name, case in CONSTRAINTS.items() for api in case[0]]
)
def test_constraint_reaches_the_engine(server, name, api):
    """A script ignores the masks, and the engine fails a request whose token they forbade."""
    fields, obeying, breaking = CONSTRAINTS[name]

    def reply(output, **fields):
        server.script(f"free {{</think>{output}")
        with api(server.url, "Look.", [READ, LIST]) as dialogue:
            return dialogue.reply(**fields)

    assert reply(obeying, **fields[api])[:3] == reply(obeying)[:3]
    reply(breaking)
    with pytest.raises(ERRORS, match="constraint"):
        reply(breaking, **fields[api])


@every_api
def test_tool_choice_none_keeps_the_prompt_and_forbids_a_call(server, api, monkeypatch):
    posted, call_id = [], server.tokenizer.control_id("<tool_call>")
    monkeypatch.setattr(server.runner, "post_masks", posted.append)
    server.script("so</think>No.")
    prompts = []
    for choice in ("auto", "none"):
        assert not posted
        with api(server.url, "Look.", [READ]) as dialogue:
            dialogue.reply(tool_choice={"type": choice} if api is Messages else choice)
        prompts.append(last_prompt(server))
    assert prompts[0] == prompts[1] and dialogue.cached_tokens >= len(prompts[0]) - 65 > 0
    words = [step.masks[row, call_id // 32] for step in posted for row in step.rows[:, 0]]
    assert words and not any(word >> call_id % 32 & 1 for word in words)


@every_api
@streamed_or_not
def test_unsupported_schema_is_a_400_that_names_the_cause(server, api, stream):
    wanted = {"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}}
    with api(server.url, "Look.", stream=stream) as dialogue, pytest.raises(ERRORS) as caught:
        dialogue.reply(extra_body=wanted)
    assert caught.value.status_code == 400 and "uniqueItems" in str(caught.value)
    wait_until(server.is_idle)


def test_slow_schemas_hold_up_no_free_request(server, monkeypatch):
    started, release = [], threading.Event()
    compiler = server.engine.input_processor.grammars
    real = compiler.compile

    def slow(structured_outputs=None, *rest):
        if structured_outputs:
            started.append(structured_outputs)
            assert release.wait(60)
        return real(structured_outputs, *rest)

    monkeypatch.setattr(compiler, "compile", slow)
    server.script("</think>{}")
    with ThreadPoolExecutor(8) as pool:
        replies = [
            pool.submit(server.chat, response_format={"type": "json_object"}) for _ in range(8)
        ]
        wait_until(lambda: len(started) >= 4)
        assert server.chat(tools=[Chat.tool(None, READ)]).status_code == 200
        release.set()
    assert {reply.result().status_code for reply in replies} == {200}


@pytest.mark.parametrize("api", [Messages, Responses])
def test_failure_ends_a_stream_in_the_apis_own_way(server, api, monkeypatch):
    first_token = server.prompt_of()[0]
    assert first_token != POISON
    monkeypatch.setattr("tests.support.scripted_runner.POISON", first_token)
    with api(server.url, "Look.", stream=True) as dialogue:
        if api is Messages:
            with pytest.raises(anthropic.APIError, match="NaN"):
                dialogue.reply()
        else:
            *_, last = dialogue.client.responses.create(model="m", input="Look.", stream=True)
            assert last.type == "response.failed" and "NaN" in last.response.error.message
