"""The attention block's reference path against unabsorbed attention in float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax._src.ops.attention.cache import layer_cache_shapes
from glm_jax._src.ops.kernels import REFERENCE
from tests.support.attention import (
    TINY,
    RandomSource,
    filled_cache,
    make_attention,
    oracle,
    relative_error,
    run_layer,
    shuffled_page_table,
    slot_mapping_of,
    token_batch,
)

BUCKET = 40
TABLE = shuffled_page_table(slots=2, pages_each=10, width=1 << 14)
PAGES = 21


def inputs(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, TINY.hidden_size), np.float32)


def run(layer, x, runs, cache, topk_indices=None, padding=np.nan, dtype=jnp.float32):
    padded = np.full((BUCKET, x.shape[1]), padding, dtype)
    padded[: len(x)] = x
    tokens = token_batch(runs, TABLE, BUCKET)
    out, cache, topk_indices = run_layer(layer, padded, cache, tokens, topk_indices, REFERENCE)
    return np.asarray(out)[: len(x)], cache, np.asarray(topk_indices)


@pytest.fixture(scope="module")
def source():
    return RandomSource(np.dtype(np.float32))


@pytest.fixture(scope="module")
def layer(source):
    return make_attention(TINY, source, has_indexer=True)


def test_two_requests_in_ragged_chunks_match_the_oracle(layer, source):
    sequences = inputs(600), inputs(90, seed=1)
    cache = filled_cache(TINY, PAGES, "float32", 0xFF)
    outputs = [[], []]
    for step in range(18):
        runs = [(1, 5 * step, 5), (0, 34 * step, min(34, 600 - 34 * step))]
        x = np.concatenate([sequences[slot][first : first + n] for slot, first, n in runs])
        out, cache, _ = run(layer, x, runs, cache)
        outputs[1].append(out[:5])
        outputs[0].append(out[5:])
    for x, out in zip(sequences, outputs, strict=True):
        expected, _ = oracle(TINY, source.tensors, x)
        np.testing.assert_allclose(np.concatenate(out), expected, atol=5e-5)


def test_indexer_rotates_adjacent_pairs_not_halves(layer, source):
    x = inputs(40)
    _, _, topk_indices = run(layer, x, [(0, 0, 40)], filled_cache(TINY, PAGES, "float32", 0))
    chosen = [sorted(row[row >= 0]) for row in topk_indices]

    def expected(half_split):
        _, positions = oracle(TINY, source.tensors, x, half_split)
        return [list(slot_mapping_of(TABLE, 0, p)) for p in positions]

    assert chosen == expected(half_split=False)
    assert chosen != expected(half_split=True)


def test_partials_of_the_ranks_add_up_to_the_whole(layer, source):
    x, cache = inputs(40), filled_cache(TINY, PAGES, "float32", 0)
    ranks = [
        make_attention(TINY, dataclasses.replace(source, ranks=2, rank=r), True) for r in (0, 1)
    ]
    total = sum(run(rank, x, [(0, 0, 40)], cache)[0] for rank in ranks)
    np.testing.assert_allclose(total, oracle(TINY, source.tensors, x)[0], atol=5e-5)


def test_a_given_selection_replaces_the_indexer(layer, source):
    x, cache = inputs(40), filled_cache(TINY, PAGES, "float32", 0)
    own, _, topk_indices = run(layer, x, [(0, 0, 40)], cache)
    shared_layer, shared_cache = (
        make_attention(TINY, source, False),
        cache._replace(index_keys=None),
    )
    reused, _, _ = run(shared_layer, x, [(0, 0, 40)], shared_cache, topk_indices)
    np.testing.assert_allclose(reused, own, atol=1e-5)

    first_only = np.where(np.arange(8) == 0, topk_indices[0, 0], np.full_like(topk_indices, -1))
    out, after, returned = run(layer, x, [(0, 0, 40)], cache, first_only)
    np.testing.assert_allclose(out, np.broadcast_to(own[0], out.shape), atol=1e-5)
    np.testing.assert_array_equal(returned, first_only)
    assert not np.asarray(after.index_keys).any()

    with pytest.raises(ValueError, match="earlier layer's top-k indices"):
        run(shared_layer, x, [(0, 0, 40)], shared_cache)


@pytest.mark.parametrize(("kv_dtype", "bound"), [("bfloat16", 0.02), ("fp8", 0.06)])
def test_nan_in_padding_and_free_pages_never_reaches_real_rows(kv_dtype, bound):
    source = RandomSource(np.dtype(jnp.bfloat16))
    layer, x = make_attention(TINY, source, True), inputs(12)
    results = [
        run(
            layer,
            x,
            [(0, 0, 12)],
            filled_cache(TINY, PAGES, kv_dtype, byte),
            None,
            pad,
            source.dtype,
        )
        for byte, pad in [(0, 0), (0xFF, np.nan)]
    ]
    (clean, _, clean_selection), (dirty, cache, dirty_selection) = results
    np.testing.assert_array_equal(dirty, clean)
    np.testing.assert_array_equal(dirty_selection, clean_selection)
    assert (dirty_selection[12:] == -1).all()
    assert (np.asarray(cache.latents).view(np.uint8) != 0xFF).any(-1).sum() == 12
    # Up to index_topk no choice can flip, so the error is rounding alone.
    assert relative_error(dirty[:8], oracle(TINY, source.tensors, x)[0][:8]) < bound


@pytest.mark.parametrize("kv_dtype", ["bfloat16", "fp8"])
def test_scratch_grows_with_neither_the_cache_nor_the_page_table(layer, kv_dtype):
    def step(cache, x, tokens):
        return layer(x, cache, tokens, None, kernels=REFERENCE)

    cache = layer_cache_shapes(TINY, 1 << 14, kv_dtype, True)
    tokens = token_batch([(0, 0, 512)], TABLE)
    compiled = jax.jit(step, donate_argnums=0).lower(cache, inputs(512), tokens).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.index_keys.size / 2
