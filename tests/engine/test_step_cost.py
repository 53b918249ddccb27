"""The estimate of a step's time, and the chunks that the scheduler cuts by it."""

import dataclasses
import itertools
from pathlib import Path

import bench_stall
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.core.plan import Sampled, Sizes, StepResult
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.distributed import RankGroup
from glm_jax._src.engine.engine import Engine
from glm_jax._src.engine.request import Request
from glm_jax._src.engine.scheduler import Scheduler
from glm_jax._src.engine.step_cost import MAX_STEP_MS, StepCost
from glm_jax._src.engine.tokens import Tokens
from glm_jax._src.runner.buckets import make_buckets
from tests.support.fake_runner import FakeRunner

ROOT = Path(__file__).parents[2]
BUCKETS = (128, 320, 640, 1024, 2048, 4096)
FULL_SIZE = StepCost.of_model(ModelConfig.from_folder(ROOT / "scripts/glm-5.2-nvfp4"), 4, BUCKETS)
# `glm-jax bench prefill --kernels portable` on one TP4 rank on an H200: cached, new, ms.
MEASURED = [(16_000, 4096, 319), (142_000, 4096, 376), (256_000, 4096, 443)]
RESULT = StepResult(dict.fromkeys(range(32), Sampled([1], None, finite=True)), {}, {})


class Traffic:
    """A scheduler at full size. No model runs, and each step samples one token a request."""

    def __init__(self, cost=FULL_SIZE, threshold=0):
        self.scheduler = Scheduler(
            Sizes(1 << 20, 32, 4096, 3, 1 << 15),
            vocab_limit=10,
            cost=cost,
            long_prefill_token_threshold=threshold,
        )

    def add(self, length, max_tokens=1):
        tokens = Tokens(np.ones(length, np.int32), drafting=True, cacheable=False)
        request = Request(tokens, SamplingParams(max_tokens=max_tokens))
        self.scheduler.add(request)
        return request

    def start_decoding(self, length=10):
        request = self.add(length, max_tokens=100_000)
        while not request.tokens.generated:
            self.step()

    def step(self):
        """The (start, count) of each decode, and of each request's chunk."""
        step = self.scheduler.schedule()
        decodes = [(run.length - 4, 4) for run in step.decodes]
        chunks = {run.request: (chunk.start, len(chunk.token_ids)) for run, chunk in step.chunks}
        self.scheduler.commit(step, RESULT)
        return decodes, chunks

    def prefill(self, *lengths):
        requests = [self.add(length) for length in lengths]
        while not all(request.tokens.generated for request in requests):
            decodes, chunks = self.step()
            assert chunks, "the prompts made no progress"
            yield decodes, list(chunks.values())


@pytest.mark.parametrize(("cached", "new", "ms"), MEASURED)
def test_estimate_matches_the_measurements(cached, new, ms):
    assert FULL_SIZE.step_ms([(cached, new)]) == pytest.approx(ms, rel=0.03)


def test_ranks_share_the_indexer_only_in_a_split_step():
    def per_token(new):
        return (FULL_SIZE.step_ms([(100_000, new)]) - FULL_SIZE.step_ms([(0, new)])) / new

    assert per_token(128) == pytest.approx(4 * per_token(129))


@given(
    st.lists(st.sampled_from([10, 3000, 9000]), min_size=1, max_size=12),
    st.lists(st.sampled_from([1, 500, 2000, 5000, 40_000, 142_000]), min_size=1, max_size=3),
    st.sampled_from([0, 0, 700, 2000]),
)
@settings(max_examples=30, deadline=None, derandomize=True)
def test_no_decode_waits_over_the_limit(decoding, prompts, threshold):
    traffic = Traffic(threshold=threshold)
    for length in decoding:
        traffic.start_decoding(length)
    for decodes, chunks in traffic.prefill(*prompts):
        assert len(decodes) == len(decoding)
        assert FULL_SIZE.step_ms(decodes + chunks) <= MAX_STEP_MS
        assert all(count <= (threshold or 4096) for _, count in chunks)


def test_chunks_fill_the_largest_bucket_that_their_context_allows():
    traffic = Traffic()
    traffic.start_decoding()
    *steps, _ = traffic.prefill(600_000)
    sizes = [4 + count for _, [(_, count)] in steps]
    assert [size for size, _ in itertools.groupby(sizes)] == sorted(set(sizes), reverse=True)
    assert len(set(sizes)) > 1 and set(sizes) <= set(BUCKETS)
    for size, (decodes, [(start, _)]) in zip(sizes, steps):
        larger = BUCKETS[BUCKETS.index(size) + 1]
        assert FULL_SIZE.step_ms([*decodes, (start, larger - 4)]) > MAX_STEP_MS


@pytest.mark.parametrize("threshold", [0, 100])
def test_a_prompt_alone_takes_whole_steps(threshold):
    steps = Traffic(threshold=threshold).prefill(35 * 4096)
    assert [count for _, [(_, count)] in steps] == [4096] * 35


def test_the_demo_is_never_limited():
    demo = StepCost.of_model(ModelConfig.from_folder(ROOT / "glm_jax/demo"), 1, BUCKETS)
    assert demo.step_ms([(4096, 4096)]) < MAX_STEP_MS / 10


def test_a_prompt_moves_on_where_no_step_is_short_enough():
    traffic = Traffic(dataclasses.replace(FULL_SIZE, fixed_ms=1000))
    for _ in range(30):
        traffic.start_decoding()
    assert [count for _, [(_, count)] in traffic.prefill(600)] == [320 - 30 * 4] * 3


def test_short_prompts_overtake_a_long_one_and_leave_it_half_of_a_limited_step():
    traffic = Traffic()
    traffic.start_decoding()
    long, shorts = traffic.add(100_000), []
    for _ in range(12):
        shorts.append(traffic.add(1500))
        _, chunks = traffic.step()
        assert chunks[long][1] >= sum(count for _, count in chunks.values()) // 2
    assert shorts[0].tokens.generated


def test_threshold_lets_long_prompts_share_a_step():
    _, chunks = next(Traffic(threshold=1500).prefill(9000, 9000, 9000, 9000))
    assert [count for _, count in chunks] == [1500, 1500, 1096]


@pytest.mark.parametrize(("threshold", "largest"), [(0, 2048 - 4), (300, 300)])
def test_engine_limits_chunks_and_the_benchmark_counts_their_steps(threshold, largest):
    alone, beside = [], []

    class Runner(FakeRunner):
        def launch(self, plan):
            (beside if plan.decodes else alone).extend(len(c.token_ids) for c in plan.chunks)
            return super().launch(plan)

    runner = Runner(Sizes(8192, 2, 4096, 3, 256))
    runner.buckets = make_buckets(runner.sizes, fine=True)
    model = {"model": str(ROOT / "scripts/glm-5.2-nvfp4"), "load_format": "dummy"}
    config = EngineConfig(**model, tensor_parallel_size=4, long_prefill_token_threshold=threshold)
    with Engine(config, RankGroup(runner)) as engine:
        _, row = bench_stall.measure(engine, tokens=4096, context=10)
    assert (alone, max(beside), sum(beside)) == ([4096, 10], largest, 4096)
    assert row["steps"] >= len(beside) and row["longest_wait_ms"] > 0
