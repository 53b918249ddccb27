"""Steps whose tokens the ranks divide among them compute what transformers computes."""

import contextlib
import dataclasses
import math
import re

import numpy as np
import pytest

from glm_jax import SamplingParams
from glm_jax._src.ops import kernels
from glm_jax._src.tools.bench.links import bytes_sent
from tests.support import parity
from tests.support.references import load_case
from tests.support.runners import lazy_llm

# No number of ranks divides it.
CHUNK = 141


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    return folder, load_case("split", folder)


@contextlib.contextmanager
def always_split(folder, **options):
    """Every step runs as the one large bucket, however few tokens it has."""
    sizes = {"max_num_batched_tokens": CHUNK, "max_num_seqs": 2, "num_speculative_tokens": 0}
    with lazy_llm(folder, **sizes, **options) as llm:
        runner = llm._engine.ranks.runner
        runner.buckets = runner.buckets[-1:]
        yield llm, runner


def collectives(runner):
    """The kind, type and shape of each result that XLA's collectives give in the compiled steps."""
    (bucket,) = runner.buckets
    steps = [stage.compiled_step(runner.program(stage, bucket)) for stage in runner.stages]
    pattern = r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all)\("
    return [
        (kind, dtype, tuple(map(int, shape.split(","))))
        for step in steps
        for results, kind in re.findall(pattern, step.compiled.as_text())
        for dtype, shape in re.findall(r"(\w+)\[([\d,]+)\]", results)
    ]


def assert_ran_split(runner, by_token):
    seen, ranks = collectives(runner), runner.layout.ranks
    kinds = {"all-gather", "reduce-scatter"} | ({"all-to-all"} if by_token else set())
    assert {kind for kind, _, _ in seen} == kinds
    # One layer of the two has an indexer.
    (indices,) = [shape for _, dtype, shape in seen if dtype == "s32"]
    assert CHUNK < indices[0] < CHUNK + 8 * ranks
    whole = sum(4 * math.prod(s) * (ranks if k == "reduce-scatter" else 1) for k, _, s in seen)
    assert bytes_sent(runner, runner.buckets[0]) == whole * (ranks - 1) // ranks


@pytest.mark.parametrize(("ranks", "by_token"), [(2, True), (4, False), (8, True)])
def test_chunks_prefix_hits_and_decodes_match(case, monkeypatch, ranks, by_token):
    folder, stored = case
    (tokens,), (expected,), greedy = stored["tokens"], stored["float32"], stored["greedy"]
    if not by_token:  # As the CUDA kernels do with 64 heads a rank.
        stages = kernels.REFERENCE.attention._replace(head_tile=1)
        by_head = dataclasses.replace(kernels.REFERENCE, attention=stages)
        monkeypatch.setattr(kernels, "REFERENCE", by_head)
    first, last = np.flatnonzero(greedy)[[0, -1]].tolist()
    assert first == 2 * CHUNK + 1, "the prompt's last chunk has fewer tokens than there are ranks"

    with always_split(folder, tensor_parallel_size=ranks) as (llm, runner):
        # The second prompt's chunks share their steps with the first one's decodes.
        settings = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
        decoding, prefilling = llm.generate(
            [tokens[:first].tolist(), tokens.tolist()],
            [
                SamplingParams(max_tokens=last + 1 - first, **settings),
                SamplingParams(max_tokens=1, prompt_logprobs=0, **settings),
            ],
        )
        hit = parity.generate(llm, tokens[:last], 1)
        assert_ran_split(runner, by_token)

    def chosen(entries, token_ids):
        return np.array([entry[token].logprob for entry, token in zip(entries, token_ids)])

    parity.assert_matches(chosen(prefilling.prompt_logprobs[1:], tokens[1:]), expected[1:])
    assert decoding.outputs[0].token_ids == tokens[greedy].tolist()
    parity.assert_matches(chosen(decoding.outputs[0].logprobs, tokens[greedy]), expected[greedy])
    assert hit.num_cached_tokens == 256 and hit.outputs[0].token_ids == [tokens[last]]
    assert hit.outputs[0].cumulative_logprob == pytest.approx(expected[last], abs=1e-3)


def test_stages_pass_on_the_selection_and_states_and_routes_keep_their_order(case):
    folder, stored = case
    (tokens,), (expected,) = stored["tokens"], stored["float32"]
    options = {"aux_hidden_state_layers": (0, 1), "enable_return_routed_experts": True}
    with always_split(folder, tensor_parallel_size=4, pipeline_parallel_size=2, **options) as run:
        llm, runner = run
        result = parity.generate(llm, tokens, 1)
        parity.assert_matches(parity.prompt_logprobs(llm, tokens)[1:], expected[1:])
        assert_ran_split(runner, by_token=True)
    states = stored["hidden_states"].swapaxes(0, 1)
    np.testing.assert_allclose(result.aux_hidden_states, states, atol=1e-4)
    routes = np.sort(result.outputs[0].routed_experts[: len(tokens), 1])
    assert np.mean(routes == stored["routes"]) > 0.99
