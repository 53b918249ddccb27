"""`LLM`, `SamplingParams` and their results, on random weights."""

import dataclasses
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import glm_jax
from glm_jax import LLM, GlmError, SamplingParams

QUESTION = [{"role": "user", "content": "What is 123 + 456?"}]
TOOLS = [{"type": "function", "function": {"name": "get_weather"}}]
END_OF_TEXT = 990


def greedy(**settings):
    return SamplingParams(**{"temperature": 0, "max_tokens": 4, "ignore_eos": True} | settings)


@pytest.fixture(scope="module")
def llm(small):
    with LLM(**small) as llm:
        yield llm


@pytest.fixture(scope="module")
def prompt(llm):
    return list(llm.encode_chat(QUESTION).token_ids)


@pytest.fixture(scope="module")
def answer(llm):
    return llm.chat(QUESTION, greedy(max_tokens=12))[0].outputs[0]


@pytest.fixture
def complete(llm, prompt):
    return lambda **settings: llm.generate(prompt, greedy(**settings))[0].outputs[0]


def test_public_names():
    names = {"LLM", "GlmError", "SamplingParams", "MoEOutput", "UnfinalizedMoEOutput"}
    names |= {"Workspace", "WorkspaceUnavailable"}
    names |= {"fused_allreduce_rms_norm", "max_deferred_tokens"}
    assert names <= set(glm_jax.__all__) and all(getattr(glm_jax, name) for name in names)


def test_chat(llm, answer):
    assert answer.index == 0
    assert answer.text == llm.get_tokenizer().decode(answer.token_ids, skip_special_tokens=True)
    assert (answer.finish_reason, answer.stop_reason, answer.logprobs) == ("length", None, None)
    options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    conversations = [[{"role": "user", "content": "Hi"}], QUESTION]
    _, result = llm.chat(
        messages=conversations, sampling_params=greedy(), use_tqdm=False, **options
    )
    assert result.prompt_token_ids == list(llm.encode_chat(messages=QUESTION, **options).token_ids)
    text = llm.get_tokenizer().decode(result.prompt_token_ids)
    assert "get_weather" in text and text.endswith("<think></think>") and result.error is None


def test_every_form_of_prompt(llm, prompt, answer):
    text = llm.get_tokenizer().decode(prompt)
    assert llm.get_tokenizer().encode(text) == prompt
    forms = [text, prompt, np.array(prompt), jax.numpy.array(prompt), llm.encode_chat(QUESTION)]
    forms += [{"prompt": text}, {"prompt_token_ids": prompt}]
    settings = [greedy(max_tokens=n + 1) for n in range(len(forms))]
    results = llm.generate(prompts=forms, sampling_params=settings, use_tqdm=False)
    assert len(results) == len(forms) and results[0].prompt == text
    for n, result in enumerate(results):
        assert result.prompt_token_ids == prompt and result.aux_hidden_states is None
        assert result.outputs[0].token_ids == answer.token_ids[: n + 1]
        assert result.outputs[0].finish_reason == "length"


def test_stream(llm, prompt, answer):
    deltas = list(llm.stream(prompt=prompt, sampling_params=greedy(max_tokens=12, logprobs=2)))
    token_ids = [token for delta in deltas for token in delta.token_ids]
    assert token_ids == answer.token_ids[:12]
    assert "".join(delta.text for delta in deltas) == answer.text
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["length"]
    scores = [entry for delta in deltas for entry in delta.logprobs or ()]
    assert [entry.token_id for entry in scores] == token_ids
    assert all(entry.logprob <= 0 and len(entry.top) == 2 for entry in scores)


def test_dropping_a_stream_aborts_it(llm, prompt):
    before = llm.stats().generation_tokens
    next(llm.stream(prompt, greedy(max_tokens=150)))
    llm.generate(prompt, greedy(max_tokens=1))  # It needs the only slot.
    assert llm.stats().generation_tokens - before < 150


def test_threads_share_an_llm(complete, answer):
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda n: complete(max_tokens=n).token_ids, (2, 3)))
    assert replies == [answer.token_ids[:2], answer.token_ids[:3]]


def test_stops(llm, complete):
    [letter] = llm.get_tokenizer().encode("a")
    letters, ending = {"logit_bias": {letter: 100}}, {"logit_bias": {END_OF_TEXT: 100}}
    cut = complete(**letters, stop="aa")
    assert (cut.text, cut.finish_reason, cut.stop_reason) == ("", "stop", "aa")
    assert complete(**letters, stop=["aa"], include_stop_str_in_output=True).text == "aa"
    cut = complete(**letters, stop_token_ids=[letter])
    assert (cut.token_ids, cut.text, cut.stop_reason) == ([letter], "", letter)

    assert complete(**ending, ignore_eos=False).token_ids == [END_OF_TEXT]
    assert len(complete(**ending, ignore_eos=False, min_tokens=2).token_ids) == 3
    hidden = complete(**ending, ignore_eos=True)
    assert (hidden.token_ids, hidden.text) == ([END_OF_TEXT] * 4, "")
    shown = complete(**ending, skip_special_tokens=False)
    assert shown.text == llm.get_tokenizer().decode([END_OF_TEXT] * 4)


def test_sampling(complete, answer):
    hot = {"temperature": 100, "top_p": 1}
    drawn = [complete(**hot, seed=seed).token_ids for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert complete(**hot | narrow, seed=1).token_ids == answer.token_ids[:4]


@pytest.mark.parametrize(
    ("name", "mild", "harsh"),
    [
        ("presence_penalty", -2, 2),
        ("frequency_penalty", -2, 2),
        ("repetition_penalty", 0.001, 1000),
    ],
)
def test_penalty_spreads_the_tokens(complete, name, mild, harsh):
    few = {"logit_bias": dict.fromkeys(range(300, 312), 100), "max_tokens": 12}
    narrow, wide = (set(complete(**few, **{name: value}).token_ids) for value in (mild, harsh))
    assert len(narrow) < len(wide)


def test_logprobs(llm, prompt):
    [result] = llm.generate(prompt, greedy(logprobs=3, prompt_logprobs=0))
    output = result.outputs[0]
    own = [entry[token] for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
    assert output.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in own))
    assert [entry.rank for entry in own] == [1] * 4
    assert sorted(entry.rank for entry in output.logprobs[0].values()) == [1, 2, 3]
    assert own[0].decoded_token == llm.get_tokenizer().decode(output.token_ids[:1])
    assert result.prompt_logprobs[0] is None
    for token, entry in zip(prompt[1:], result.prompt_logprobs[1:], strict=True):
        assert entry[token].logprob <= 0


def test_prefix_cache_and_stats(llm):
    def cached():
        return llm.generate(list(range(70)), greedy(max_tokens=1))[0].num_cached_tokens

    hits = llm.stats().prefix_cache_hits
    assert [cached(), cached()] == [0, 64]
    llm.reset_prefix_cache()
    assert cached() == 0
    stats = llm.stats()
    assert stats.prefix_cache_hits - hits == 64 < stats.prefix_cache_queries
    assert stats.preemptions == stats.host_cache_hits == 0
    assert (list(stats.acceptance_rates), stats.acceptance_length) == ([], 1)


def test_errors(llm, prompt):
    before = llm.stats().prompt_tokens
    for bad in ([], [10**6], [1] * 600):
        with pytest.raises(GlmError):
            llm.generate([prompt, bad])
    assert llm.stats().prompt_tokens == before
    with pytest.raises(GlmError, match="temperature"):
        SamplingParams(temperature=-1)


def test_sampling_params_are_a_value():
    params = SamplingParams(max_tokens=4, top_k=-1, seed=np.int64(3), logprobs=20, stop=None)
    assert pickle.loads(pickle.dumps(params)) == params
    assert dataclasses.replace(params, max_tokens=5).max_tokens == 5


def test_without_a_model_it_is_the_demo():
    with pytest.raises(GlmError, match=r"8,?192"):
        LLM(max_model_len=10_000)


def test_own_mesh_and_hidden_states_without_a_tokenizer(tmp_path, small):
    options = dict(small, aux_hidden_state_layers=(0,))
    shutil.copy(options.pop("model") / "config.json", tmp_path)
    mesh = jax.make_mesh((2,), ("tp",), devices=jax.devices("cpu")[:2])
    llm = LLM(tmp_path, mesh=mesh, **options)
    [result] = llm.generate([1, 2, 3], greedy())
    llm.close()
    assert len(result.outputs[0].token_ids) == 4
    assert result.aux_hidden_states.shape == (3 + 4 - 1, 1, 128)
    with pytest.raises(GlmError):
        llm.generate([1, 2, 3])


def test_every_engine_flag_is_a_keyword(tmp_path):
    """Options that are accepted get as far as the folder."""
    with pytest.raises(GlmError, match="no-such-model"):
        LLM(
            model=str(tmp_path / "no-such-model"),
            tensor_parallel_size=2,
            pipeline_parallel_size=1,
            share_gpu=False,
            single_rank=True,
            nnodes=1,
            node_rank=0,
            master_addr="127.0.0.1",
            master_port=29501,
            moe_finalize="unfused",
            disable_custom_all_reduce=True,
            dtype="float32",
            kv_cache_dtype="fp8",
            load_format="dummy",
            max_model_len=512,
            max_num_seqs=4,
            max_num_batched_tokens=64,
            kv_cache_tokens=2048,
            gpu_memory_utilization=0.5,
            num_speculative_tokens=3,
            synthetic_acceptance_length=2.99,
            enable_prefix_caching=False,
            kv_offloading_size=0.5,
        )
