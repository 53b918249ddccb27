"""The sparse-attention indexer: scores every earlier position and keeps the best."""

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax._src.config import PAGE_SIZE
from glm_jax._src.ops.paged_cache import TokenBatch, decode_rows
from glm_jax._src.ops.tiling import map_token_tiles

_TOKEN_TILE = 16
_MIN_PAGE_TILE = 8


def index_scores(queries: jax.Array, head_weights: jax.Array, keys: jax.Array) -> jax.Array:
    """Scores [T, n] of each token's own keys [T, n, D], up to a positive factor."""
    products = jnp.einsum(
        "thd,tnd->thn", queries.astype(jnp.float32), keys, precision=lax.Precision.HIGHEST
    )
    return (jnp.maximum(products, 0) * head_weights.astype(jnp.float32)[:, :, None]).sum(1)


def comparable(scores: jax.Array) -> jax.Array:
    """Scores in the order that selection uses: NaN ranks lowest, and the two zeros tie."""
    lowest = jnp.finfo(jnp.float32).min
    return jnp.where(scores == 0, 0, jnp.where(scores > lowest, scores, lowest))


def select_rows(
    queries: jax.Array, head_weights: jax.Array, key_pages: jax.Array, tokens: TokenBatch, topk: int
) -> jax.Array:
    """Cache rows [T, topk] of each token's best positions, in no set order, then -1.

    `queries` is [T, heads, D] and `head_weights` [T, heads]. Ties go to the lower position. Keys
    are read a tile at a time, as far as the tokens reach, however wide the page table is.
    """
    table = tokens.page_table
    page_tile = min(max(-(-topk // PAGE_SIZE), _MIN_PAGE_TILE), table.shape[1])
    key_tile = page_tile * PAGE_SIZE

    def select(
        queries: jax.Array, head_weights: jax.Array, positions: jax.Array, slots: jax.Array
    ) -> jax.Array:
        count = len(positions)
        lengths, slots = positions[:, None] + 1, slots[:, None]

        def merge(step: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            pages = table.at[slots, step * page_tile + jnp.arange(page_tile)].get(mode="clip")
            keys = decode_rows(key_pages.at[pages].get(mode="clip"), queries.shape[-1])
            scores = index_scores(queries, head_weights, keys.reshape(count, key_tile, -1))
            seen = step * key_tile + jnp.arange(key_tile)
            scores = jnp.where(seen < lengths, comparable(scores), -jnp.inf)
            # top_k is stable, and the running best come from earlier positions.
            scores, picked = lax.top_k(jnp.concatenate([best[0], scores], 1), topk)
            kept = jnp.take_along_axis(best[1], picked, 1, mode="clip")
            return scores, jnp.where(picked < topk, kept, step * key_tile + picked - topk)

        everything = jnp.broadcast_to(jnp.arange(topk), (count, topk))
        longest = lengths.max()
        steps = jnp.where(longest > topk, -(-longest // key_tile), 0)
        nothing = jnp.full((count, topk), -jnp.inf, jnp.float32)
        _, best = lax.fori_loop(0, steps, merge, (nothing, everything))
        best = jnp.where(lengths > topk, best, everything)
        rows = table.at[slots, best // PAGE_SIZE].get(mode="clip") * PAGE_SIZE + best % PAGE_SIZE
        return jnp.where(everything < lengths, rows, -1)

    return map_token_tiles(
        select, _TOKEN_TILE, queries, head_weights, tokens.positions, tokens.slots
    )
