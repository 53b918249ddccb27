"""In BF16 the engine errs less than twice as much as transformers does."""

import numpy as np
import pytest

from tests.support import parity
from tests.support.checkpoints import TINY
from tests.support.references import load_case, reverse_top_k, write_case

CACHES = pytest.mark.parametrize("cache", ["bfloat16", "fp8"])


def error_ratios(folder, stored, cache, *, decode, **options):
    tokens, greedy = stored["tokens"], stored["greedy"]
    positions = np.arange(len(greedy))
    # The token at position p is predicted from p others, so up to index_topk all are selected.
    beyond = positions > TINY["index_topk"]
    below = ~beyond & (positions > 0)

    def ratio(actual, where):
        results = (actual, stored[cache], stored["float32"])
        return parity.error_ratio(*(x[: len(actual), where] for x in results))

    options |= {"dtype": "bfloat16", "kv_cache_dtype": cache, "moe_finalize": "fused"}
    with parity.open_llm(folder, tensor_parallel_size=4, **options) as llm:
        prompt = np.array([parity.prompt_logprobs(llm, row) for row in tokens])
        ratios = {"prompt, below": ratio(prompt, below), "prompt, beyond": ratio(prompt, beyond)}
        if decode:
            decoded = np.array([parity.decode_logprobs(llm, row, greedy) for row in tokens[:4]])
            ratios["decode, below"] = ratio(decoded, below & greedy)
            ratios["decode, beyond"] = ratio(decoded, beyond & greedy)
    print(cache, ratios)
    return ratios


@CACHES
def test_error_is_within_the_bound_below_and_beyond_index_topk(tmp_path, cache):
    ratios = error_ratios(tmp_path, load_case("bound", tmp_path), cache, decode=True)
    assert max(ratios.values()) < 2, ratios


@CACHES
def test_reversed_top_k_breaks_the_bound(tmp_path, cache):
    stored = load_case("bound", tmp_path)
    write_case("bound", tmp_path, edit=reverse_top_k)
    ratios = error_ratios(tmp_path, stored, cache, decode=False)
    assert ratios["prompt, below"] < 2 < ratios["prompt, beyond"], ratios


@pytest.mark.slow
def test_quantizing_the_projections_costs_more_than_bf16_and_less_than_a_fault(tmp_path):
    stored = load_case("bound", tmp_path)
    ratios = error_ratios(tmp_path, stored, "bfloat16", decode=False, dense_weight_dtype="fp8")
    assert all(2 < ratio < 15 for ratio in ratios.values()), ratios
