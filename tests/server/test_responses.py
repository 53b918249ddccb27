"""What is particular to the Responses API."""

import pytest

from glm_jax._src.server import transport
from tests.support.api_clients import Responses
from tests.support.scripted_server import HELLO, scripted_server

SPAWN = {"type": "function", "name": "spawn", "parameters": {"type": "object"}}
TOOLS = [
    SPAWN,
    {"type": "namespace", "name": "agents", "description": "Sub-agents.", "tools": [SPAWN]},
    {"type": "web_search", "external_web_access": False},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("model"), "5.2") as running:
        yield running


def last_prompt(server):
    return server.tokenizer.decode(server.runner.admissions[-1].token_ids.tolist())


def prompt_of(server, items="hello", **fields):
    server.http.post("/v1/responses", json={"input": items, **fields}).raise_for_status()
    return last_prompt(server)


@pytest.mark.parametrize("stream", [False, True])
def test_call_into_a_namespace_carries_it_there_and_back(server, stream):
    output = "so</think><tool_call>agents__spawn</tool_call><tool_call>spawn</tool_call>"
    server.script(output)
    with Responses(server.url, "Go.", stream=stream) as dialogue:
        dialogue.reply(tools=TOOLS)
        calls = [(item.namespace, item.name) for item in dialogue.last.output[1:]]
        assert calls == [("agents", "spawn"), (None, "spawn")]
        dialogue.answer_calls("Done.")
        dialogue.reply(tools=TOOLS)
    prompt = last_prompt(server)
    assert output in prompt and '"name": "agents__spawn"' in prompt and "Sub-agents." in prompt
    assert "web_search" not in prompt


def test_instructions_roles_and_images(server):
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Hurry."}]},
        *HELLO,
        {"type": "web_search_call", "id": "w", "status": "completed"},
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [image]},
    ]
    prompt = prompt_of(server, items, instructions="Be brief.")
    assert "<|system|>Be brief.<|system|>Hurry.<|user|>hello<|assistant|>" in prompt
    assert "<tool_response><reminder>You are unable to process this image" in prompt


def test_reasoning_switches_reach_the_template(server):
    assert "Effort: High" in prompt_of(server, reasoning={"effort": "high", "summary": "auto"})
    assert prompt_of(server, reasoning={"effort": "none"}).endswith("<think></think>")
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "because"}]}
    history = [*HELLO, thought, {"role": "assistant", "content": "a"}, *HELLO]
    assert "because" not in prompt_of(server, history)
    assert "because</think>a" in prompt_of(server, history, reasoning={"context": "all_turns"})


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("previous_response_id", "resp_1", "stores nothing"),
        ("conversation", "conv_1", "stores nothing"),
        ("background", True, "stores nothing"),
        ("input", [{"type": "item_reference", "id": "rs_1"}], "stores nothing"),
        ("input", [], "`input` holds no message"),
        ("tools", [{"type": "custom", "name": "patch"}], "custom"),
        ("tools", [TOOLS[1], SPAWN | {"name": "agents__spawn"}], "both be called"),
        ("text", {"format": {"type": "json_schema", "name": "a"}}, "`schema`"),
        ("top_logprobs", 2, "top_logprobs"),
    ],
)
def test_refusal_names_the_field_and_the_cause(server, name, value, cause):
    response = server.http.post("/v1/responses", json={"input": "hello", name: value})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, name) and cause in error["message"]


def test_stream_that_hides_its_reasoning_still_gets_comments(server, monkeypatch):
    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0.2)
    monkeypatch.setattr(server.runner, "step_seconds", 0.005)
    server.script("x" * 100, 1)
    body = {"input": "hello", "stream": True, "include_reasoning": False, "max_output_tokens": 100}
    text = server.http.post("/v1/responses", json=body).text
    assert ": keep-alive" in text and "reasoning_text" not in text
