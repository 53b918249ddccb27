import gzip
import itertools
import json

import hypothesis
import pytest
import schemathesis

from glm_jax._src.server.completions.body import ChatBody, CompletionBody
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.messages.body import MessagesBody
from glm_jax._src.server.responses.body import ResponsesBody
from tests.support.scripted_server import wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = '"messages": [{"role": "user", "content": "hi"}]'


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (COMPLETIONS, "", "not valid JSON"),
        (COMPLETIONS, "[]", "JSON object"),
        (COMPLETIONS, "{}", "prompt"),
        (COMPLETIONS, '{"prompt": ""}', "empty"),
        (COMPLETIONS, '{"prompt": []}', "empty"),
        (COMPLETIONS, '{"prompt": [[5], []], "ignore_eos": true, "max_tokens": 4000}', "empty"),
        (COMPLETIONS, '{"prompt": [1024]}', "out of range"),
        (COMPLETIONS, '{"prompt": [-1]}', "prompt"),
        (COMPLETIONS, '{"prompt": [1.5]}', "prompt"),
        (COMPLETIONS, '{"prompt": [true]}', "prompt"),
        (COMPLETIONS, '{"prompt": "\\ud800"}', "not valid JSON"),
        (COMPLETIONS, '{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (COMPLETIONS, '{"prompt": "a", "temperature": 1e999}', "temperature"),
        (COMPLETIONS, '{"prompt": "a", "temperature": "nan"}', "temperature"),
        (COMPLETIONS, '{"prompt": "a", "top_p": 0}', "top_p"),
        (COMPLETIONS, '{"prompt": "a", "n": 1000000}', "`n`"),
        (COMPLETIONS, json.dumps({"prompt": ["a"] * 100, "n": 100}), "sequences"),
        (COMPLETIONS, '{"prompt": "a", "max_tokens": 0}', "max_tokens"),
        (COMPLETIONS, '{"prompt": "a", "min_tokens": 9, "max_tokens": 3}', "min_tokens"),
        (COMPLETIONS, '{"prompt": "a", "logprobs": 21}', "logprobs"),
        (COMPLETIONS, '{"prompt": "a", "logit_bias": {"5000": 1}}', "logit_bias"),
        (COMPLETIONS, '{"prompt": "a", "stop_token_ids": [5000]}', "stop_token_ids"),
        (COMPLETIONS, json.dumps({"prompt": "a", "stop": ["x"] * 65}), "stop"),
        (COMPLETIONS, json.dumps({"prompt": [7] * 4000, "n": 99, "prompt_logprobs": 20}), "limit"),
        (CHAT, json.dumps({"messages": [{"role": "user"}] * 70_000}), "at most"),
        (CHAT, '{"messages": []}', "messages"),
        (CHAT, '{"messages": "hi"}', "messages"),
        (CHAT, '{"messages": ' + "[" * 100_000, "not valid JSON"),
        (CHAT, f'{{{MESSAGES}, "tools": 5}}', "tools"),
        (CHAT, f'{{{MESSAGES}, "top_logprobs": 2}}', "top_logprobs"),
        ("/tokenize", "{}", "either"),
        ("/detokenize", '{"tokens": [1024]}', "vocabulary"),
    ],
    ids=lambda value: value[:50],
)
def test_bad_request_gets_a_400_that_names_the_cause(server, path, body, cause):
    response = server.http.post(path, content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    wait_until(server.is_idle)


def test_body_from_a_file_with_a_byte_order_mark_reads_as_one_without(server):
    body = '{"prompt": "a\ufeffb"}'
    expected = server.http.post("/tokenize", content=body.encode())
    marked = server.http.post("/tokenize", content=body.encode("utf-8-sig"))
    assert (marked.status_code, marked.json()) == (200, expected.json())


def test_compressed_body_is_refused_as_such(server):
    body = gzip.compress(b'{"prompt": "a"}')
    response = server.http.post(COMPLETIONS, content=body, headers={"Content-Encoding": "gzip"})
    assert response.status_code == 415 and "uncompressed" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("guided_json", {}),
        ("best_of", 3),
        ("repetition_detection", {"max_pattern_size": 4}),
        ("logprob_token_ids", [5]),
        ("reasoning", {"max_tokens": 100}),
        ("chat_template", "{{ 1 }}"),
        ("functions", [{"name": "f"}]),
    ],
)
def test_unimplemented_field_is_refused_by_name(server, name, value):
    response = server.chat(**{name: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    assert name in response.json()["error"]["message"]


# Every field of vLLM 0.35's four generation requests, by the routes that have it.
VLLM_FIELDS = {
    (ChatBody, CompletionBody, ResponsesBody, MessagesBody): """
        model stream temperature top_p top_k watermarking mm_payload return_mm_kwargs cache_salt
        kv_transfer_params ec_transfer_params vllm_xargs""",
    (ChatBody, CompletionBody, ResponsesBody): """
        frequency_penalty presence_penalty repetition_penalty logit_bias seed stop user min_p
        stop_token_ids include_stop_str_in_output ignore_eos skip_special_tokens priority
        spaces_between_special_tokens structured_outputs request_id session_id
        thinking_token_budget""",
    (ChatBody, CompletionBody): """
        logprobs max_tokens n response_format stream_options use_beam_search length_penalty echo
        min_tokens truncate_prompt_tokens truncation_side prompt_logprobs logprob_token_ids
        allowed_token_ids bad_words add_special_tokens return_tokens_as_token_ids return_token_ids
        return_weight_versions routed_experts_prompt_start return_token_offsets stream_interval
        repetition_detection""",
    (ChatBody, ResponsesBody): """
        tools tool_choice top_logprobs include_reasoning parallel_tool_calls chat_template_kwargs
        media_io_kwargs mm_processor_kwargs""",
    (ChatBody,): """
        messages max_completion_tokens reasoning_effort add_generation_prompt documents
        continue_final_message chat_template return_prompt_text""",
    (CompletionBody,): "prompt suffix prompt_embeds",
    (ResponsesBody,): """
        background include input instructions max_output_tokens max_tool_calls metadata prompt
        previous_response_id reasoning service_tier store text truncation prompt_cache_key
        prompt_cache_options prompt_cache_retention safety_identifier enable_response_messages
        previous_input_messages""",
    (MessagesBody,): """
        messages max_tokens metadata output_config thinking stop_sequences system tool_choice
        tools min_tokens chat_template_kwargs""",
}
# Labels, hints, and settings of what is absent here: media, hosted tools, truncation, a BOS token.
CHANGE_NOTHING = """
    user metadata request_id session_id safety_identifier priority service_tier store
    prompt_cache_key prompt_cache_options prompt_cache_retention stream_interval
    mm_payload return_mm_kwargs media_io_kwargs mm_processor_kwargs max_tool_calls
    truncation_side truncation routed_experts_prompt_start add_special_tokens
    spaces_between_special_tokens"""


def test_every_field_of_vllms_requests_is_implemented_refused_or_harmless():
    for bodies, names in VLLM_FIELDS.items():
        for body, name in itertools.product(bodies, names.split()):
            if name not in (*body.model_fields, *CHANGE_NOTHING.split()):
                with pytest.raises(ApiError) as caught:
                    body.parse(json.dumps({name: "anything"}).encode())
                assert (caught.value.code, caught.value.param) == ("unsupported_parameter", name)


def test_harmless_fields_and_nulls_are_ignored(server):
    harmless = {"store": False, "user": "u", "metadata": {}, "best_of": 1, "never_heard_of": [1]}
    nulls = dict.fromkeys(["stop", "n", "logprobs", "tools", "stream_options", "guided_json"])
    assert server.chat(**harmless, **nulls, response_format={"type": "text"}).status_code == 200


@pytest.mark.parametrize(("prompt_tokens", "max_tokens"), [(4096, None), (4000, 97), (1, 10**30)])
def test_overflow_is_an_error_that_agents_recognise(server, prompt_tokens, max_tokens):
    response = server.complete([7] * prompt_tokens, max_tokens=max_tokens, stream=True)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "maximum context length" in error["message"]


def test_hopeless_prompt_is_refused_without_tokenizing_all_of_it(server, monkeypatch):
    read, encode_batch = [], server.tokenizer._encode_batch
    monkeypatch.setattr(
        server.tokenizer,
        "_encode_batch",
        lambda new, **kw: read.extend(new) or encode_batch(new, **kw),
    )
    error = server.chat([{"role": "user", "content": "x" * 8_000_000}]).json()["error"]
    assert error["code"] == "context_length_exceeded" and "maximum context" in error["message"]
    assert 0 < sum(map(len, read)) < 500_000


def test_request_that_exactly_fills_the_context_is_served(server):
    reply = server.complete([7] * 4000, max_tokens=96, ignore_eos=True).json()
    assert reply["usage"]["total_tokens"] == 4096


def test_unknown_model_and_route_are_404s(server):
    assert server.chat(model="other").json()["error"]["code"] == "model_not_found"
    assert "POST /v1/images" in server.http.post("/v1/images").json()["error"]["message"]


@pytest.mark.parametrize("chunked", [False, True])
def test_oversized_body_is_a_413(start_server, chunked):
    server = start_server(max_body_mib=1)
    body = json.dumps({"prompt": "a", "padding": "x" * 2**20}).encode()
    assert (
        server.http.post(COMPLETIONS, content=iter([body]) if chunked else body).status_code == 413
    )
    assert server.complete().status_code == 200


@pytest.mark.parametrize(
    "path",
    [
        CHAT,
        COMPLETIONS,
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/v1/responses",
        "/tokenize",
        "/detokenize",
    ],
)
def test_schemathesis_finds_no_500(server, path):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    operation, statuses = schema[path]["POST"], set()
    modes = schemathesis.GenerationMode
    cases = hypothesis.strategies.one_of(
        operation.as_strategy(generation_mode=mode) for mode in (modes.POSITIVE, modes.NEGATIVE)
    )

    # The scripted runner ignores masks, so a rare case with a grammar fails by its fault alone.
    @hypothesis.settings(
        max_examples=30,
        deadline=None,
        derandomize=True,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases)
    def check(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)  # A random name would end every request at a 404.
        response = case.call(base_url=server.url)
        statuses.add(response.status_code)
        assert response.status_code < 500, response.text

    check()
    assert 400 in statuses
    wait_until(server.is_idle)


SCHEMA = {"type": "object", "properties": {"k": {"type": "string"}}}
TEXT = {"type": "text", "text": "a"}
RESULTS = [
    {"type": "document", "title": "t", "source": {"type": "content", "content": [TEXT]}},
    {"type": "search_result", "source": "s", "content": [TEXT]},
    {"type": "tool_reference", "tool_name": "f"},
]
REPLY = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "name": "f", "input": {}}]
FULL_BODIES = {
    "/v1/messages": {
        "max_tokens": 1,
        "system": [TEXT],
        "messages": [
            {"role": "assistant", "content": REPLY},
            {"role": "user", "content": [{"type": "tool_result", "content": RESULTS}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA, "strict": True}],
        "tool_choice": {"type": "tool", "name": "f"},
        "output_config": {"effort": "high", "format": {"type": "json_schema", "schema": SCHEMA}},
        "context_management": {"edits": [{"type": "clear_thinking", "keep": "all"}]},
    },
    "/v1/responses": {
        "max_output_tokens": 1,
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
            {"type": "function_call", "namespace": "n", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "output": [{"type": "input_image"}]},
        ],
        "tools": [
            {
                "type": "namespace",
                "name": "n",
                "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
            }
        ],
        "tool_choice": {"type": "function", "namespace": "n", "name": "f"},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
}


def with_one_value_replaced(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for other in (None, "", [], {}, *with_one_value_replaced(value[key])):
                changed = value.copy()
                changed[key] = other
                yield changed


@pytest.mark.parametrize("path", FULL_BODIES)
def test_full_body_with_any_one_value_replaced_gets_no_500(server, path):
    """Generated bodies seldom pass the first check, so these reach what lies behind it."""
    server.script("so")
    assert server.http.post(path, json=FULL_BODIES[path]).status_code == 200
    bodies = with_one_value_replaced(FULL_BODIES[path])
    statuses = {json.dumps(body): server.http.post(path, json=body).status_code for body in bodies}
    assert {body: status for body, status in statuses.items() if status not in (200, 400)} == {}
    assert set(statuses.values()) == {200, 400}
