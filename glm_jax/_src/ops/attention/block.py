"""One rank's attention block, as stages between which ranks may exchange.

Whatever passes between two stages has the tokens on its first axis.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.ops.attention.cache import LayerCache, TokenBatch
from glm_jax._src.ops.attention.weights import AttentionWeights
from glm_jax._src.ops.layer_slice import Operand

BlockOutput = tuple[jax.Array, LayerCache, jax.Array]


class Queries(NamedTuple):
    absorbed: jax.Array  # [T, heads, latent + rotary]
    # [T]: RMSNorm's per-token scale, applied with the softmax scale. None if it is in `absorbed`.
    scales: jax.Array | None


class IndexQueries(NamedTuple):
    queries: jax.Array
    head_weights: jax.Array  # [T, index heads]


Prepared = tuple[Queries, IndexQueries | None, LayerCache]


class AttentionStages(NamedTuple):
    # Projects the tokens and caches their keys. The flag asks for the indexer's too.
    prepare: Callable[
        [jax.Array, AttentionWeights, LayerCache, TokenBatch, bool, ModelConfig], Prepared
    ]
    # The cache rows [T, index_topk] of each token's best positions, then -1.
    select: Callable[[IndexQueries, Operand, TokenBatch, ModelConfig], jax.Array]
    # Attends to those rows. Only `output` reads the result.
    attend: Callable[[Queries, Operand, jax.Array, ModelConfig], Any]
    # Each head's values, through the output projection: this rank's partial.
    output: Callable[[Any, AttentionWeights, ModelConfig], jax.Array]
    # All four as one call, whose kernels overlap, for up to `max_chained_tokens`.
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
) -> BlockOutput:
    """Caches the tokens and attends. Returns this rank's partial, the cache and the top-k indices.

    Without `topk_indices` the layer's indexer makes them. With them, the indexer does not run.
    """
    indexes = topk_indices is None
    if indexes and cache.index_keys is None:
        raise ValueError("a layer without an indexer needs an earlier layer's top-k indices")
    if stages.chain is not None and len(x) <= stages.max_chained_tokens:
        return stages.chain(x, weights, cache, tokens, topk_indices, config)

    queries, index_queries, cache = stages.prepare(x, weights, cache, tokens, indexes, config)
    if topk_indices is None:
        assert index_queries is not None and cache.index_keys is not None
        topk_indices = stages.select(index_queries, cache.index_keys, tokens, config)
    attended = stages.attend(queries, cache.latents, topk_indices, config)
    return stages.output(attended, weights, config), cache, topk_indices
