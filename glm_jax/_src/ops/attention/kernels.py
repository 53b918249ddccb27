"""The attention block on CUDA: one custom call, whose kernels overlap one another."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.errors import KernelUnavailableError
from glm_jax._src.core.model_config import PAGE_SIZE, ModelConfig
from glm_jax._src.ops import native
from glm_jax._src.ops.attention.cache import LayerCache, TokenBatch
from glm_jax._src.ops.attention.rope import turns_per_position
from glm_jax._src.ops.attention.sparse_attention import partial_results
from glm_jax._src.ops.attention.weights import INDEX_KEY_NORM_EPS, AttentionWeights
from glm_jax._src.ops.linear import MAX_KERNEL_TOKENS, require_bfloat16

_FIXED_SIZES = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_n_heads": 32,
    "index_head_dim": 128,
}
# Scores are kept for this many tokens at a time, and fewer where that would pass the limit.
_SCORED_TOKENS = 512
_SCORE_BYTES = 1 << 30
# Tokens that share their keys in the indexer, when requests have no fixed number of them.
_MIXED_GROUP = 4
_MAX_GROUP = 8


def check_supported(config: ModelConfig, heads: int) -> None:
    """Raises unless the kernels can run this model with `heads` attention heads on a rank."""

    def require(holds: bool, what: str, value: int) -> None:
        if not holds:
            raise KernelUnavailableError(f"the attention kernels need {what}, not {value}")

    for name, size in _FIXED_SIZES.items():
        require(getattr(config, name) == size, f"{name} = {size}", getattr(config, name))
    for name in ("qk_nope_head_dim", "v_head_dim"):
        size = getattr(config, name)
        require(size % 8 == 0 and size <= 256, f"{name} a multiple of 8 up to 256", size)
    for name, size in (
        ("hidden_size", config.hidden_size),
        ("q_lora_rank", config.q_lora_rank),
    ):
        require(size % 64 == 0, f"{name} a multiple of 64", size)
    require(config.index_topk <= 2048, "index_topk up to 2048", config.index_topk)
    require(heads <= 64, "at most 64 heads a rank", heads)


def scratch_bytes(config: ModelConfig, heads: int, tokens: int, table_pages: int) -> int:
    """The most temporary memory that one block takes for a step of `tokens` tokens."""
    results = [
        *_core_results(config, heads, tokens),
        *_projection_results(config, heads, tokens, indexes=True),
        *_indexer_results(config, tokens, table_pages),
    ]
    return sum(math.prod(result.shape) * result.dtype.itemsize for result in results)


def attention_block(
    x: jax.Array,
    weights: AttentionWeights,
    cache: LayerCache,
    tokens: TokenBatch,
    topk_indices: jax.Array | None,
    config: ModelConfig,
) -> tuple[jax.Array, LayerCache, jax.Array]:
    count, heads = len(x), len(weights.kv_up)
    check_supported(config, heads)
    require_bfloat16("attention", x, weights.down)
    if cache.latents.dtype == jnp.float32:
        raise KernelUnavailableError("the attention kernels need a bfloat16 or fp8 cache")
    indexes = topk_indices is None
    # Few tokens are projected inside the call, so that every kernel overlaps the one before it.
    projects = count <= MAX_KERNEL_TOKENS

    operands = [tokens.positions, tokens.slots, tokens.slot_mapping, tokens.page_table]
    operands += [weights.kv_up, weights.norms, cache.latents]
    results = [_like(cache.latents), *_core_results(config, heads, count)]
    aliases = {len(operands) - 1: 0}
    if projects:
        operands += [x, weights.down, weights.query_up, weights.output]
        results += _projection_results(config, heads, count, indexes)
    else:
        down = x @ weights.down.T
        query_latent = down[:, : config.q_lora_rank]
        operands += [down, query_latent @ weights.query_up.T]
    indexer_at = len(results)
    if topk_indices is None:
        assert cache.index_keys is not None
        aliases[len(operands)] = indexer_at
        operands.append(cache.index_keys)
        table_pages = tokens.page_table.shape[1]
        results += [_like(cache.index_keys), *_indexer_results(config, count, table_pages)]
    else:
        operands.append(topk_indices)

    outputs = native.cuda_call("glm_attention", results, input_output_aliases=aliases)(
        *operands,
        projects=projects,
        indexes=indexes,
        query_rank=np.int32(config.q_lora_rank),
        nope=np.int32(config.qk_nope_head_dim),
        group=np.int32(min(tokens.tokens_per_request or _MIXED_GROUP, _MAX_GROUP)),
        eps=np.float32(config.rms_norm_eps),
        index_eps=np.float32(INDEX_KEY_NORM_EPS),
        turns=turns_per_position(config.qk_rope_head_dim, config.rope_theta),
    )
    cache = cache._replace(latents=outputs[0])
    if topk_indices is None:
        cache, topk_indices = (
            cache._replace(index_keys=outputs[indexer_at]),
            outputs[indexer_at + 1],
        )
    if projects:
        return outputs[indexer_at - 1], cache, topk_indices
    return outputs[1] @ weights.output.T, cache, topk_indices


def _like(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _core_results(config: ModelConfig, heads: int, tokens: int) -> list[jax.ShapeDtypeStruct]:
    """The heads' values, the absorbed queries, their scales, and attention's partial results."""
    key_width = config.kv_lora_rank + config.qk_rope_head_dim
    return [
        jax.ShapeDtypeStruct((tokens, heads * config.v_head_dim), jnp.bfloat16),
        jax.ShapeDtypeStruct((tokens, heads, key_width), jnp.bfloat16),
        jax.ShapeDtypeStruct((tokens,), jnp.float32),
        *partial_results(tokens, heads, config.index_topk),
    ]


def _projection_results(
    config: ModelConfig, heads: int, tokens: int, indexes: bool
) -> list[jax.ShapeDtypeStruct]:
    """The three products. The indexer's rows come last in a matrix, and are read only if needed."""
    down = config.q_lora_rank + config.kv_lora_rank + config.qk_rope_head_dim
    queries = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
    if indexes:
        down += config.index_head_dim + config.index_n_heads
        queries += config.index_n_heads * config.index_head_dim
    widths = (down, queries, config.hidden_size)
    return [jax.ShapeDtypeStruct((tokens, width), jnp.bfloat16) for width in widths]


def _indexer_results(
    config: ModelConfig, tokens: int, table_pages: int
) -> list[jax.ShapeDtypeStruct]:
    """The top-k indices, the indexer's queries, their heads' weights, and one tile of scores."""
    positions = table_pages * PAGE_SIZE
    scored = min(tokens, _SCORED_TOKENS, max(_SCORE_BYTES // (4 * positions), 1))
    return [
        jax.ShapeDtypeStruct((tokens, config.index_topk), jnp.int32),
        jax.ShapeDtypeStruct((tokens, config.index_n_heads * config.index_head_dim), jnp.uint16),
        jax.ShapeDtypeStruct((tokens, config.index_n_heads), jnp.float32),
        jax.ShapeDtypeStruct((scored, positions), jnp.float32),
    ]
