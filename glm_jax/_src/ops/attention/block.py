"""One rank's attention block: multi-head latent attention over the rows an indexer selects."""

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.ops.attention import indexer, kernels
from glm_jax._src.ops.attention.cache import LayerCache, TokenBatch, write_rows
from glm_jax._src.ops.attention.rope import rope_angles, rotate
from glm_jax._src.ops.attention.sparse_attention import sparse_attention
from glm_jax._src.ops.attention.weights import INDEX_KEY_NORM_EPS, AttentionWeights
from glm_jax._src.ops.backend import Backend


def attention_block(
    x: jax.Array,
    weights: AttentionWeights,
    cache: LayerCache,
    tokens: TokenBatch,
    topk_indices: jax.Array | None,
    *,
    config: ModelConfig,
    backend: Backend,
) -> tuple[jax.Array, LayerCache, jax.Array]:
    """Caches the tokens and attends. Returns this rank's partial, the cache and the top-k indices.

    Without `topk_indices` the layer's indexer makes them. With them, the indexer does not run.
    """
    if topk_indices is None and cache.index_keys is None:
        raise ValueError("a layer without an indexer needs an earlier layer's top-k indices")
    run = kernels.attention_block if backend is Backend.CUDA else _reference
    return run(x, weights, cache, tokens, topk_indices, config)


def _reference(
    x: jax.Array,
    weights: AttentionWeights,
    cache: LayerCache,
    tokens: TokenBatch,
    topk_indices: jax.Array | None,
    config: ModelConfig,
) -> tuple[jax.Array, LayerCache, jax.Array]:
    count, heads = len(x), len(weights.kv_up)
    latent, nope, rope = config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim

    def product(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.einsum(spec, left.astype(x.dtype), right, precision=lax.Precision.HIGHEST)

    def inverse_rms(values: jax.Array, eps: float) -> jax.Array:
        return lax.rsqrt(jnp.square(values).mean(-1, keepdims=True) + eps)

    down = product("tk,nk->tn", x, weights.down).astype(jnp.float32)
    query_latent, down = jnp.split(down, [config.q_lora_rank], 1)
    key_latent, rotary_key, index_inputs = jnp.split(down, [latent, latent + rope], 1)
    queries = product("tk,nk->tn", query_latent, weights.query_up)
    queries *= inverse_rms(query_latent, config.rms_norm_eps)
    queries, index_queries = jnp.split(queries, [heads * (nope + rope)], 1)
    angles = rope_angles(tokens.positions, rope, config.rope_theta)

    key_latent *= inverse_rms(key_latent, config.rms_norm_eps) * weights.norms[:latent]
    keys = jnp.concatenate([key_latent, rotate(rotary_key, angles)], 1)
    cache = cache._replace(latents=write_rows(cache.latents, tokens.slot_mapping, keys, latent))

    if topk_indices is None:
        assert cache.index_keys is not None
        width = config.index_head_dim
        keys, head_weights = jnp.split(index_inputs, [width], 1)
        gain, bias = weights.norms[latent:].reshape(2, width)
        keys -= keys.mean(-1, keepdims=True)
        keys = rotate(keys * inverse_rms(keys, INDEX_KEY_NORM_EPS) * gain + bias, angles)
        key_pages = write_rows(cache.index_keys, tokens.slot_mapping, keys, width)
        cache = cache._replace(index_keys=key_pages)
        index_queries = rotate(index_queries.reshape(count, -1, width), angles)
        topk_indices = indexer.select_rows(
            index_queries, head_weights, key_pages, tokens, config.index_topk
        )

    queries = queries.reshape(count, heads, nope + rope)
    absorbed = product("thn,hnc->thc", queries[..., :nope], weights.kv_up[:, :nope])
    rotary = rotate(queries[..., nope:], angles).astype(x.dtype)
    attended = sparse_attention(
        jnp.concatenate([absorbed, rotary], -1),
        cache.latents,
        topk_indices,
        latent_size=latent,
        scale=(nope + rope) ** -0.5,
        backend=Backend.REFERENCE,
    )
    values = product("thc,hvc->thv", attended, weights.kv_up[:, nope:])
    return product("tk,nk->tn", values.reshape(count, -1), weights.output), cache, topk_indices
