"""The sparse-attention indexer: scores every earlier position and keeps the best."""

import einops
import jax
import jax.numpy as jnp
from jax import lax

from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.ops.attention.cache import TokenBatch, decode_rows
from glm_jax._src.ops.custom_call import cuda_call
from glm_jax._src.ops.layer_slice import Operand, gather
from glm_jax._src.ops.tiling import map_token_tiles

_TOKEN_TILE = 16
_MIN_PAGE_TILE = 8


def index_scores(queries: jax.Array, head_weights: jax.Array, keys: jax.Array) -> jax.Array:
    """Scores [T, n] of each token's own keys [T, n, D], up to a positive factor."""
    products = jnp.einsum(
        "thd,tnd->thn", queries.astype(jnp.float32), keys, precision=lax.Precision.HIGHEST
    )
    return (jnp.maximum(products, 0) * head_weights.astype(jnp.float32)[:, :, None]).sum(1)


def pack_queries(queries: jax.Array, cache_dtype: jnp.dtype) -> jax.Array:
    """Queries [T, 32, 128] of magnitude up to 1, as the `prepare` kernel hands them to `select`."""
    fp8 = cache_dtype == jnp.uint8
    depth = "(step lane half pair)" if fp8 else "(step half lane pair)"
    return einops.rearrange(
        queries.astype(jnp.float16 if fp8 else jnp.bfloat16).view(jnp.uint16),
        f"t (tile upper row) {depth} -> t (tile step row lane half upper pair)",
        upper=2,
        row=8,
        lane=4,
        half=2,
        pair=2,
    )


def top_k_reference(scores: jax.Array, tokens: TokenBatch, topk: int) -> jax.Array:
    """Cache rows [T, topk] of each token's best positions, in order of position, then -1.

    `scores` is float32 [T, positions of the page table]. Ties go to the lower position.
    """
    lengths = tokens.positions[:, None] + 1
    scores = jnp.pad(scores, [(0, 0), (0, max(topk - scores.shape[1], 0))])
    scores = jnp.where(jnp.arange(scores.shape[1]) < lengths, _comparable(scores), -jnp.inf)
    best = jnp.sort(lax.top_k(scores, topk)[1], 1)
    return _to_cache_rows(best, tokens.page_table, tokens.slots[:, None], lengths)


def top_k_cuda(scores: jax.Array, tokens: TokenBatch, topk: int) -> jax.Array:
    operands = [scores, tokens.positions, tokens.slots, tokens.page_table]
    result = jax.ShapeDtypeStruct((len(scores), topk), jnp.int32)
    return cuda_call("glm_top_k", operands, [result])[0]


def select_rows(
    queries: jax.Array, head_weights: jax.Array, key_pages: Operand, tokens: TokenBatch, topk: int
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
            keys = decode_rows(gather(key_pages, pages), queries.shape[-1])
            scores = index_scores(queries, head_weights, keys.reshape(count, key_tile, -1))
            seen = step * key_tile + jnp.arange(key_tile)
            scores = jnp.where(seen < lengths, _comparable(scores), -jnp.inf)
            # top_k is stable, and the running best come from earlier positions.
            scores, picked = lax.top_k(jnp.concatenate([best[0], scores], 1), topk)
            kept = jnp.take_along_axis(best[1], picked, 1, mode="clip")
            return scores, jnp.where(picked < topk, kept, step * key_tile + picked - topk)

        everything = jnp.broadcast_to(jnp.arange(topk), (count, topk))
        longest = lengths.max()
        steps = jnp.where(longest > topk, -(-longest // key_tile), 0)
        nothing = jnp.full((count, topk), -jnp.inf, jnp.float32)
        _, best = lax.fori_loop(0, steps, merge, (nothing, everything))
        return _to_cache_rows(jnp.where(lengths > topk, best, everything), table, slots, lengths)

    return map_token_tiles(
        select, _TOKEN_TILE, queries, head_weights, tokens.positions, tokens.slots
    )


def _comparable(scores: jax.Array) -> jax.Array:
    """Scores in the order that selection uses: NaN ranks lowest, and the two zeros tie."""
    lowest = jnp.finfo(jnp.float32).min
    return jnp.where(scores == 0, 0, jnp.where(scores > lowest, scores, lowest))


def _to_cache_rows(
    positions: jax.Array, table: jax.Array, slots: jax.Array, lengths: jax.Array
) -> jax.Array:
    pages = table.at[slots, positions // PAGE_SIZE].get(mode="clip")
    return jnp.where(positions < lengths, pages * PAGE_SIZE + positions % PAGE_SIZE, -1)
