"""What `LLM` adds to an engine: choices, async calls, parsed chats and replicas."""

import asyncio
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax import LLM, GlmError, SamplingParams
from glm_jax._src import distributed
from glm_jax._src.core.plan import Sizes
from glm_jax._src.weights.resolve import DEMO_MODEL
from tests.support.fake_runner import FakeRunner, digests, solo
from tests.support.scripted_runner import ScriptedRunner

SIZES = Sizes(256, 4, 64, 3, 24)


@pytest.fixture
def start(monkeypatch):
    """An `LLM` on the demo's tokenizer, with a runner that has no model."""
    with contextlib.ExitStack() as started:

        def start(make_runner=lambda: FakeRunner(SIZES), **options):
            def start_ranks(config, mesh, **_):
                runner = make_runner()
                runner.devices = mesh and [device.id for device in mesh.devices.flat]
                return distributed.RankGroup(runner)

            monkeypatch.setattr(distributed, "start", start_ranks)
            return started.enter_context(LLM(DEMO_MODEL, **options))

        yield start


def scripted():
    return ScriptedRunner(SIZES, eos_id=990)


def runners(llm):
    return [engine.ranks.runner for engine in llm._replicas.engines]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_choices_have_consecutive_seeds_and_share_their_prompt(start):
    llm, prompt = start(), list(range(150))
    params = SamplingParams(n=3, seed=jnp.int32(3), max_tokens=5, prompt_logprobs=0)
    (result,) = llm.generate(prompt, params, use_tqdm=False)
    assert [(o.index, o.token_ids) for o in result.outputs] == [
        (index, solo(prompt, 5)) for index in range(3)
    ]
    assert sorted(admission.params.seed for admission in runners(llm)[0].admissions) == [3, 4, 5]
    assert len(result.prompt_logprobs) == 150
    assert llm.stats().prefix_cache_hits == 2 * 128
    ends = [delta.index for delta in llm.stream(prompt, params) if delta.finish_reason]
    assert sorted(ends) == [0, 1, 2]


def test_routes_come_with_a_cached_prefix_and_outlast_preemption(start):
    llm = start(lambda: FakeRunner(Sizes(256, 4, 64, 3, 6)))
    prompts = [[1] * 70 + [n] * 50 for n in range(4)]
    for result in llm.generate(prompts, SamplingParams(ignore_eos=True), use_tqdm=False):
        tokens = result.prompt_token_ids + result.outputs[0].token_ids[:-1]
        np.testing.assert_array_equal(result.outputs[0].routed_experts, digests(tokens))
    assert llm.stats().prefix_cache_hits and llm.stats().preemptions


@pytest.mark.parametrize("max_tokens", [0, 1, None])
def test_a_prompt_that_fills_the_context_can_be_scored(start, max_tokens):
    llm = start()
    (result,) = llm.generate([7] * 256, SamplingParams(max_tokens=max_tokens, prompt_logprobs=0))
    assert len(result.prompt_logprobs) == 256
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([], "length")
    assert llm.generate([7], SamplingParams(max_tokens=0))[0].outputs[0].token_ids == []
    for length, settings in [(257, {"prompt_logprobs": 0}), (256, {})]:
        with pytest.raises(GlmError, match="maximum context length"):
            llm.generate([7] * length, SamplingParams(**settings))


def test_async_calls_run_together_and_give_what_the_others_do(start):
    llm, params = start(), SamplingParams(max_tokens=9)

    async def streamed():
        return [token async for delta in llm.stream_async([3], params) for token in delta.token_ids]

    async def main():
        return await asyncio.gather(llm.generate_async([[1], [2]], params), streamed())

    results, tokens = asyncio.run(main())
    assert [result.outputs[0].token_ids for result in results] == [solo([1], 9), solo([2], 9)]
    assert tokens == solo([3], 9)
    with pytest.raises(GlmError, match="out of range"):
        asyncio.run(llm.generate_async([99999]))


@pytest.mark.parametrize("streams", [False, True])
def test_cancelling_aborts(start, streams):
    llm, params = start(scripted), SamplingParams(n=2, ignore_eos=True)
    (runner,) = runners(llm)
    runner.unblocked.clear()

    async def stream():
        async for _ in llm.stream_async([5], params):
            pass

    async def main():
        task = asyncio.create_task(stream() if streams else llm.generate_async([5], params))
        await asyncio.to_thread(wait_until, lambda: runner.plans)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    runner.unblocked.set()
    wait_until(lambda: not llm._engine.num_open)
    assert llm.stats().generation_tokens < 10 and llm.stats().pages_used == 0


def test_chat_takes_the_reply_apart_and_its_calls_fit_the_next_turn(start):
    llm = start(lambda: ScriptedRunner(Sizes(1024, 1, 1024, 3, 20), eos_id=990))
    text = "Hm.</think>Wait.<tool_call>f<arg_key>n</arg_key><arg_value>7</arg_value></tool_call>"
    runners(llm)[0].script = llm.get_tokenizer().encode(text)
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    messages = [{"role": "user", "content": "Go."}]
    (output,) = llm.chat(messages, tools=tools)[0].outputs
    assert (output.text, output.reasoning, output.content) == (text, "Hm.", "Wait.")
    (call,) = output.tool_calls
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("f", {"n": 7})

    messages.append({"role": "assistant", "content": output.content, "tool_calls": [call]})
    rendered = llm.get_tokenizer().decode(llm.encode_chat(messages, tools=tools).token_ids)
    assert text.split("</think>")[1] in rendered


def test_requests_are_spread_over_the_replicas_of_a_mesh(start):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("tp", "data"))
    llm = start(scripted, mesh=mesh, tensor_parallel_size=2, seed=0)
    assert [runner.devices for runner in runners(llm)] == [[0, 2], [1, 3]]

    def run(prompts, n):
        """The first tokens of the prompts that each replica got."""
        for runner in runners(llm):
            runner.admissions.clear()
            runner.unblocked.clear()
        with ThreadPoolExecutor() as pool:
            pool.submit(llm.generate, prompts, SamplingParams(n=n), use_tqdm=False)
            wait_until(lambda: sum(e.num_open for e in llm._replicas.engines) == n * len(prompts))
            for runner in runners(llm):
                runner.unblocked.set()
        return [[a.token_ids[0] for a in runner.admissions] for runner in runners(llm)]

    assert run([[5] * 80, [6] * 80], n=2) == [[5, 5], [6, 6]]
    assert run([[6] * 90], n=1) == [[], [6]]  # Where its prefix is cached.
    assert run([[7] * 80], n=4) == [[7, 7], [7, 7]]
    assert len({a.params.seed for runner in runners(llm) for a in runner.admissions}) == 4
    assert llm.stats().generation_tokens == 9

    with pytest.raises(GlmError, match="does not divide the mesh's 3"):
        start(mesh=jax.sharding.Mesh(jax.devices("cpu")[:3], "x"), tensor_parallel_size=2)
