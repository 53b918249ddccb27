"""Exact selection, by the reference and by the kernel, against a stable sort."""

import functools

import jax
import numpy as np
import pytest

from glm_jax._src.ops.attention.indexer import select_rows, top_k_cuda, top_k_reference
from tests.support.attention import shuffled_page_table, slot_mapping_of, token_batch

REFERENCE = pytest.param(top_k_reference)
KERNEL = pytest.param(top_k_cuda, marks=[pytest.mark.gpu, pytest.mark.emulated])


def tokens_for(rows):
    pages = -(-max(map(len, rows)) // 64)
    table = shuffled_page_table(len(rows), pages, width=pages + 3)
    return table, token_batch([(slot, len(row) - 1, 1) for slot, row in enumerate(rows)], table)


def sorted_best(rows, table, topk):
    expected = np.full((len(rows), topk), -1)
    for slot, row in enumerate(rows):
        order = np.argsort(-np.nan_to_num(np.float32(row), nan=-np.finfo("f").max), kind="stable")
        best = np.sort(order[:topk])
        expected[slot, : len(best)] = slot_mapping_of(table, slot, best)
    return expected


def check(rows, top_k, topk=2048):
    table, tokens = tokens_for(rows)
    # Whatever lies past a row's length must lose, however large.
    scores = np.full((len(rows), table.shape[1] * 64), np.inf, np.float32)
    for scored, row in zip(scores, rows, strict=True):
        scored[: len(row)] = row
    select = jax.jit(functools.partial(top_k, topk=topk))
    assert ("glm_top_k" in select.lower(scores, tokens).as_text()) == (top_k is top_k_cuda)
    np.testing.assert_array_equal(select(scores, tokens), sorted_best(rows, table, topk))


def crowded_rows():
    mostly_zero = np.zeros(9000)
    mostly_zero[np.random.default_rng(0).choice(9000, 50, replace=False)] = 1
    return [mostly_zero, 1 + np.arange(9000) / 2**20, np.tile([0.0, -0.0], 4500)]


def normal_rows(*lengths):
    return [np.random.default_rng(n).standard_normal(n) for n in lengths]


@pytest.mark.parametrize("top_k", [REFERENCE, KERNEL])
def test_ties_and_crowded_bins_lose_no_winner(top_k):
    check(crowded_rows(), top_k)


def test_the_tiled_indexer_breaks_ties_across_its_tiles():
    rows = crowded_rows()
    table, tokens = tokens_for(rows)
    keys = np.full((table.max() + 1, 64, 1), np.nan, np.float32)
    for slot, row in enumerate(rows):
        keys.reshape(-1)[slot_mapping_of(table, slot, np.arange(len(row)))] = row
    ones = np.ones((len(rows), 1), np.float32)
    selected = jax.jit(select_rows, static_argnums=4)(ones[..., None], ones, keys, tokens, 2048)
    np.testing.assert_array_equal(np.sort(selected), np.sort(sorted_best(rows, table, 2048)))


@pytest.mark.parametrize("top_k", [REFERENCE, KERNEL])
def test_lengths_around_the_budget_and_page_edges(top_k):
    check(normal_rows(0, 1, 64, 2047, 2048, 2049, 2112, 2113), top_k)


@pytest.mark.parametrize("top_k", [REFERENCE, KERNEL])
def test_nan_ranks_lowest_and_still_gives_distinct_rows(top_k):
    (mixed,) = normal_rows(3000)
    mixed[::2], mixed[1::7], mixed[3::11] = np.nan, np.inf, -np.inf
    check([np.full(3000, np.nan), mixed], top_k)


@pytest.mark.parametrize("top_k", [REFERENCE, KERNEL])
def test_a_small_budget_with_many_tiles_or_winners_far_above_every_sample(top_k):
    (spiked,) = normal_rows(9000)
    spiked[7::200] = np.geomspace(1e3, 1e30, 45)
    check([*normal_rows(5, 38, 350_001), spiked], top_k, topk=37)


def skewed_rows():
    rising, (noise,) = np.arange(30_000), normal_rows(30_000)
    around_zero = (noise - np.sort(noise)[-2048]) * 1e-30
    return [rising, -rising, noise + 1000, -np.exp(8 * noise), around_zero, np.round(noise)]


@pytest.mark.parametrize("top_k", [REFERENCE, KERNEL])
def test_winners_in_one_block_and_scores_of_any_spread(top_k):
    check(skewed_rows(), top_k)


def row_that_misleads_the_sample():
    """High scores in too few sample groups to lift the floor, and too many for one block's list."""
    (row,) = normal_rows(320_000)
    positions = np.arange(len(row))
    row[(positions < 40_000) & (positions // 128 % 64 < 25)] += 4
    return row


@pytest.mark.parametrize("top_k", [REFERENCE, KERNEL])
def test_a_list_that_overflows_loses_no_winner(top_k):
    check([row_that_misleads_the_sample()], top_k)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [4, 28, 50, 300])
def test_long_rows_at_every_cluster_size(count):
    long, middle = normal_rows(1_000_000, 94_000)
    rows = [long, middle, np.round(middle, 1), row_that_misleads_the_sample()]
    rows += crowded_rows() + skewed_rows() + normal_rows(*range(25_000, 25_000 + count))
    check(rows[:count], top_k_cuda)
