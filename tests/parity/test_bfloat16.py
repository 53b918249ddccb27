"""In BF16 the engine errs less than twice as much as transformers does."""

import pytest

from tests.support.parity import error_ratios
from tests.support.references import load_case, reverse_top_k, write_case

CACHES = pytest.mark.parametrize("cache", ["bfloat16", "fp8"])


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
