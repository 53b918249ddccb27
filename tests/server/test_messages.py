"""What is particular to Anthropic's API."""

import anthropic
import pytest
from anthropic.types import ErrorResponse

from tests.support.api_clients import Messages, anthropic_client
from tests.support.scripted_server import HELLO, scripted_server

READ = {"name": "read", "input_schema": {"type": "object"}}
CALL = {"type": "tool_use", "id": "c", "name": "read", "input": {}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("model"), "5.2") as running:
        yield running


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def after_call(*results, then=()):
    thought = {"type": "thinking", "thinking": "because", "signature": "any"}
    result = {"type": "tool_result", "tool_use_id": "c", "content": list(results)}
    reply = {"role": "assistant", "content": [thought, CALL]}
    return [*HELLO, reply, {"role": "user", "content": [result, *then]}]


def prompt_of(server, messages=HELLO, **fields):
    body = {"messages": messages, **fields}
    server.http.post("/v1/messages?beta=true", json=body | {"max_tokens": 1}).raise_for_status()
    token_ids = server.runner.admissions[-1].token_ids.tolist()
    counted = server.http.post("/v1/messages/count_tokens", json=body).json()
    assert counted == {"input_tokens": len(token_ids)}
    return server.tokenizer.decode(token_ids)


def test_billing_line_never_reaches_the_prompt(server):
    line = "x-anthropic-billing-header: cc_version=2.1.358; cch=1a2b3;"
    expected = prompt_of(server, system="Be brief.")
    assert "<|system|>Be brief.<|user|>" in expected
    assert prompt_of(server, system=[text(line), text("Be brief.")]) == expected
    assert prompt_of(server, system=f"{line}\nBe brief.") == expected
    assert prompt_of(server, system=[text(line)]) == prompt_of(server)
    assert line in prompt_of(server, [{"role": "user", "content": line}])


def test_system_message_stays_where_it_was_sent(server):
    prompt = prompt_of(server, [*HELLO, {"role": "system", "content": [text("Hurry.")]}])
    assert "<|user|>hello<|system|>Hurry.<|assistant|>" in prompt


@pytest.mark.parametrize("content", [[], [{"type": "container_upload", "file_id": "f"}]])
def test_user_message_with_nothing_to_render_still_ends_the_reply_before_it(server, content):
    history = [*HELLO, {"role": "assistant", "content": "Hi."}]
    prompt = prompt_of(server, [*history, {"role": "user", "content": content}])
    assert prompt == prompt_of(server, [*history, {"role": "user", "content": ""}])
    assert prompt.endswith("Hi.<|user|><|assistant|><think>")


def test_results_may_hold_images_documents_and_deferred_tools(server):
    tools = [READ, {"name": "grep", "input_schema": {}, "defer_loading": True}]
    tools.append({"type": "web_search_20250305", "name": "web_search"})
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy milk."}}
    prompt = prompt_of(server, after_call(text("See "), IMAGE, pdf, notes), tools=tools)
    assert "See <reminder>You are unable to process this image" in prompt
    assert "cannot read it" in prompt and "Notes\nBuy milk." in prompt
    assert not any(word in prompt for word in ("AAAA", "grep", "web_search"))
    reference = {"type": "tool_reference", "tool_name": "grep"}
    assert '<tools>\n{"name": "grep"' in prompt_of(server, after_call(reference), tools=tools)


def test_thinking_switches_reach_the_template(server):
    assert prompt_of(server, thinking={"type": "disabled"}).endswith("<think></think>")
    assert "Effort: High" in prompt_of(server, output_config={"effort": "high"})
    history = after_call(text("3"), then=[text("A reminder.")])
    keep = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    assert "because" not in prompt_of(server, history)
    assert "<think>because</think>" in prompt_of(server, history, context_management=keep)


def test_final_assistant_message_is_continued(server):
    prompt = prompt_of(server, [*HELLO, {"role": "assistant", "content": "It is"}])
    assert prompt.endswith("<|assistant|><think></think>It is")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("output", "fields", "expected"),
    [
        ("a</think>b", {}, ("end_turn", None, ["thinking", "text"])),
        ("a</think>bcd", {"stop_sequences": ["c"]}, ("stop_sequence", "c", ["thinking", "text"])),
        ("abc", {"max_tokens": 2}, ("max_tokens", None, ["thinking"])),
        ("</think><tool_call>f</tool_call>b", {}, ("tool_use", None, ["tool_use", "text"])),
        ("</think>", {}, ("end_turn", None, [])),
    ],
)
def test_stop_reason_and_blocks(server, stream, output, fields, expected):
    server.script(output)
    with Messages(server.url, "Hi", stream=stream) as dialogue:
        dialogue.reply(**fields)
    reply = dialogue.last
    assert (reply.stop_reason, reply.stop_sequence, [b.type for b in reply.content]) == expected
    assert all(block.signature for block in reply.content if block.type == "thinking")


@pytest.mark.parametrize(
    ("fields", "kind", "cause"),
    [
        ({"max_tokens": None}, "invalid_request_error", "max_tokens"),
        ({"max_tokens": 5000}, "invalid_request_error", "maximum context length"),
        ({"model": "other"}, "not_found_error", "other"),
        ({"messages": after_call(text(5))}, "invalid_request_error", "2.content.0.content.0.text"),
        ({"messages": after_call({"type": "smell"})}, "invalid_request_error", "smell"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, "invalid_request_error", "'f'"),
    ],
)
def test_errors_have_anthropics_shape(server, fields, kind, cause):
    response = server.http.post("/v1/messages", json={"messages": HELLO, "max_tokens": 9} | fields)
    error = ErrorResponse.model_validate(response.json()).error
    assert error.type == kind and cause in error.message


def test_key_may_come_as_x_api_key(start_server):
    url = start_server(api_key="secret").url
    with anthropic_client(url, "secret") as client:
        assert client.messages.count_tokens(model="m", messages=HELLO).input_tokens > 0
    with anthropic_client(url) as client, pytest.raises(anthropic.AuthenticationError) as caught:
        client.messages.count_tokens(model="m", messages=HELLO)
    assert ErrorResponse.model_validate(caught.value.body).error.type == "authentication_error"
