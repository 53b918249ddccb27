"""Sparse attention and sparse experts in plain JAX, at the cost that their sparsity allows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# Queries are worked on this many at a time, so that no tensor has heads x seq x seq values.
QUERY_BLOCK = 256
# Up to this many keys for each selected one, masking the rest beats gathering the selected.
_MASK_RATIO = 4


def _map_queries(function: Callable[..., Any], keys: Any, *per_query: jax.Array) -> Any:
    """`function(keys, *query)` for each query of each sequence. A gradient recomputes its steps."""

    def over_sequence(keys: Any, *per_query: jax.Array) -> Any:
        one = jax.checkpoint(lambda query: function(keys, *query))
        return jax.lax.map(one, per_query, batch_size=QUERY_BLOCK)

    return jax.vmap(over_sequence)(keys, *per_query)


def _score(keys: jax.Array, query: jax.Array, head_weights: jax.Array) -> jax.Array:
    matches = jnp.einsum("hd,sd->hs", query, keys, preferred_element_type=jnp.float32)
    return (head_weights[:, None] * jax.nn.relu(matches)).sum(0)


@jax.jit
def index_scores(query: jax.Array, head_weights: jax.Array, keys: jax.Array) -> jax.Array:
    """The indexer's score of every key for every query, seen or not: float32 [batch, seq, keys]."""
    return _map_queries(_score, keys, query, head_weights)


@functools.partial(jax.jit, static_argnames="top_k")
def select_keys(
    query: jax.Array, head_weights: jax.Array, keys: jax.Array, segments: jax.Array, top_k: int
) -> jax.Array:
    """Each query's best keys among those that it sees: int32 [batch, seq, top_k], then -1.

    `keys` is one or more runs of `seq`. In the first, a query sees its own segment up to itself.
    Further runs are those of chained drafts, where it sees only its own column.
    """
    length, count = query.shape[1], keys.shape[1]
    run, column = jnp.divmod(jnp.arange(count), length)

    def select(sequence: Any, query: jax.Array, head_weights: jax.Array, at: jax.Array) -> Any:
        keys, segments = sequence
        earlier = (run == 0) & (column < at) & (segments[column] == segments[at])
        scores = jnp.where(earlier | (column == at), _score(keys, query, head_weights), -jnp.inf)
        best, chosen = jax.lax.top_k(scores, min(top_k, count))
        return jnp.where(best == -jnp.inf, -1, chosen)

    query, head_weights, keys = jax.lax.stop_gradient((query, head_weights, keys))
    at = jnp.broadcast_to(jnp.arange(length), segments.shape)
    return _map_queries(select, (keys, segments), query, head_weights, at)


@functools.partial(jax.jit, static_argnames=("scale", "value_width", "with_weights"))
def sparse_attention(
    query: jax.Array,
    keys: jax.Array,
    chosen: jax.Array,
    scale: float,
    value_width: int,
    with_weights: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """Attends `query` [batch, seq, heads, width] to its `chosen` `keys` [batch, keys, width].

    A key's first `value_width` numbers are its value. Returns [batch, seq, heads, value_width]
    and, `with_weights`, the softmax as [batch, heads, seq, keys].
    """
    count = keys.shape[1]
    masks = with_weights or count <= _MASK_RATIO * chosen.shape[-1]

    def attend(keys: jax.Array, query: jax.Array, chosen: jax.Array) -> Any:
        if masks:
            seen = jnp.zeros(count, bool).at[chosen].set(True, wrap_negative_indices=False)
        else:
            keys, seen = keys[jnp.maximum(chosen, 0)], chosen >= 0
        keys = keys.astype(query.dtype)
        scores = jnp.einsum("hd,kd->hk", query, keys, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(scores * scale, where=seen)
        return weights.astype(keys.dtype) @ keys[:, :value_width], weights if with_weights else None

    # In float32, because a key's gradient is a sum over all the queries that chose it.
    mixed, weights = _map_queries(attend, keys.astype(jnp.float32), query, chosen)
    return mixed, weights.swapaxes(1, 2) if with_weights else None


@jax.jit
@jax.checkpoint
def routed_experts(
    x: jax.Array, experts: jax.Array, weights: jax.Array, gate_up: jax.Array, down: jax.Array
) -> jax.Array:
    """For `x` [tokens, hidden], the sum of its `experts`' outputs times `weights` [tokens, top_k].

    Routes are sorted by expert into tiles, and each tile meets one expert's matrices. Padding adds
    at most half to the work. (`lax.ragged_dot` runs every expert on every row, except on TPU.)
    """
    routes, num_experts = experts.ravel(), len(gate_up)
    tile = -(-routes.size // (2 * num_experts))
    num_tiles = (routes.size + num_experts * (tile - 1)) // tile

    counts = jnp.bincount(routes, length=num_experts)
    tiles = -(-counts // tile)
    padding_before = jnp.cumsum(tiles * tile - counts) - (tiles * tile - counts)
    row_of_route = jnp.argsort(jnp.argsort(routes)) + padding_before[routes]
    tokens = jnp.arange(routes.size) // experts.shape[1]
    token_of_row = jnp.full(num_tiles * tile, len(x)).at[row_of_route].set(tokens)
    owner = jnp.repeat(jnp.arange(num_experts), tiles, total_repeat_length=num_tiles)

    rows = x.at[token_of_row].get(mode="fill", fill_value=0).reshape(num_tiles, tile, -1)
    gate, up = jnp.split(rows @ gate_up[owner].astype(x.dtype).mT, 2, axis=-1)
    rows = (jax.nn.silu(gate) * up) @ down[owner].astype(x.dtype).mT
    picked = rows.reshape(num_tiles * tile, -1)[row_of_route].reshape(*experts.shape, -1)
    return (picked * weights[..., None]).sum(1).astype(x.dtype)
