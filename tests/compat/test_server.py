"""Every route, request field and metric of `glm-jax serve`, on the demo model."""

import contextlib
import json
import socket
import subprocess
import sys
import time

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
QUESTION = [{"role": "user", "content": "What is 123 + 456?"}]
PROMPT = "[gMASK]<sop><|user|>What is 123 + 456?<|assistant|><think>"
OPENING = "Add by columns: 123 + 456\n"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
END_OF_TEXT = 990

VLLM_VALUES = """
    num_requests_running num_requests_waiting num_preemptions_total request_success_total
    prompt_tokens_total generation_tokens_total
    kv_cache_usage_perc prefix_cache_queries_total prefix_cache_hits_total
    cpu_cache_usage_perc external_prefix_cache_queries_total external_prefix_cache_hits_total
    spec_decode_num_drafts_total spec_decode_num_draft_tokens_total
    spec_decode_num_accepted_tokens_total spec_decode_num_accepted_tokens_per_pos_total
"""
VLLM_HISTOGRAMS = """
    request_prompt_tokens request_generation_tokens time_to_first_token_seconds
    inter_token_latency_seconds request_time_per_output_token_seconds request_decode_time_seconds
    e2e_request_latency_seconds
"""
PROCESS_VALUES = """
    cpu_seconds_total resident_memory_bytes virtual_memory_bytes start_time_seconds open_fds max_fds
"""


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture(scope="module")
def http(environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = (
        f"--host 127.0.0.1 --port {port} --api-key key --served-model-name toy"
        " --max-num-queued-reqs 4 --max-num-queued-tokens 100000 --max-body-mib 1"
        " --shutdown-timeout 5"
        " --dtype float32 --max-model-len 256 --max-num-seqs 1 --max-num-batched-tokens 32"
    )
    command = [sys.executable, "-m", "glm_jax", "serve", *flags.split()]
    options = {"headers": {"Authorization": "Bearer key"}, "timeout": 300, "trust_env": False}

    def is_ready():
        assert server.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return http.get("/health").status_code == 200

    server = subprocess.Popen(command, env=environment)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as http:
            wait_until(is_ready)
            yield http
        server.terminate()
        assert server.wait(300) == 0
    finally:
        server.kill()


def post(http, path, **body):
    # With no content type, as `curl -d` users rely on.
    response = http.post(path, content=json.dumps(body))
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, last = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    assert last == "[DONE]"
    return [json.loads(event) for event in events]


def chat(http, **fields):
    return post(http, CHAT, **{"messages": QUESTION, "temperature": 0} | fields)


def complete(http, **fields):
    return post(http, COMPLETIONS, **{"prompt": PROMPT, "temperature": 0, "max_tokens": 4} | fields)


def samples(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def total(http, name):
    return sum(sample.value for sample in samples(http) if sample.name == name)


def test_models_schema_and_key(http):
    listing = http.get("/v1/models").json()
    assert listing["object"] == "list"
    for model in (listing["data"][0], http.get("/v1/models/toy").json()):
        assert (model["id"], model["object"], model["max_model_len"]) == ("toy", "model", 256)
        assert {"created", "owned_by", "root", "synthetic_acceptance_length"} <= model.keys()
    paths = http.get("/openapi.json").json()["paths"]
    assert {CHAT, COMPLETIONS, "/tokenize", "/detokenize"} <= paths.keys()
    for path, status in {"/health": 200, "/metrics": 200, "/v1/models": 401}.items():
        assert http.get(path, headers={"Authorization": "Bearer wrong"}).status_code == status


def test_tokenizer_routes(http):
    encoded = post(http, "/tokenize", model="toy", prompt=PROMPT, return_token_strs=True)
    assert (encoded["count"], encoded["max_model_len"]) == (len(encoded["tokens"]), 256)
    assert "".join(encoded["token_strs"]) == PROMPT
    assert post(http, "/tokenize", messages=QUESTION)["tokens"] == encoded["tokens"]
    assert post(http, "/detokenize", tokens=encoded["tokens"])["prompt"] == PROMPT
    info = http.get("/tokenizer_info").json()
    assert info["eos_token"] and "<|user|>" in info["chat_template"]


def test_fields_that_shape_the_prompt(http):
    def rendered(**fields):
        token_ids = chat(http, max_tokens=1, return_token_ids=True, **fields)["prompt_token_ids"]
        assert post(http, "/tokenize", **{"messages": QUESTION} | fields)["tokens"] == token_ids
        return post(http, "/detokenize", tokens=token_ids)["prompt"]

    assert rendered(reasoning_effort="high", thinking={"type": "enabled"}) == PROMPT
    assert rendered(reasoning_effort="none") == PROMPT + "</think>"
    assert rendered(thinking={"type": "disabled"}) == PROMPT + "</think>"
    assert rendered(chat_template_kwargs={"enable_thinking": False}) == PROMPT + "</think>"
    assert rendered(add_generation_prompt=False) + "<|assistant|><think>" == PROMPT
    history = [
        {"role": "developer", "content": [{"type": "text", "text": "S"}]},
        {"role": "assistant", "content": None, "reasoning": "a"},
        {"role": "assistant", "content": "B", "reasoning_content": "b"},
        {"role": "user", "content": "U"},
    ]
    assert rendered(messages=history, thinking={"clear_thinking": False}) == (
        "[gMASK]<sop><|system|>S<|assistant|><think>a</think><|assistant|><think>b</think>B"
        "<|user|>U<|assistant|><think>"
    )


def test_chat_whole_and_streamed(http):
    reply = chat(http, model="toy", store=False, user="ignored", stop=None)
    assert (reply["object"], reply["model"]) == ("chat.completion", "toy")
    assert reply["id"] and reply["created"]
    [choice], usage = reply["choices"], reply["usage"]
    message = choice["message"]
    assert (choice["index"], choice["finish_reason"]) == (0, "stop")
    assert (message["role"], message["content"]) == ("assistant", "The sum is 579.")
    assert message["reasoning"] == message["reasoning_content"]
    assert message["reasoning"].startswith(OPENING)
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]

    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = chat(http, stream=True, stream_options=options)
    assert all(chunk["object"] == "chat.completion.chunk" and chunk["usage"] for chunk in chunks)
    for name in ("content", "reasoning", "reasoning_content"):
        pieces = [chunk["choices"][0]["delta"].get(name) or "" for chunk in chunks]
        assert "".join(pieces) == message[name]
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    assert last["choices"] == [] and last["usage"]["total_tokens"] == usage["total_tokens"]

    reply = chat(http, max_completion_tokens=3, include_reasoning=False)
    assert reply["usage"]["completion_tokens"] == 3
    assert not reply["choices"][0]["message"].get("reasoning")


def test_tool_loop(http):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    asked = {"messages": messages, "tools": TOOLS, "tool_choice": "auto"}
    [choice] = chat(http, **asked, parallel_tool_calls=True)["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["type"]) == ("tool_calls", "function")
    assert call["function"]["name"] == "get_weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}

    chunks = chat(http, **asked, parallel_tool_calls=False, stream=True)
    pieces = [piece for c in chunks for piece in c["choices"][0]["delta"].get("tool_calls") or ()]
    assert pieces[0]["id"] and pieces[0]["function"]["name"] == "get_weather"
    arguments = "".join(piece["function"].get("arguments") or "" for piece in pieces)
    assert json.loads(arguments) == {"city": "Paris"}

    reply = chat(http, **asked | {"tool_choice": "none"}, max_tokens=4)
    assert not reply["choices"][0]["message"].get("tool_calls")

    result = {"role": "tool", "tool_call_id": call["id"], "content": "sunny, 18 degrees"}
    reply = chat(http, messages=[*messages, choice["message"], result], tools=TOOLS)
    assert reply["choices"][0]["message"]["content"] == "It is sunny and 18 degrees."
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64


def test_completions(http):
    reply = post(http, COMPLETIONS, prompt=PROMPT, temperature=0)
    assert (reply["object"], reply["usage"]["completion_tokens"]) == ("text_completion", 16)
    [choice] = reply["choices"]
    assert choice["finish_reason"] == "length" and choice["text"].startswith("Add by columns")
    chunks = complete(http, stream=True)
    streamed = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    assert streamed and choice["text"].startswith(streamed)

    ids = post(http, "/tokenize", prompt=PROMPT)["tokens"]
    [short] = complete(http, prompt=ids, return_token_ids=True)["choices"]
    assert short["prompt_token_ids"] == ids and len(short["token_ids"]) == 4
    for prompts in (["a", "b"], [[17], [4]]):
        choices = complete(http, prompt=prompts, max_tokens=1)["choices"]
        assert [choice["index"] for choice in choices] == [0, 1]

    assert complete(http, max_tokens=9, stop="by")["choices"][0]["text"] == "Add "
    kept = complete(http, max_tokens=9, stop=["by"], include_stop_str_in_output=True)
    assert kept["choices"][0]["text"] == "Add by"


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_length_and_sampling_fields(http, path):
    body = {"messages": [{"role": "user", "content": "a"}]} if path == CHAT else {"prompt": "a"}
    body |= {"temperature": 0, "max_tokens": 1, "return_token_ids": True}

    def tokens(**fields):
        choices = post(http, path, **body | fields)["choices"]
        return [token for choice in choices for token in choice["token_ids"]]

    likeliest, ending = tokens(), {"logit_bias": {str(END_OF_TEXT): 100}}
    assert tokens(stop_token_ids=likeliest, max_tokens=2) == likeliest
    assert tokens(**ending, min_tokens=1, max_tokens=3) == [*likeliest, END_OF_TEXT]
    assert tokens(**ending, ignore_eos=True, max_tokens=2) == [END_OF_TEXT] * 2
    hot = {"temperature": 100, "top_p": 1, "ignore_eos": True}
    first, second = tokens(**hot, seed=1), tokens(**hot, seed=2)
    assert first != second and tokens(**hot, seed=1, n=2) == first + second
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert tokens(**hot | narrow, seed=1) == likeliest
    # An unknown field would be ignored, so the refusal shows that these are read.
    penalties = {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1}
    assert tokens(**penalties) == likeliest
    for name in penalties:
        assert http.post(path, json=body | {name: -3}).status_code == 400


def test_special_tokens_are_shown_on_request(http):
    fields = {"logit_bias": {str(END_OF_TEXT): 100}, "ignore_eos": True, "max_tokens": 1}
    spelling = post(http, "/detokenize", tokens=[END_OF_TEXT])["prompt"]
    assert complete(http, **fields)["choices"][0]["text"] == ""
    assert complete(http, **fields, skip_special_tokens=False)["choices"][0]["text"] == spelling


def test_logprobs(http):
    reply = chat(http, max_tokens=2, logprobs=True, top_logprobs=3, prompt_logprobs=1)
    entry = reply["choices"][0]["logprobs"]["content"][0]
    assert entry["logprob"] <= 0 and bytes(entry["bytes"]).decode() == entry["token"]
    assert len(entry["top_logprobs"]) == 3 and entry["top_logprobs"][0]["token"] == entry["token"]
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]

    [choice] = complete(http, prompt=[17, 4], prompt_logprobs=0, logprobs=2)["choices"]
    assert choice["prompt_logprobs"][0] is None
    assert {"logprob", "rank", "decoded_token"} <= choice["prompt_logprobs"][1]["4"].keys()
    for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
        assert len(choice["logprobs"][name]) == 4

    [choice] = complete(http, echo=True, max_tokens=0, logprobs=1)["choices"]
    first, *rest = choice["logprobs"]["token_logprobs"]
    assert choice["text"] == PROMPT and first is None and max(rest) <= 0


@pytest.mark.parametrize(
    ("fields", "status", "code"),
    [
        ({"model": "other"}, 404, "model_not_found"),
        ({"max_tokens": 256}, 400, "context_length_exceeded"),
        ({"prompt": "a" * (1 << 20)}, 413, "body_too_large"),
    ],
)
def test_errors(http, fields, status, code):
    response = http.post(COMPLETIONS, json={"prompt": "a"} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (status, code)
    assert error["message"] and {"type", "param"} <= error.keys()


def test_full_queue_and_disconnect(http):
    long = {"prompt": "a", "n": 8, "max_tokens": 250, "ignore_eos": True, "stream": True}
    with http.stream("POST", COMPLETIONS, json=long) as stream:
        assert stream.status_code == 200
        refused = http.post(COMPLETIONS, json={"prompt": "a"})
        assert total(http, "glm_jax:open_sequences") == 8
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "queue_full")
    assert "Retry-After" in refused.headers and total(http, "glm_jax:requests_refused_total") >= 1
    wait_until(lambda: total(http, "glm_jax:open_sequences") == 0)


def test_metrics(http):
    complete(http, max_tokens=8)
    found = samples(http)
    expected = {f"vllm:{name}" for name in VLLM_VALUES.split()}
    for part in ("bucket", "count", "sum"):
        expected |= {f"vllm:{name}_{part}" for name in VLLM_HISTOGRAMS.split()}
    labels = {sample.name: sample.labels for sample in found}
    assert not expected - labels.keys()
    assert {(labels[name]["model_name"], labels[name]["engine"]) for name in expected} == {
        ("toy", "0")
    }
    assert "position" in labels["vllm:spec_decode_num_accepted_tokens_per_pos_total"]
    assert {sample.labels.get("finished_reason") for sample in found} >= {"stop", "length"}
    assert {f"process_{name}" for name in PROCESS_VALUES.split()} <= labels.keys()
    wait_until(lambda: total(http, "vllm:generation_tokens_total") >= 8)
