"""The attention block of one layer on one rank."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.ops.attention.block import attention_block
from glm_jax._src.ops.attention.cache import LayerCache, TokenBatch
from glm_jax._src.ops.attention.weights import AttentionWeights
from glm_jax._src.ops.backend import Backend
from glm_jax._src.weights.source import WeightSource


class Attention(nnx.Module):
    """Heads are split over the ranks. The down projections, indexer and cache are whole on each."""

    def __init__(self, config: ModelConfig, source: WeightSource, has_indexer: bool) -> None:
        hidden, heads = config.hidden_size, config.num_attention_heads
        query_rank, latent = config.q_lora_rank, config.kv_lora_rank
        nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim

        down = [
            source.matrix("q_a_proj", (query_rank, hidden)),
            source.matrix("kv_a_proj_with_mqa", (latent + rope, hidden)),
        ]
        query_up = [source.matrix("q_b_proj", (heads * (nope + rope), query_rank), split=0)]
        norms = [source.vector("kv_a_layernorm.weight", latent)]
        if has_indexer:
            indexer = source.scope("indexer")
            index_heads, width = config.index_n_heads, config.index_head_dim
            down.append(indexer.matrix("wk", (width, hidden)))
            down.append(indexer.matrix("weights_proj", (index_heads, hidden)))
            query_up.append(indexer.matrix("wq_b", (index_heads * width, query_rank)))
            norms += [indexer.vector("k_norm.weight", width), indexer.vector("k_norm.bias", width)]
        query_norm = source.vector("q_a_layernorm.weight", query_rank)
        kv_up = source.matrix("kv_b_proj", (heads * (nope + value), latent), split=0)

        merged = _merge(down, query_up, query_norm, kv_up, norms, head_rows=nope + value)
        self.config = config
        self.has_indexer = has_indexer
        self.down = nnx.Param(merged[0])
        self.query_up = nnx.Param(merged[1])
        self.kv_up = nnx.Param(merged[2])
        self.norms = nnx.Param(merged[3])
        self.output = nnx.Param(source.matrix("o_proj", (hidden, heads * value), split=1))

    def __call__(
        self,
        x: jax.Array,
        cache: LayerCache,
        tokens: TokenBatch,
        topk_indices: jax.Array | None,
        *,
        backend: Backend,
    ) -> tuple[jax.Array, LayerCache, jax.Array]:
        """Returns this rank's partial [T, hidden], the updated cache and the selection used.

        `topk_indices` is int32 [T, index_topk]: cache rows, then -1. None runs the indexer.
        """
        weights = AttentionWeights(
            self.down[...], self.query_up[...], self.kv_up[...], self.output[...], self.norms[...]
        )
        return attention_block(
            x, weights, cache, tokens, topk_indices, config=self.config, backend=backend
        )


@functools.partial(jax.jit, static_argnames="head_rows")
def _merge(
    down: list[jax.Array],
    query_up: list[jax.Array],
    query_norm: jax.Array,
    kv_up: jax.Array,
    norms: list[jax.Array],
    head_rows: int,
) -> tuple[jax.Array, ...]:
    return (
        jnp.concatenate(down),
        (jnp.concatenate(query_up) * query_norm).astype(kv_up.dtype),
        kv_up.reshape(-1, head_rows, kv_up.shape[1]),
        jnp.concatenate(norms),
    )
