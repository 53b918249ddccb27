"""In float32 the engine computes what transformers computes."""

import itertools

import numpy as np
import pytest

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.weights.shards import Checkpoint
from tests.support import parity
from tests.support.checkpoints import RECIPES
from tests.support.references import load_case
from tests.support.runners import lazy_llm


def cases():
    """By default, each format runs fused at TP4, and the published one runs every way."""
    for recipe, finalize, ranks in itertools.product(RECIPES, ["fused", "unfused"], [1, 2, 4]):
        by_default = recipe == "modelopt-nvfp4" or (finalize, ranks) == ("fused", 4)
        yield pytest.param(recipe, finalize, ranks, marks=() if by_default else pytest.mark.slow)


@pytest.mark.parametrize(("recipe", "finalize", "ranks"), list(cases()))
def test_prompt_and_decode_match_well_past_index_topk(tmp_path, recipe, finalize, ranks):
    stored = load_case(recipe, tmp_path)
    (tokens,), (expected,), greedy = stored["tokens"], stored["float32"], stored["greedy"]
    config = ModelConfig.from_folder(tmp_path)
    assert np.argmax(greedy) > 4 * config.index_topk

    with parity.open_llm(tmp_path, tensor_parallel_size=ranks, moe_finalize=finalize) as llm:
        deferring = sum(config.layer_is_moe) if finalize == "fused" else 0
        assert parity.deferred_calls(llm) == [deferring, deferring]
        parity.assert_matches(parity.decode_logprobs(llm, tokens, greedy)[greedy], expected[greedy])
        parity.assert_matches(parity.prompt_logprobs(llm, tokens)[1:], expected[1:])


@pytest.mark.parametrize("recipe", ["fp8-block", "compressed-mixed"])
def test_projections_that_stay_in_fp8_match(tmp_path, recipe):
    stored = load_case(recipe, tmp_path)
    (tokens,), (expected,) = stored["tokens"], stored["float32"]
    options = {"tensor_parallel_size": 4, "dense_weight_dtype": "auto", "num_speculative_tokens": 0}
    with lazy_llm(tmp_path, **options) as llm:
        assert np.uint8 in [stack.dtype for stack in llm._engine.ranks.runner.stages[0].weights]
        parity.assert_matches(parity.prompt_logprobs(llm, tokens)[1:], expected[1:])


def test_shared_layers_reuse_the_selection_and_auxiliary_states_match(tmp_path):
    stored = load_case("states", tmp_path)
    checkpoint = Checkpoint(tmp_path)
    indexers = [checkpoint.has_prefix(f"model.layers.{i}.self_attn.indexer") for i in range(4)]
    assert indexers == [True, False, True, False]

    (tokens,), layers = stored["tokens"], [0, 1, 3]
    with parity.open_llm(tmp_path, tensor_parallel_size=4, aux_hidden_state_layers=layers) as llm:
        assert parity.deferred_calls(llm) == [2, 2]  # Layer 1 into layer 2, and 3 into the head.
        states = parity.generate(llm, tokens, 1).aux_hidden_states
        parity.assert_matches(parity.prompt_logprobs(llm, tokens)[1:], stored["float32"][0, 1:])
    np.testing.assert_allclose(states, stored["hidden_states"][layers].swapaxes(0, 1), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"moe_finalize": "fused"}, id="chunked"),
        pytest.param({"max_num_batched_tokens": 2240}, id="whole"),
        pytest.param({"num_speculative_tokens": 2}, id="drafting", marks=pytest.mark.slow),
        pytest.param(
            {"num_speculative_tokens": 2, "max_num_batched_tokens": 2240},
            id="whole-drafting",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_real_head_sizes_match_across_and_beyond_2048_tokens(tmp_path, options):
    stored = load_case("long", tmp_path)
    (tokens,), (expected,), greedy = stored["tokens"], stored["float32"], stored["greedy"]
    with parity.open_llm(tmp_path, max_model_len=2240, kv_cache_tokens=2560, **options) as llm:
        assert parity.deferred_calls(llm)[1] >= 1
        prompt = parity.prompt_logprobs(llm, tokens)
        decoded = parity.decode_logprobs(llm, tokens, greedy)
        at_the_edge = [parity.generate(llm, tokens[:n], 1).outputs[0] for n in (2047, 2048, 2049)]

    parity.assert_matches(prompt[1:2049], expected[1:2049])
    parity.assert_matches(prompt[2049:], expected[2049:])
    parity.assert_matches(decoded[greedy], expected[greedy])
    # Dropping the first few positions moves the result by only 0.0003, so these are held closer.
    np.testing.assert_allclose(decoded[2040:2060], expected[2040:2060], atol=1e-4)
    assert [output.token_ids[0] for output in at_the_edge] == list(tokens[2047:2050])
    edge_logprobs = [output.cumulative_logprob for output in at_the_edge]
    np.testing.assert_allclose(edge_logprobs, expected[2047:2050], atol=1e-4)
