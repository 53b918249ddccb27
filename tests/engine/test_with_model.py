"""The engine on a real runner in float32: whatever else goes on, a request gives its solo result.

`busy` has two stages of two ranks, three drafts, prefix caching and offload. `solo` has none.
"""

import contextlib
import dataclasses
import queue
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax import LLM, SamplingParams
from glm_jax._src.distributed import RankGroup
from glm_jax._src.engine.engine import Engine
from glm_jax._src.engine.jobs import make_job
from glm_jax._src.engine.outputs import join_deltas
from tests.support.checkpoints import make_checkpoint, make_prompt
from tests.support.constraints import assert_valid_calls, parse, random_case, run_cases, tool
from tests.support.offload import slow_down
from tests.support.runners import with_draft_logits

LIMIT, CHUNK, SLOTS = 3072, 64, 8
LONG = make_prompt(LIMIT)
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def tensors():
    return {}


@pytest.fixture(scope="module")
def options(tmp_path_factory, tensors):
    def favour_few_tokens(config, stored):
        # Random drafts are then right often enough, and wrong often enough.
        head = stored["lm_head.weight"]
        head[65], head[66] = 8 * head[65], -8 * head[65]
        tensors.update(stored)

    folder = tmp_path_factory.mktemp("model")
    make_checkpoint(folder, mtp=True, edit=favour_few_tokens, num_hidden_layers=2)
    return {"model": folder, "dtype": "float32", "max_model_len": LIMIT}


@pytest.fixture(scope="module")
def solo(options):
    with LLM(
        **options,
        num_speculative_tokens=0,
        max_num_seqs=1,
        max_num_batched_tokens=CHUNK,
        enable_prefix_caching=False,
        aux_hidden_state_layers=(0, 1),
    ) as llm:
        yield llm


@pytest.fixture(scope="module")
def busy(options):
    with LLM(
        **options,
        tensor_parallel_size=2,
        pipeline_parallel_size=2,
        num_speculative_tokens=3,
        max_num_seqs=SLOTS,
        max_num_batched_tokens=CHUNK,
        kv_cache_tokens=LIMIT + 2 * SLOTS * CHUNK,
        kv_offloading_size=0.1,
    ) as llm:
        yield llm


@contextlib.contextmanager
def narrowed(llm, **sizes):
    """An engine with tighter limits on the same runner, so that nothing has to compile."""
    runner = llm._engine.ranks.runner
    view = SimpleNamespace(
        sizes=dataclasses.replace(runner.sizes, **sizes),
        offload=runner.offload,
        buckets=runner.buckets,
        launch=runner.launch,
        post_masks=runner.post_masks,
        move_pages=runner.move_pages,
    )
    with Engine(llm._engine.config, RankGroup(view)) as engine:
        yield engine
    llm.reset_prefix_cache()


def run(llm, prompts, **params):
    return llm.generate(prompts, SamplingParams(**{**GREEDY, **params}), use_tqdm=False)


def own_logprobs(entries):
    return [next(iter(entry.values())).logprob for entry in entries if entry]


def assert_same(result, expected):
    got, want = result.outputs[0], expected.outputs[0]
    assert (got.token_ids, got.text) == (want.token_ids, want.text)
    assert got.finish_reason == want.finish_reason
    np.testing.assert_allclose(own_logprobs(got.logprobs), own_logprobs(want.logprobs), atol=1e-3)
    np.testing.assert_allclose(
        own_logprobs(result.prompt_logprobs or ()),
        own_logprobs(expected.prompt_logprobs or ()),
        atol=1e-3,
    )


def poison_every_page(llm):
    def poison():
        for stage in llm._engine.ranks.runner.stages:
            stage.cache = jax.tree.map(lambda pages: pages * jnp.nan, stage.cache)

    llm._engine.between_steps(poison)


SETTINGS = [
    {},
    {"temperature": 3, "seed": 1},
    {"temperature": 4, "top_p": 0.9, "top_k": 40, "seed": 2, "prompt_logprobs": 1},
    {"frequency_penalty": 0.4, "presence_penalty": 1, "repetition_penalty": 1.3},
    {"temperature": 2, "min_p": 0.01, "logit_bias": {7: 9}, "seed": 3},
    {"stop_token_ids": [65], "min_tokens": 70},
]


@pytest.fixture(scope="module")
def traffic(solo):
    """Three families of prompts, twice over, and their solo results."""
    prompts = [make_prompt(135, n % 3) + make_prompt(10 * n, 9) for n in range(len(SETTINGS))]
    params = [SamplingParams(**{**GREEDY, "max_tokens": 80, **own}) for own in SETTINGS]
    return list(zip(prompts, params, solo.generate(prompts, params, use_tqdm=False)))


def test_no_request_compiles_anything_once_ready(busy):
    """First in this file, so that no other test has warmed anything up."""
    compiled = []

    def listen(event, seconds, **_):
        if event.endswith("/backend_compile_duration"):
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for number, own in enumerate([*SETTINGS, {"logprobs": 20, "prompt_logprobs": 20}]):
            prompts = [make_prompt(1 + 23 * number, seed) for seed in range(1 + number)]
            run(busy, prompts, **{**own, "max_tokens": 5, "min_tokens": 1})
        with narrowed(busy, max_model_len=192, num_pages=3) as engine:
            run(LLM._from_engine(engine), [make_prompt(150, n % 2) for n in range(3)], max_tokens=1)
            assert engine.stats().host_cache_hits
        assert compiled == []
        jax.jit(lambda x: x + 1)(0)
        assert compiled, "the listener would not have noticed"
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(("chunk", "order"), [(64, (0, 1, 2, 3, 4, 5)), (37, (5, 1, 3, 2, 4, 0))])
def test_batching_hits_preemption_and_offload_change_no_token(busy, traffic, chunk, order):
    with narrowed(busy, max_model_len=320, num_pages=7, max_num_batched_tokens=chunk) as engine:
        arrivals = {index: queue.Queue() for index in order}
        for index in order:
            engine.submit(*traffic[index][:2], arrivals[index].put)
        for index in order:
            deltas = [arrivals[index].get(timeout=600)]
            while not deltas[-1].finish_reason:
                deltas.append(arrivals[index].get(timeout=600))
            job = make_job(engine, *traffic[index][:2])
            assert_same(join_deltas(job, [deltas], engine.tokenizer), traffic[index][2])
        stats = engine.stats()
    assert stats.preemptions and stats.host_cache_hits
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens
    assert stats.pages_used == 0


def test_constrained_replies_validate_and_are_those_of_a_solo_run(busy, solo):
    tokenizer, kinds = solo.get_tokenizer(), ["json", "required", "named", "json", "free"] * 8
    cases = [
        random_case(seed, tokenizer, kind, 20 if kind == "free" else 150)
        for seed, kind in enumerate(kinds)
    ]
    with narrowed(busy, max_model_len=320, num_pages=12) as engine:
        outputs, stats = run_cases(engine, cases), engine.stats()
    assert stats.preemptions and 0 < stats.num_accepted_tokens < stats.num_draft_tokens
    assert outputs == run_cases(solo._engine, cases)
    ended = [pair for pair in zip(cases, outputs) if pair[1].finish_reason == "stop"]
    for case, output in ended:
        case.check(tokenizer, output.token_ids)
    assert len(ended) >= 24


def test_tool_choice_none_keeps_the_prompt_and_lets_no_call_be_sampled(busy):
    tokenizer, tools = busy.get_tokenizer(), [tool("f", {"properties": {"n": {"const": 1}}})]
    call = tokenizer.control_id("<tool_call>")
    params = SamplingParams(temperature=0, max_tokens=40, logit_bias={call: 100})
    auto, none, required = (
        busy.chat(
            [{"role": "user", "content": "Hi"}],
            params,
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=choice != "required",
            chat_template_kwargs={"enable_thinking": False},
        )[0]
        for choice in ("auto", "none", "required")
    )
    assert none.prompt_token_ids == auto.prompt_token_ids and none.num_cached_tokens
    assert call in auto.outputs[0].token_ids and call not in none.outputs[0].token_ids
    assert_valid_calls(parse(tokenizer, required.outputs[0].token_ids, tools), tools)


def test_a_hit_on_the_device_changes_no_token_and_no_prompt_score(busy, traffic):
    busy.reset_prefix_cache()
    for index, cached in [(0, 0), (3, 128), (5, 0), (2, 0)]:
        prompt, params, expected = traffic[index]
        (result,) = busy.generate(prompt, params)
        assert_same(result, expected)
        assert result.num_cached_tokens == cached
    assert len(result.prompt_logprobs) == len(prompt)


def test_a_stop_inside_an_accepted_run_leaks_nothing(busy, traffic):
    prompt, params, expected = traffic[0]
    text, cut_runs = expected.outputs[0].text, 0
    # A stray byte becomes a character only with the token after it.
    for end in [end for end in range(2, 24) if text[end - 1].isascii()]:
        before = busy.stats()
        stop = dataclasses.replace(params, stop=text[:end], include_stop_str_in_output=True)
        output = busy.generate(prompt, stop)[0].outputs[0]
        assert (output.text, output.finish_reason) == (text[:end], "stop")
        assert output.token_ids == expected.outputs[0].token_ids[: len(output.token_ids)]
        assert busy.get_tokenizer().decode(output.token_ids) == text[:end]
        after = busy.stats()
        sampled = 1 + after.num_drafts - before.num_drafts
        sampled += after.num_accepted_tokens - before.num_accepted_tokens
        assert after.generation_tokens - before.generation_tokens == len(output.token_ids)
        cut_runs += sampled > len(output.token_ids)
    assert cut_runs


def test_dirty_pages_do_not_reach_the_logits(busy, solo):
    busy.reset_prefix_cache()
    poison_every_page(busy)
    assert_same(run(busy, LONG[:5], max_tokens=8)[0], run(solo, LONG[:5], max_tokens=8)[0])


def test_nan_in_a_cached_prefix_fails_one_request_once(busy):
    busy.reset_prefix_cache()
    (expected,) = run(busy, LONG[:100], max_tokens=4)
    poison_every_page(busy)
    failed, other = run(busy, [LONG[:100], LONG[:9]], max_tokens=4)
    assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
    assert other.outputs[0].finish_reason == "length"
    assert_same(run(busy, LONG[:100], max_tokens=4)[0], expected)


def test_a_slow_reload_gives_the_target_and_draft_logits_of_a_cold_run(busy, monkeypatch):
    runner, draft_logits = busy._engine.ranks.runner, []
    launch = runner.launch

    def probed_launch(plan):
        pending = launch(plan, with_draft_logits)
        draft_logits.append(pending.output.extra)
        return pending

    monkeypatch.setattr(runner, "launch", probed_launch)
    busy.reset_prefix_cache()
    (cold,) = run(busy, LONG[:3000], max_tokens=1, logprobs=20)
    cold_drafts = np.asarray(draft_logits[-1])[0]

    # Evicts by taking every page, as requests would, and then overwrites them all.
    def evict():
        cache = busy._engine.scheduler.cache
        cache.release([cache.allocate() for _ in range(cache.device.size)], [])
        runner.move_pages(cache.take_moves())

    slow_down(runner.offload, stores=0.05, loads=0.05)
    busy._engine.between_steps(evict)
    poison_every_page(busy)
    before = busy.stats()
    (warm,) = run(busy, LONG[:3000], max_tokens=1, logprobs=20)

    assert warm.num_cached_tokens == busy.stats().host_cache_hits - before.host_cache_hits == 2944
    assert warm.outputs[0].logprobs == cold.outputs[0].logprobs
    np.testing.assert_array_equal(np.asarray(draft_logits[-1])[0], cold_drafts)
    assert np.isfinite(cold_drafts).all()


def test_full_chunks_on_a_prefix_near_the_limit_stay_within_the_budget(busy):
    runner, prefix = busy._engine.ranks.runner, LONG[: LIMIT - 2 * CHUNK + 1]
    run(busy, prefix, max_tokens=1)
    held = sum(array.nbytes for array in jax.live_arrays())
    results = run(busy, [prefix + make_prompt(CHUNK, n) for n in range(SLOTS)], max_tokens=4)
    assert {result.num_cached_tokens for result in results} == {len(prefix) - 1}
    assert {result.outputs[0].finish_reason for result in results} == {"length"}
    assert sum(array.nbytes for array in jax.live_arrays()) < held + runner.budget.work


def test_drafts_do_not_run_past_the_maximum_length(busy, solo):
    run(busy, LONG[:3000], max_tokens=1)
    prompts = [LONG[: LIMIT - room] for room in (3, 2, 1)]
    results = run(busy, prompts)
    assert [len(result.outputs[0].token_ids) for result in results] == [3, 2, 1]
    for result, expected in zip(results, run(solo, prompts)):
        assert_same(result, expected)


def test_ids_beyond_the_tokenizer_are_never_sampled(busy):
    beyond = busy.get_tokenizer().vocab_size
    bias = {beyond - 1: 60, beyond: 100}
    for temperature in (0, 1):
        (result,) = run(busy, [1], max_tokens=6, temperature=temperature, logit_bias=bias)
        assert result.outputs[0].token_ids == [beyond - 1] * 6


def test_aux_states_cover_every_token_that_entered_the_model(traffic, tensors):
    prompt, _, result = traffic[0]
    token_ids = prompt + result.outputs[0].token_ids[:-1]
    embedded = tensors["model.embed_tokens.weight"][token_ids].astype(np.float32)
    assert result.aux_hidden_states.shape == (len(token_ids), 2, embedded.shape[1])
    np.testing.assert_array_equal(result.aux_hidden_states[:, 0], embedded)


def test_prompt_token_outside_the_top_has_its_rank(solo):
    [first] = run(solo, [LONG[:5]], max_tokens=1, logprobs=9)
    by_rank = {entry.rank: token for token, entry in first.outputs[0].logprobs[0].items()}
    [second] = run(solo, [[*LONG[:5], by_rank[7]]], max_tokens=1, prompt_logprobs=1)
    assert second.prompt_logprobs[-1][by_rank[7]].rank == 7
