"""The stages of the attention block in `jax.numpy`.

Each has a `jit` of its own, so that all layers share one lowering of it.
"""

import sys

import einops
import jax
import jax.numpy as jnp
from jax import lax

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.ops.attention.block import (
    AttentionStages,
    IndexQueries,
    Prepared,
    Queries,
    product,
    project_queries,
)
from glm_jax._src.ops.attention.cache import LayerCache, TokenBatch, write_rows
from glm_jax._src.ops.attention.indexer import select_rows
from glm_jax._src.ops.attention.rope import rope_angles, rotate
from glm_jax._src.ops.attention.sparse_attention import sparse_attention_reference
from glm_jax._src.ops.attention.weights import INDEX_KEY_NORM_EPS, AttentionWeights
from glm_jax._src.ops.layer_slice import Operand, as_array


@jax.jit(static_argnums=(4, 5))
def prepare(
    down: jax.Array,
    weights: AttentionWeights,
    cache: LayerCache,
    tokens: TokenBatch,
    indexes: bool,
    config: ModelConfig,
) -> Prepared:
    kv_up, norms = as_array(weights.kv_up), as_array(weights.norms)
    count, heads = len(down), len(kv_up)
    latent, nope, rope = config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim

    queries = project_queries(down, weights, config)
    query_latent, down = jnp.split(down.astype(jnp.float32), [config.q_lora_rank], 1)
    key_latent, rotary_key, index_inputs = jnp.split(down, [latent, latent + rope], 1)
    queries *= _inverse_rms(query_latent, config.rms_norm_eps)
    queries, index_queries = jnp.split(queries, [heads * (nope + rope)], 1)
    angles = rope_angles(tokens.positions, rope, config.rope_theta)

    key_latent *= _inverse_rms(key_latent, config.rms_norm_eps) * norms[:latent]
    keys = jnp.concatenate([key_latent, rotate(rotary_key, angles)], 1)
    cache = cache._replace(latents=write_rows(cache.latents, tokens.slot_mapping, keys, latent))

    for_indexer = None
    if indexes:
        assert cache.index_keys is not None
        width = config.index_head_dim
        keys, head_weights = jnp.split(index_inputs, [width], 1)
        gain, bias = norms[latent:].reshape(2, width)
        keys -= keys.mean(-1, keepdims=True)
        keys = rotate(keys * _inverse_rms(keys, INDEX_KEY_NORM_EPS) * gain + bias, angles)
        key_pages = write_rows(cache.index_keys, tokens.slot_mapping, keys, width)
        cache = cache._replace(index_keys=key_pages)
        for_indexer = IndexQueries(
            rotate(index_queries.reshape(count, -1, width), angles), head_weights
        )

    queries = queries.reshape(count, heads, nope + rope)
    absorbed = product("thn,hnc->thc", queries[..., :nope], kv_up[:, :nope])
    rotary = rotate(queries[..., nope:], angles).astype(absorbed.dtype)
    return Queries(jnp.concatenate([absorbed, rotary], -1), None), for_indexer, cache


@jax.jit(static_argnums=3)
def select(
    queries: IndexQueries, key_pages: Operand, tokens: TokenBatch, config: ModelConfig
) -> jax.Array:
    return select_rows(*queries, key_pages, tokens, config.index_topk)


@jax.jit(static_argnums=3)
def attend(
    queries: Queries, latents: Operand, topk_indices: jax.Array, config: ModelConfig
) -> jax.Array:
    attended = sparse_attention_reference(
        einops.rearrange(queries.absorbed, "s t h c -> t (s h) c"),
        latents,
        topk_indices,
        latent_size=config.kv_lora_rank,
        scale=(config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5,
    )
    return einops.rearrange(attended, "t (s h) c -> s t h c", s=len(queries.absorbed))


def _inverse_rms(values: jax.Array, eps: float) -> jax.Array:
    return lax.rsqrt(jnp.square(values).mean(-1, keepdims=True) + eps)


# Gathering and decoding a token's rows costs the same for any number of heads.
STAGES = AttentionStages(prepare, select, attend, head_tile=sys.maxsize)
