"""Attention in absorbed form over the cache rows that the indexer selected."""

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax._src.config import PAGE_SIZE
from glm_jax._src.ops.paged_cache import decode_rows
from glm_jax._src.ops.tiling import map_token_tiles

_TOKEN_TILE = 8
_KEY_TILE = 128

_Softmax = tuple[jax.Array, jax.Array, jax.Array]


def sparse_attention(
    queries: jax.Array, pages: jax.Array, selection: jax.Array, *, latent_size: int, scale: float
) -> jax.Array:
    """The softmax-weighted latents [T, heads, latent_size] for `queries` [T, heads, width].

    `selection` [T, k] holds cache rows, then -1. A token that selects nothing gets zeros.
    """
    key_tile = min(_KEY_TILE, selection.shape[1])
    selection = jnp.pad(
        selection, [(0, 0), (0, -selection.shape[1] % key_tile)], constant_values=-1
    )
    highest = lax.Precision.HIGHEST

    def attend(queries: jax.Array, selection: jax.Array) -> jax.Array:
        scaled = queries.astype(jnp.float32) * scale

        def accumulate(step: jax.Array, state: _Softmax) -> _Softmax:
            peak, total, output = state
            rows = lax.dynamic_slice_in_dim(selection, step * key_tile, key_tile, 1)
            stored = pages.at[rows // PAGE_SIZE, rows % PAGE_SIZE].get(mode="clip")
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
        steps = -(-(selection >= 0).sum(1).max() // key_tile)
        _, total, output = lax.fori_loop(0, steps, accumulate, start)
        return (output[..., :latent_size] / jnp.where(total == 0, 1, total)).astype(queries.dtype)

    return map_token_tiles(attend, _TOKEN_TILE, queries, selection)
