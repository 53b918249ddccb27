"""The indexer's kernels, portable and Hopper's, against the reference's scores."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax._src.ops import native
from glm_jax._src.ops.attention import kernels as portable
from glm_jax._src.ops.attention.block import IndexQueries
from glm_jax._src.ops.attention.cache import decode_rows, encode_rows
from glm_jax._src.ops.attention.indexer import pack_queries, top_k_reference
from glm_jax._src.ops.hopper import indexer as hopper
from glm_jax._src.ops.layer_slice import LayerSlice
from tests.support.attention import (
    REAL_RANK,
    relative_error,
    shuffled_page_table,
    slot_mapping_of,
    token_batch,
)

pytestmark = pytest.mark.gpu
FORMATS = pytest.mark.parametrize("dtype", [np.uint8, np.uint16], ids=["fp8", "bfloat16"])
# Decodes, a token that keeps all its positions, padding, and chunks across pages and the budget.
MIXED = [(0, 700, 1), (1, 5, 1), (2, 200, 3), (None, 0, 2), (3, 60, 37), (4, 125, 7)]


@pytest.fixture(params=[pytest.param("portable", marks=pytest.mark.emulated), "hopper"])
def kernels(request):
    if request.param == "portable":
        return portable
    if not native.runs_hopper_kernels():
        pytest.skip("needs a Hopper GPU")
    return hopper


def make_step(runs, dtype, size=None, table_width=None):
    """Keys past the end of a request are NaN, and so are the queries of padding."""
    rng, ends = np.random.default_rng(0), {s: first + n for s, first, n in runs if s is not None}
    table = shuffled_page_table(len(ends), -(-max(ends.values()) // 64), table_width)
    tokens = token_batch(runs, table, size)
    pool = rng.standard_normal((4099, 128), np.float32) * rng.choice([0.5, 1, 2], (4099, 1))
    pool = jax.jit(encode_rows, static_argnums=(1, 2))(pool, 128, dtype)
    values, keys = np.asarray(jax.jit(decode_rows, static_argnums=1)(pool, 128)), {}
    rows = np.full(((table.max() + 1) * 64, pool.shape[1]), np.iinfo(dtype).max, dtype)
    for slot, end in ends.items():
        used = slot_mapping_of(table, slot, np.arange(end))
        rows[used], keys[slot] = np.asarray(pool)[used % len(pool)], values[used % len(pool)]
    real = np.asarray(tokens.positions) >= 0
    queries = rng.uniform(-1, 1, (len(real), 32, 128)).astype(jnp.bfloat16).astype(np.float32)
    weights = rng.standard_normal((len(real), 32), np.float32)
    queries[~real] = weights[~real] = np.nan
    return queries, weights, keys, rows.reshape(-1, 64, pool.shape[1]), tokens


def check(kernels, runs, dtype, topk, stride=1, each=None, **sizes):
    """Checks the scores of every `stride`-th token, and every token's selection."""
    queries, weights, keys, pages, tokens = make_step(runs, dtype, **sizes)
    tokens = dataclasses.replace(tokens, tokens_per_request=each)
    config = dataclasses.replace(REAL_RANK, index_topk=topk)

    @jax.jit
    def run(queries, weights, stack, tokens):
        inputs = IndexQueries(pack_queries(queries, dtype), weights), LayerSlice(stack, np.int32(1))
        return kernels.score(*inputs, tokens, config), kernels.select(*inputs, tokens, config)

    traced = run.trace(queries, weights, np.stack([~pages, pages]), tokens)
    assert ("glm_hopper_select" in str(traced.jaxpr)) == (kernels is hopper and not each)
    assert ("'on_hopper', True" in str(traced.jaxpr)) == (kernels is hopper and bool(each))
    scores, picked = run(queries, weights, np.stack([~pages, pages]), tokens)
    expected = jax.jit(top_k_reference, static_argnums=2)(scores, tokens, topk)
    np.testing.assert_array_equal(picked, expected)

    rounds = kernels is hopper and dtype == np.uint8 and not each
    if rounds:
        queries = (queries * 256).astype(jnp.float8_e4m3fn).astype(np.float32) / 256
    scores, positions, slots = map(np.asarray, (scores, tokens.positions, tokens.slots))
    for token in np.flatnonzero(positions >= 0)[::-stride]:
        seen = keys[slots[token]][: positions[token] + 1]
        due = weights[token] @ np.maximum(queries[token] @ seen.T, 0)
        # Tensor cores keep fewer bits in sums of FP8 products.
        assert relative_error(scores[token, : len(due)], due) < (3e-3 if rounds else 1e-5)


@FORMATS
def test_mixed_step(kernels, dtype):
    check(kernels, MIXED, dtype, topk=70, size=56)


@FORMATS
@pytest.mark.parametrize("each", [3, 4, 6])
def test_decode_step(kernels, dtype, each):
    longest = 700 if native.is_emulated() else 150_000
    runs = [(0, longest, each), (1, 5, each), (None, 0, each), (2, 126, each)]
    check(kernels, runs, dtype, topk=70, each=each)


@FORMATS
def test_more_tokens_than_one_launch_takes(kernels, dtype):
    if native.is_emulated():
        pytest.skip("too slow to emulate")
    runs = [(0, 30_000, 4), (1, 1900, 1030), (2, 9000, 21)]
    check(kernels, runs, dtype, topk=2048, stride=7, size=1064)


def test_step_in_which_every_token_keeps_all_its_positions(kernels):
    check(kernels, [(0, 0, 5)], np.uint8, topk=70, size=8)


def test_score_offsets_beyond_32_bits(kernels):
    if native.is_emulated():
        pytest.skip("too large to emulate")
    queries, weights, _, pages, tokens = make_step([(0, 3000, 520)], np.uint8)
    inputs = IndexQueries(pack_queries(queries, np.uint8), weights), pages
    wide = np.pad(tokens.page_table, [(0, 0), (0, 1 << 16)])

    @jax.jit
    def last_rows(inputs, tokens):
        return kernels.score(*inputs, tokens, REAL_RANK)[-16:, :3000]

    actual = last_rows(inputs, dataclasses.replace(tokens, page_table=wide))
    np.testing.assert_array_equal(actual, last_rows(inputs, tokens))
