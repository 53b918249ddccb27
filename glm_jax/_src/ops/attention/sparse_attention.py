"""Attention in absorbed form over the cache rows that the indexer selected."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.ops import native
from glm_jax._src.ops.attention.cache import decode_rows
from glm_jax._src.ops.custom_call import cuda_call
from glm_jax._src.ops.layer_slice import Operand, gather
from glm_jax._src.ops.tiling import map_token_tiles

_TOKEN_TILE = 8
_KEY_TILE = 128

_KERNEL_LATENT = 512
_KERNEL_KEYS = 64
_DECODE_HEADS = 16
PREFILL_HEADS = 64
_MAX_PREFILL_RUNS = 8
# What starting and ending a run costs in prefill, and merging them all, in tiles of keys.
_RUN_COST, _MERGE_COST = 3, 2

_Softmax = tuple[jax.Array, jax.Array, jax.Array]


def sparse_attention_cuda(
    queries: jax.Array, pages: Operand, topk_indices: jax.Array, *, latent_size: int, scale: float
) -> jax.Array:
    count, heads, _ = queries.shape
    merged = jax.ShapeDtypeStruct((count, heads, _KERNEL_LATENT), queries.dtype)
    results = [merged, *partial_results(count, heads, topk_indices.shape[1])]
    operands = [queries, pages, topk_indices]
    return cuda_call("glm_sparse_attention", operands, results, scale=np.float32(scale))[0]


def partial_results(tokens: int, heads: int, topk: int) -> list[jax.ShapeDtypeStruct]:
    """The kernel's outputs and log-sums for each run of a selection.

    With few tokens, selections are cut into runs until every multiprocessor has a block.
    """
    blocks = tokens * -(-heads // _DECODE_HEADS)
    tiles = -(-topk // _KERNEL_KEYS)
    run_tiles = -(-tiles // max(native.sm_count() // blocks, 1))
    return _partials(tokens, heads, -(-tiles // run_tiles))


def prefill_partial_results(tokens: int, heads: int, topk: int) -> list[jax.ShapeDtypeStruct]:
    """The same for prefill, where multiprocessors take 64 heads of a token each, in waves.

    Only the last wave's selections are cut into runs, and only if it then ends sooner.
    """
    sms, tiles = native.sm_count(), -(-topk // _KERNEL_KEYS)
    last_wave = tokens * -(-heads // PREFILL_HEADS) % sms

    def cost(runs: int) -> int:
        waves = -(-last_wave * runs // sms)
        return waves * (-(-tiles // runs) + _RUN_COST) + _MERGE_COST * (runs > 1)

    runs = min(range(1, _MAX_PREFILL_RUNS + 1), key=cost)
    return _partials(last_wave if runs > 1 else 0, PREFILL_HEADS, runs)


def _partials(*shape: int) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct((*shape, _KERNEL_LATENT), jnp.bfloat16),
        jax.ShapeDtypeStruct(shape, jnp.float32),
    ]


def sparse_attention_reference(
    queries: jax.Array, pages: Operand, topk_indices: jax.Array, *, latent_size: int, scale: float
) -> jax.Array:
    """The softmax-weighted latents [T, heads, latent_size] for `queries` [T, heads, width].

    `topk_indices` [T, k] holds cache rows, then -1. A token that selects nothing gets zeros.
    """
    key_tile = min(_KEY_TILE, topk_indices.shape[1])
    topk_indices = jnp.pad(
        topk_indices, [(0, 0), (0, -topk_indices.shape[1] % key_tile)], constant_values=-1
    )
    highest = lax.Precision.HIGHEST

    def attend(queries: jax.Array, topk_indices: jax.Array) -> jax.Array:
        scaled = queries.astype(jnp.float32) * scale

        def accumulate(step: jax.Array, state: _Softmax) -> _Softmax:
            peak, total, output = state
            rows = lax.dynamic_slice_in_dim(topk_indices, step * key_tile, key_tile, 1)
            stored = gather(pages, rows // PAGE_SIZE, rows % PAGE_SIZE)
            # An unselected row may hold NaN, which a zero weight would not remove.
            keys = jnp.where(rows[..., None] >= 0, decode_rows(stored, latent_size), 0)
            scores = jnp.einsum("thd,tkd->thk", scaled, keys, precision=highest)
            scores = jnp.where(rows[:, None] >= 0, scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            # Summing the rotary columns too is cheaper than copying the tile without them.
            output = output * decay + jnp.einsum("thk,tkd->thd", weights, keys, precision=highest)
            return new_peak, total * decay + weights.sum(-1, keepdims=True), output

        zeros = jnp.zeros_like(scaled[..., :1])
        start = (zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros_like(scaled))
        steps = -(-(topk_indices >= 0).sum(1).max() // key_tile)
        _, total, output = lax.fori_loop(0, steps, accumulate, start)
        return (output[..., :latent_size] / jnp.where(total == 0, 1, total)).astype(queries.dtype)

    return map_token_tiles(attend, _TOKEN_TILE, queries, topk_indices)
