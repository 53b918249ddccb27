"""The whole attention block on CUDA against the reference, stage by stage."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax._src.core.errors import KernelUnavailableError
from glm_jax._src.ops import native
from glm_jax._src.ops.attention import kernels as cuda
from glm_jax._src.ops.attention.block import IndexQueries
from glm_jax._src.ops.attention.cache import decode_rows, encode_rows, layer_cache_shapes
from glm_jax._src.ops.comm.token_split import TokenSplit
from glm_jax._src.ops.kernels import HOPPER, PORTABLE, REFERENCE
from glm_jax._src.ops.layer_slice import LayerSlice
from tests.support.attention import (
    REAL_RANK,
    TINY,
    RandomSource,
    make_attention,
    run_layer,
    shuffled_page_table,
    slot_mapping_of,
    token_batch,
)
from tests.support.exchange import tp_mesh

SMALL = dataclasses.replace(
    REAL_RANK,
    hidden_size=320,
    num_attention_heads=2,
    q_lora_rank=64,
    qk_nope_head_dim=48,
    v_head_dim=96,
    index_topk=70,
)
FORMATS = pytest.mark.parametrize("kv_dtype", ["fp8", "bfloat16"])


@functools.cache
def layer_of(config, has_indexer=True, in_fp8=False):
    return make_attention(config, RandomSource(np.dtype(jnp.bfloat16), in_fp8=in_fp8), has_indexer)


@functools.cache
def random_rows(width, quantized, dtype):
    rows = np.random.default_rng(0).standard_normal((4099, width), np.float32)
    return np.asarray(jax.jit(encode_rows, static_argnums=(1, 2))(rows, quantized, dtype))


def cache_before(config, runs, table, kv_dtype):
    """Random rows at the positions before each run, and NaN everywhere else."""
    shapes = layer_cache_shapes(config, table.max() + 1, kv_dtype, has_indexer=True)
    used = [slot_mapping_of(table, s, np.arange(first)) for s, first, _ in runs if s is not None]
    used = np.concatenate(used)

    def fill(shape, width, quantized):
        pool = random_rows(width, quantized, shape.dtype)
        pages = np.full(shape.shape, np.iinfo(shape.dtype).max, shape.dtype)
        pages.reshape(-1, shape.shape[-1])[used] = pool[used % len(pool)]
        return jnp.asarray(pages)

    return type(shapes)(fill(shapes.latents, 576, 512), fill(shapes.index_keys, 128, 128))


def assert_rows_close(actual, expected, bound):
    actual, expected = np.float32(actual), np.float32(expected)
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < bound


def check(config, runs, kv_dtype, size=None, tokens_per_request=None, table_width=None):
    pages = max(-(-(first + count) // 64) for _, first, count in runs)
    table = shuffled_page_table(len(runs), pages, table_width or pages + 2)
    tokens = token_batch(runs, table, size)
    tokens = dataclasses.replace(tokens, tokens_per_request=tokens_per_request)
    real = np.asarray(tokens.positions) >= 0
    x = np.random.default_rng(1).standard_normal((len(real), config.hidden_size))
    x = np.where(real[:, None], x, np.nan).astype(jnp.bfloat16)
    layer, before = layer_of(config), cache_before(config, runs, table, kv_dtype)

    program = jax.make_jaxpr(lambda: layer(x, before, tokens, None, kernels=PORTABLE))()
    assert "glm_attention" in str(program)
    out, cache, topk_indices = run_layer(layer, x, before, tokens, None, PORTABLE)
    _, expected_cache, expected = run_layer(layer, x, before, tokens, None, REFERENCE)

    written = np.asarray(tokens.slot_mapping)[real]
    for width, *arrays in zip((512, 128), before, cache, expected_cache, strict=True):
        old, new, wanted = (np.asarray(a).reshape(-1, a.shape[-1]) for a in arrays)
        np.testing.assert_array_equal(np.flatnonzero((old != new).any(1)), np.sort(written))
        decode = jax.jit(functools.partial(decode_rows, quantized=width))
        bound = 0.04 if kv_dtype == "fp8" else 0.006
        assert_rows_close(decode(new[written]), decode(wanted[written]), bound)

    # Rounding may swap a few positions whose scores nearly tie at the edge of the selection.
    for ours, theirs in zip(np.asarray(topk_indices), np.asarray(expected), strict=True):
        np.testing.assert_array_equal(ours >= 0, theirs >= 0)
        assert len(np.setdiff1d(theirs, ours)) <= 2 + config.index_topk // 50

    attended, _, _ = run_layer(layer, x, before, tokens, topk_indices, REFERENCE)
    assert_rows_close(np.asarray(out)[real], np.asarray(attended)[real], 0.03)

    shared, _, _ = run_layer(layer, x, before, tokens, topk_indices, PORTABLE)
    assert_rows_close(np.asarray(shared)[real], np.asarray(attended)[real], 0.03)

    x = np.where(real[:, None], x, np.zeros_like(x))
    with_zero_padding, _, _ = run_layer(layer, x, before, tokens, None, PORTABLE)
    np.testing.assert_array_equal(np.float32(with_zero_padding)[real], np.float32(out)[real])


@pytest.mark.gpu
@pytest.mark.emulated
def test_decode_across_page_edges_and_the_budget():
    runs = [(0, 69, 2), (1, 191, 2), (None, 0, 2), (2, 0, 2)]
    check(SMALL, runs, "fp8", tokens_per_request=2)


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.parametrize("size", [36, 68], ids=["own projections", "cuBLAS"])
def test_mixed_runs_with_several_score_tiles(monkeypatch, size):
    monkeypatch.setattr(cuda, "_SCORED_TOKENS", 16)
    check(SMALL, [(0, 1100, 1), (1, 90, 2), (2, 45, 31)], "bfloat16", size=size)


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.parametrize("count", [3, 34])
def test_stages_on_layers_of_stacks_match_one_chain_on_plain_arrays(count):
    runs, table = [(0, 90, count)], shuffled_page_table(1, 2)
    tokens, layer = token_batch(runs, table), layer_of(SMALL)
    x = np.random.default_rng(1).standard_normal((count, SMALL.hidden_size)).astype(jnp.bfloat16)
    before = cache_before(SMALL, runs, table, "fp8")
    out, cache, topk_indices = run_layer(layer, x, before, tokens, None, PORTABLE)

    def in_the_middle(array):
        return jnp.stack([jnp.ones_like(array), array, jnp.ones_like(array)])

    @jax.jit
    def in_stages(stacks):
        own, own_cache = jax.tree.map(lambda stack: LayerSlice(stack, np.int32(1)), stacks)
        # Only the chain projects a few tokens with our own kernel, which rounds in its own way.
        stages = cuda.STAGES._replace(max_chained_tokens=32)
        apart = dataclasses.replace(PORTABLE, attention=stages)
        out, written, indices = own(x, own_cache, tokens, None, kernels=apart)
        return out, [pages.stack for pages in written], indices

    actual = in_stages(jax.tree.map(in_the_middle, (layer, before)))
    expected = out, [in_the_middle(pages) for pages in cache], topk_indices
    for ours, theirs in zip(*map(jax.tree.leaves, (actual[1:], expected[1:])), strict=True):
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()
    # Apart, XLA applies Wv.
    assert_rows_close(actual[0], out, 0.008)


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.parametrize("head_tile", [1, 16], ids=["by head", "by token"])
def test_two_ranks_that_split_the_tokens_select_and_attend_as_one_does(head_tile):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    runs, table = [(0, 200, 1), (1, 80, 18)], shuffled_page_table(2, 4)
    tokens, before = token_batch(runs, table), cache_before(SMALL, runs, table, "fp8")
    x = np.random.default_rng(1).standard_normal((19, SMALL.hidden_size)).astype(jnp.bfloat16)
    apart = dataclasses.replace(
        PORTABLE, attention=cuda.STAGES._replace(chain=None, head_tile=head_tile)
    )
    out, cache, topk_indices = run_layer(layer_of(SMALL), x, before, tokens, None, apart)
    split = TokenSplit("tp", ranks=2, tokens=19, tile=8)
    sources = [RandomSource(np.dtype(jnp.bfloat16), 2, rank) for rank in range(2)]
    halves = [make_attention(SMALL, source, has_indexer=True) for source in sources]

    @jax.jit
    @jax.shard_map(mesh=tp_mesh(2), in_specs=jax.P("tp"), out_specs=jax.P(), check_vma=False)
    def run_split(layer):
        own = split.own(split.deal(x))
        partial, cache, indices = layer(
            own, before, tokens.dealt(split), None, kernels=apart, split=split
        )
        return split.collect(jax.lax.psum(partial, "tp")), cache, split.collect(indices)

    actual = run_split(jax.tree.map(lambda *arrays: np.concatenate(arrays), *halves))
    jax.tree.map(np.testing.assert_array_equal, actual[1:], (cache, topk_indices))
    assert_rows_close(actual[0], out, 0.008)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "count"),
    [*(pytest.param(SMALL, n, marks=pytest.mark.emulated) for n in (3, 34, 68)), (REAL_RANK, 28)],
)
@pytest.mark.parametrize("has_indexer", [False, True])
def test_fp8_projections_match_the_reference_on_the_same_weights(config, count, has_indexer):
    """Both skip the indexer, whose rows come last in `query_up`."""
    runs, table = [(0, 20, count)], shuffled_page_table(1, 2)
    tokens, before = token_batch(runs, table), cache_before(config, runs, table, "bfloat16")
    x = np.random.default_rng(1).standard_normal((count, config.hidden_size)).astype(jnp.bfloat16)
    positions = np.arange(config.index_topk)
    rows = slot_mapping_of(table, 0, positions % 128)
    seen = np.where(positions <= tokens.positions[:, None], rows, -1)
    layer = layer_of(config, has_indexer, in_fp8=True)
    assert layer.weights.query_up.dtype == np.uint8
    actual, expected = (
        run_layer(layer, x, before, tokens, seen, kernels)[0] for kernels in (PORTABLE, REFERENCE)
    )
    assert_rows_close(actual, expected, 0.02)


@pytest.mark.gpu
@FORMATS
@pytest.mark.parametrize("requests", [1, 3, 7])
def test_real_decode(kv_dtype, requests):
    firsts = [25_000, 2045, 0, 4094, 2048, 61, 9000]
    runs = [(slot, first, 4) for slot, first in enumerate(firsts[:requests])]
    check(REAL_RANK, runs, kv_dtype, tokens_per_request=4, table_width=1 << 14)


@pytest.mark.gpu
@pytest.mark.parametrize(("requests", "each"), [(7, 1), (2, 4), (5, 6), (16, 4), (32, 4)])
def test_other_decode_buckets(requests, each):
    runs = [(slot, 3000 + 97 * slot, each) for slot in range(requests)]
    check(REAL_RANK, runs, "fp8", tokens_per_request=each)


@pytest.mark.gpu
@FORMATS
def test_real_prefill_after_decodes(kv_dtype):
    runs = [(0, 9000, 1), (1, 5, 1), (2, 3000, 3), (3, 1800, 700), (4, 0, 200)]
    check(REAL_RANK, runs, kv_dtype, size=1024)


@pytest.mark.gpu
def test_rotation_and_selection_at_a_million_positions():
    config = dataclasses.replace(SMALL, num_attention_heads=64)
    check(config, [(0, 1_000_000, 1)], "fp8", tokens_per_request=1)


@pytest.mark.skipif(not native.has_cuda(), reason="traces the CUDA kernels")
@pytest.mark.parametrize("kernels", [PORTABLE, HOPPER])
def test_only_hoppers_chain_asks_for_its_scores(kernels):
    runs, table = [(0, 90, 4)], shuffled_page_table(1, 2)
    tokens, before = token_batch(runs, table), cache_before(SMALL, runs, table, "fp8")
    x, layer = np.zeros((4, SMALL.hidden_size), jnp.bfloat16), layer_of(SMALL)
    program = jax.make_jaxpr(lambda: layer(x, before, tokens, None, kernels=kernels))()
    assert f"('on_hopper', {kernels is HOPPER})" in str(program)


def test_sizes_that_the_kernels_lack_are_named():
    with pytest.raises(KernelUnavailableError, match="kv_lora_rank = 512, not 20"):
        cuda.check_supported(TINY, heads=4)


@pytest.mark.skipif(not native.has_cuda(), reason="traces the CUDA kernels")
def test_scratch_stays_bounded_at_a_million_positions():
    tokens = token_batch([(0, 0, 8192)], shuffled_page_table(1, 128, 1 << 14))
    queries = IndexQueries(np.zeros((8192, 4096), np.uint16), np.zeros((8192, 32), np.float32))
    keys = layer_cache_shapes(REAL_RANK, 129, "fp8", True).index_keys
    (call,) = jax.make_jaxpr(cuda.select, static_argnums=3)(queries, keys, tokens, REAL_RANK).eqns
    assert sum(v.aval.size * v.aval.dtype.itemsize for v in call.outvars) < 2 << 30
