"""One rank's attention block, as stages between which ranks may exchange.

Whatever passes between two stages has the tokens on its first axis, except that `attend` takes and
gives heads in shares, one from each rank. That is an all-to-all's layout, so nothing is transposed.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.ops.attention.cache import LayerCache, TokenBatch
from glm_jax._src.ops.attention.weights import AttentionWeights
from glm_jax._src.ops.comm.token_split import TokenSplit
from glm_jax._src.ops.fp8_matrix import plain_matrix
from glm_jax._src.ops.layer_slice import Operand, read_layer

BlockOutput = tuple[jax.Array, LayerCache, jax.Array]


class Queries(NamedTuple):
    absorbed: jax.Array  # [T, heads, latent + rotary]; for `attend`, [shares, T, ...]
    # [T]: RMSNorm's per-token scale, applied with the softmax scale. None if it is in `absorbed`.
    scales: jax.Array | None


class IndexQueries(NamedTuple):
    queries: jax.Array
    head_weights: jax.Array  # [T, index heads]


Prepared = tuple[Queries, IndexQueries | None, LayerCache]
# `plain_matrix`, or a kernel for it.
Widen = Callable[..., jax.Array]


class AttentionStages(NamedTuple):
    """What lies between the down projection and Wv. Those are plain products, and XLA's."""

    # Makes the queries, and caches the keys. The flag asks for the indexer's too.
    prepare: Callable[
        [jax.Array, AttentionWeights, LayerCache, TokenBatch, bool, ModelConfig], Prepared
    ]
    # The cache rows [T, index_topk] of each token's best positions, then -1.
    select: Callable[[IndexQueries, Operand, TokenBatch, ModelConfig], jax.Array]
    # The softmax-weighted latents of those rows, [shares, T, heads, latent].
    attend: Callable[[Queries, Operand, jax.Array, ModelConfig], jax.Array]
    # `attend` reads a token's rows once for this many heads. Ranks with fewer, which cost as
    # much, trade heads for tokens in a split step.
    head_tile: int
    widen: Widen = plain_matrix
    # The whole block as one call, whose kernels overlap, for up to `max_chained_tokens`.
    chain: Callable[..., BlockOutput] | None = None
    max_chained_tokens: int = 0


def attention_block(
    stages: AttentionStages,
    x: jax.Array,
    weights: AttentionWeights,
    cache: LayerCache,
    tokens: TokenBatch,
    topk_indices: jax.Array | None,
    config: ModelConfig,
    split: TokenSplit,
) -> BlockOutput:
    """Caches the tokens and attends. Returns this rank's partial, the cache and the top-k indices.

    Without `topk_indices` the layer's indexer makes them. With them, the indexer does not run.
    `x` holds this rank's share of the `split` tokens, and everything else all of them.
    """
    indexes = topk_indices is None
    if indexes and cache.index_keys is None:
        raise ValueError("a layer without an indexer needs an earlier layer's top-k indices")
    if stages.chain is not None and split.ranks == 1 and len(x) <= stages.max_chained_tokens:
        return stages.chain(x, weights, cache, tokens, topk_indices, config)

    # Every rank caches every token. The projected rows are less than half as wide as `x`.
    latent = split.gather(project_down(x, weights, stages.widen))
    queries, index_queries, cache = stages.prepare(latent, weights, cache, tokens, indexes, config)
    if topk_indices is None:
        assert cache.index_keys is not None
        own_queries, own_tokens = jax.tree.map(split.own, index_queries), tokens.own(split)
        topk_indices = split.gather(
            stages.select(own_queries, cache.index_keys, own_tokens, config)
        )
    if split.ranks > 1 and weights.kv_up.shape[0] < stages.head_tile:
        queries = Queries(split.by_token(queries.absorbed), jax.tree.map(split.own, queries.scales))
        attended = stages.attend(queries, cache.latents, split.own(topk_indices), config)
        attended = split.by_head(attended)
    else:
        queries = Queries(queries.absorbed[None], queries.scales)
        (attended,) = stages.attend(queries, cache.latents, topk_indices, config)
    values = _project_values(attended, weights.kv_up, config.qk_nope_head_dim)
    return project_output(values, weights, stages.widen), cache, topk_indices


def project_down(x: jax.Array, weights: AttentionWeights, widen: Widen) -> jax.Array:
    return product("tk,nk->tn", x, widen(weights.down, x))


def project_queries(
    latent: jax.Array, weights: AttentionWeights, config: ModelConfig, widen: Widen = plain_matrix
) -> jax.Array:
    """From the result of `project_down`. The query norm's factor is still to be applied."""
    x = latent[:, : config.q_lora_rank]
    return product("tk,nk->tn", x, widen(weights.query_up, x, weights.query_gains))


def project_output(values: jax.Array, weights: AttentionWeights, widen: Widen) -> jax.Array:
    # On one rank XLA would have cuBLAS add the residual too, and round otherwise than on several.
    partial = product("tk,nk->tn", values, widen(weights.output, values))
    return jax.lax.optimization_barrier(partial)


def product(spec: str, x: jax.Array, weights: jax.Array) -> jax.Array:
    """In the weights' type."""
    precision = jax.lax.Precision.HIGHEST if weights.dtype == jnp.float32 else None
    return jnp.einsum(spec, x.astype(weights.dtype), weights, precision=precision)


@jax.jit(static_argnums=2)
def _project_values(attended: jax.Array, kv_up: Operand, nope: int) -> jax.Array:
    value_up = read_layer(kv_up, attended)[:, nope:]
    return product("thc,hvc->thv", attended, value_up).reshape(len(attended), -1)
