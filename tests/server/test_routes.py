import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from glm_jax._src.server import tokenization, transport
from tests.support.scripted_runner import logprob_of
from tests.support.scripted_server import HELLO, events_of, wait_until


def test_replies_match_the_openai_schema(server):
    server.script("so</think>nine")
    whole = ChatCompletion.model_validate(server.chat(logprobs=True, top_logprobs=2).json())
    assert (whole.model, whole.choices[0].message.content) == ("m", "nine")
    first = whole.choices[0].logprobs.content[0]
    assert (first.token, first.bytes, first.logprob) == ("s", [115], logprob_of(115))
    assert [top.logprob for top in first.top_logprobs] == [logprob_of(0), logprob_of(1)]

    events = events_of(server.chat(stream=True, logprobs=True, top_logprobs=2))
    chunks = [ChatCompletionChunk.model_validate(event).choices[0] for event in events]
    assert [chunk.delta.role for chunk in chunks] == ["assistant", None, None, None]
    assert [e for c in chunks for e in c.logprobs.content] == whole.choices[0].logprobs.content
    assert Completion.model_validate(server.complete().json()).choices[0].text == "so</think>nine"


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("ab", ["ab"]),
        ([97, 98], ["ab"]),
        (["ab", "c"], ["ab", "c"]),
        ([[97, 98], [99]], ["ab", "c"]),
    ],
)
def test_every_prompt_form_gets_its_choices_in_order(server, prompt, expected):
    server.script("!")
    reply = server.complete(prompt, n=2, echo=True).json()
    texts = [text + "!" for text in expected for _ in range(2)]
    assert [(c["index"], c["text"]) for c in reply["choices"]] == list(enumerate(texts))
    assert reply["usage"]["prompt_tokens"] == len("".join(expected))
    assert reply["usage"]["completion_tokens"] == 2 * len(texts)


def test_choices_of_a_seeded_request_get_different_seeds(server):
    server.chat(n=3, seed=7)
    assert sorted(admission.params.seed for admission in server.runner.admissions[-3:]) == [7, 8, 9]


def test_sampling_settings_reach_the_engine(server):
    settings = {
        "temperature": 0.5,
        "top_p": 0.25,
        "top_k": 3,
        "min_p": 0.125,
        "presence_penalty": 1,
        "frequency_penalty": -1,
        "repetition_penalty": 1.5,
        "min_tokens": 2,
        "ignore_eos": True,
        "include_stop_str_in_output": True,
        "skip_special_tokens": False,
    }
    server.chat(**settings, max_completion_tokens=5, logit_bias={"4": -100}, stop_token_ids=[9])
    params = server.runner.admissions[-1].params
    assert {name: getattr(params, name) for name in settings} == settings
    assert (params.max_tokens, params.logit_bias, params.stop_token_ids) == (5, {4: -100}, (9,))


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_every_prompt_token_even_from_the_cache(server, stream):
    server.script("z")
    prompt = [ord("a") + i % 20 for i in range(300)]
    server.complete(prompt)
    response = server.complete([prompt], echo=True, logprobs=1, max_tokens=1, stream=stream)
    [choice] = (events_of(response)[0] if stream else response.json())["choices"]
    assert choice["text"] == bytes(prompt).decode() + "z"
    scores = choice["logprobs"]
    assert scores["token_logprobs"] == [None, *map(logprob_of, [*prompt[1:], ord("z")])]
    assert scores["top_logprobs"][:2] == [None, {"\0": logprob_of(0), "b": logprob_of(98)}]
    assert scores["text_offset"] == list(range(301))


@pytest.mark.parametrize("min_tokens", [0, 3])
def test_echo_with_no_new_tokens_only_scores(server, min_tokens):
    reply = server.complete("aé", echo=True, logprobs=0, max_tokens=0, min_tokens=min_tokens).json()
    assert reply["choices"][0]["logprobs"]["tokens"] == ["a", "bytes:\\xc3", "bytes:\\xa9"]
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("aé", 0)


def test_prompt_logprobs_and_token_ids_are_where_vllm_puts_them(server):
    server.script("z")
    extras = {"prompt_logprobs": 0, "return_token_ids": True, "max_tokens": 1}
    [choice] = server.complete("ab", **extras).json()["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == ([97, 98], [122])
    scored = {"logprob": logprob_of(98), "rank": 99, "decoded_token": "b"}
    assert choice["prompt_logprobs"][1] == {"98": scored}
    chat = server.chat(**extras).json()
    assert len(chat["prompt_logprobs"]) == len(chat["prompt_token_ids"]) > 5


def test_stream_ends_with_usage_and_cached_tokens(server):
    messages = [{"role": "user", "content": "x" * 200}]
    fields = {"ignore_eos": True, "max_completion_tokens": 20, "stream": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    cold, warm = (events_of(server.chat(messages, **fields, stream_options=options)) for _ in "ab")
    assert cold[-1]["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    assert warm[-1]["usage"]["prompt_tokens_details"] == {"cached_tokens": 192}
    assert (warm[-1]["choices"], warm[-2]["choices"][0]["finish_reason"]) == ([], "length")
    counts = [event["usage"]["completion_tokens"] for event in warm]
    assert counts == [1, 4, 7, 10, 13, 16, 19, 20, 20]


def test_default_max_tokens_is_a_ceiling_not_a_demand(server):
    assert server.complete(ignore_eos=True).json()["usage"]["completion_tokens"] == 16
    reply = server.complete([7] * 4090, ignore_eos=True).json()
    assert reply["usage"]["total_tokens"] == 4096


def test_silent_stream_gets_comments(server, monkeypatch):
    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0.01)
    server.runner.unblocked.clear()
    with server.http.stream("POST", "/v1/completions", json={"prompt": "a", "stream": True}) as r:
        lines = r.iter_lines()
        first = next(lines)
        server.runner.unblocked.set()
        assert first == ": keep-alive"
        assert "data: [DONE]" in list(lines)


def test_a_text_too_long_to_count_is_told_the_models_real_context_length(server, monkeypatch):
    monkeypatch.setattr(tokenization, "_COUNTED_TOKENS", 0)
    length = server.server.service.engine.max_model_len
    response = server.http.post("/tokenize", json={"prompt": "x y " * 100_000})
    assert response.status_code == 400
    assert f"over {2 * length} tokens" in response.text and f"is {length} tokens" in response.text


def test_tokenizer_routes(server):
    post = server.http.post
    tokens = post("/tokenize", json={"prompt": "the<|user|>", "add_special_tokens": False}).json()
    assert (tokens["count"], tokens["max_model_len"]) == (2, 4096)
    assert post("/detokenize", json=tokens).json() == {"prompt": "the<|user|>"}
    assert post("/tokenize", json={"messages": HELLO}).json()["tokens"] == server.prompt_of()
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|user|>"


def test_model_list_publishes_the_real_limit(server):
    [model] = server.client.models.list().data
    assert (model.id, model.max_model_len) == ("m", 4096)
    assert server.client.models.retrieve("m") == model


def test_metrics_count_what_was_served(server):
    wait_until(server.is_idle)
    before = server.metrics()
    server.complete("abc", ignore_eos=True, max_tokens=7)
    after = server.metrics()
    expected = {
        "vllm:prompt_tokens_total": 3,
        "vllm:generation_tokens_total": 7,
        "vllm:spec_decode_num_accepted_tokens_total": 4,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:inter_token_latency_seconds_count": 2,
        "vllm:e2e_request_latency_seconds_count": 1,
        ("vllm:request_success_total", "length"): 1,
    }
    assert {name: after[name] - before[name] for name in expected} == expected


def test_api_key_guards_every_route_but_the_probes(start_server):
    server = start_server(api_key="sécret")
    key = {"Authorization": "Bearer sécret".encode()}
    paths = server.http.get("/openapi.json", headers=key).json()["paths"]
    probes = {"/health", "/live", "/metrics", "/version", "/load"}
    assert {*probes, "/v1/completions", "/reset_prefix_cache"} < paths.keys()
    for path, methods in [*paths.items(), ("/openapi.json", ["get"])]:
        [method] = methods
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            status = server.http.request(method, path, headers=headers).status_code
            assert status == (200 if path in probes else 401)
        assert server.http.request(method, path, headers=key).status_code != 401


def test_prompts_are_never_logged(server, caplog):
    for name in ("uvicorn.error", "glm_jax", None):
        caplog.set_level("DEBUG", name)
    assert server.complete("swordfish").status_code == 200
    assert server.chat([{"role": "swordfish", "content": "swordfish"}]).status_code == 400
    assert caplog.text and "swordfish" not in caplog.text
