"""The attention block on CUDA. One handler runs any consecutive stages, on named buffers."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.errors import KernelUnavailableError
from glm_jax._src.core.model_config import PAGE_SIZE, ModelConfig
from glm_jax._src.ops.attention.block import (
    AttentionStages,
    BlockOutput,
    IndexQueries,
    Prepared,
    Queries,
    project_queries,
)
from glm_jax._src.ops.attention.cache import LayerCache, TokenBatch
from glm_jax._src.ops.attention.rope import turns_per_position
from glm_jax._src.ops.attention.sparse_attention import (
    PREFILL_HEADS,
    partial_results,
    prefill_partial_results,
)
from glm_jax._src.ops.attention.weights import INDEX_KEY_NORM_EPS, AttentionWeights
from glm_jax._src.ops.custom_call import cuda_call
from glm_jax._src.ops.layer_slice import Operand
from glm_jax._src.ops.linear import plain_matrix_cuda, require_bfloat16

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
# Every decode step is this small. Its kernels are short, so the gaps between calls would count.
_MAX_CHAINED_TOKENS = 128
# Above this many, cuBLAS does the chain's BF16 projections.
_MAX_OWN_PROJECTION_TOKENS = 64
_CUBLAS_WORKSPACE_BYTES = 32 << 20

_Shapes = dict[str, jax.ShapeDtypeStruct]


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


def chain(
    x: jax.Array,
    weights: AttentionWeights,
    cache: LayerCache,
    tokens: TokenBatch,
    topk_indices: jax.Array | None,
    config: ModelConfig,
    on_hopper: bool = False,
) -> BlockOutput:
    count, heads, indexes = len(x), weights.kv_up.shape[0], topk_indices is None
    require_bfloat16("attention", x)
    operands, results = _prepare_buffers(weights, cache, tokens, indexes, config)
    results["partials"], results["log_sums"] = partial_results(count, heads, config.index_topk)
    results["values"] = _bfloat16(count, heads * config.v_head_dim)
    if topk_indices is None:
        results |= select_results(config, tokens)
    else:
        operands["topk_indices"] = topk_indices
    operands |= {"x": x, "down": weights.down, "query_up": weights.query_up}
    operands["output"] = weights.output
    if weights.query_gains is not None:
        operands["query_gains"] = weights.query_gains
    results |= _projection_results(config, heads, count, indexes)
    results["partial"] = _bfloat16(*x.shape)
    if count > _MAX_OWN_PROJECTION_TOKENS:
        results["workspace"] = jax.ShapeDtypeStruct((_CUBLAS_WORKSPACE_BYTES,), jnp.uint8)
    stages = f"project prepare{' select' * indexes} attend values output"
    buffers = _run(stages, operands, results, config, tokens, on_hopper)
    return buffers["partial"], _written(cache, buffers), buffers["topk_indices"]


def prepare(
    latent: jax.Array,
    weights: AttentionWeights,
    cache: LayerCache,
    tokens: TokenBatch,
    indexes: bool,
    config: ModelConfig,
) -> Prepared:
    operands, results = _prepare_buffers(weights, cache, tokens, indexes, config)
    queries = project_queries(latent, weights, config, plain_matrix_cuda)
    operands |= {"latent": latent, "queries": queries}
    buffers = _run("prepare", operands, results, config)
    return (
        Queries(buffers["absorbed"], buffers["query_scales"]),
        IndexQueries(buffers["index_queries"], buffers["head_weights"]) if indexes else None,
        _written(cache, buffers),
    )


def select(
    queries: IndexQueries,
    key_pages: Operand,
    tokens: TokenBatch,
    config: ModelConfig,
    on_hopper: bool = False,
) -> jax.Array:
    operands, results = _select_operands(queries, key_pages, tokens), select_results(config, tokens)
    return _run("select", operands, results, config, tokens, on_hopper)["topk_indices"]


def score(
    queries: IndexQueries,
    key_pages: Operand,
    tokens: TokenBatch,
    config: ModelConfig,
    on_hopper: bool = False,
) -> jax.Array:
    """The first half of `select`: scores [T, positions], undefined past each token's own."""
    operands, results = _select_operands(queries, key_pages, tokens), {"scores": all_scores(tokens)}
    return _run("select", operands, results, config, tokens, on_hopper)["scores"]


def attend(
    queries: Queries,
    latents: Operand,
    topk_indices: jax.Array,
    config: ModelConfig,
    target: str = "glm_prefill_attention",
) -> jax.Array:
    assert queries.scales is not None
    shares, count, heads, _ = queries.absorbed.shape
    attended = _bfloat16(shares, count, heads, config.kv_lora_rank)
    return cuda_call(
        target,
        [queries.absorbed, queries.scales, latents, topk_indices],
        [attended, *prefill_partial_results(count, shares * heads, topk_indices.shape[1])],
        scale=np.float32((config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5),
    )[0]


STAGES = AttentionStages(
    prepare, select, attend, PREFILL_HEADS, plain_matrix_cuda, chain, _MAX_CHAINED_TOKENS
)


def _run(
    stages: str,
    operands: Mapping[str, Operand],
    results: _Shapes,
    config: ModelConfig,
    tokens: TokenBatch | None = None,
    on_hopper: bool = False,
) -> dict[str, Any]:
    """Returns every buffer by name, as the stages leave it. `on_hopper` scores on `wgmma`."""
    caches = [name for name in ("latents", "index_keys") if name in operands]
    written = caches if "prepare" in stages else []
    group = tokens.tokens_per_request if tokens else None
    # Only prefill selects in a call of its own. A group of 0 asks for its kernel.
    mixed_group = 0 if stages == "select" else _MIXED_GROUP
    outputs = cuda_call(
        "glm_attention",
        list(operands.values()),
        list(results.values()),
        updates=[list(operands).index(name) for name in written],
        stages=stages,
        buffers=" ".join([*operands, *written, *results]),
        query_rank=np.int32(config.q_lora_rank),
        nope=np.int32(config.qk_nope_head_dim),
        group=np.int32(min(group or mixed_group, _MAX_GROUP)),
        on_hopper=on_hopper,
        eps=np.float32(config.rms_norm_eps),
        index_eps=np.float32(INDEX_KEY_NORM_EPS),
        turns=tuple(turns_per_position(config.qk_rope_head_dim, config.rope_theta)),
    )
    return {**operands, **dict(zip([*written, *results], outputs, strict=True))}


def _written(cache: LayerCache, buffers: Mapping[str, Any]) -> LayerCache:
    return LayerCache(buffers["latents"], buffers.get("index_keys", cache.index_keys))


def _token_operands(tokens: TokenBatch) -> dict[str, Operand]:
    names = ("positions", "slots", "slot_mapping", "page_table")
    return {name: getattr(tokens, name) for name in names}


def _prepare_buffers(
    weights: AttentionWeights,
    cache: LayerCache,
    tokens: TokenBatch,
    indexes: bool,
    config: ModelConfig,
) -> tuple[dict[str, Operand], _Shapes]:
    """All but "latent" and "queries", which the call may make itself."""
    count, heads = len(tokens.positions), weights.kv_up.shape[0]
    check_supported(config, heads)
    require_bfloat16("attention", weights.down)
    if cache.latents.dtype == jnp.float32:
        raise KernelUnavailableError("the attention kernels need a bfloat16 or fp8 cache")
    key_width = config.kv_lora_rank + config.qk_rope_head_dim
    operands = _token_operands(tokens)
    operands |= {"kv_up": weights.kv_up, "norms": weights.norms, "latents": cache.latents}
    results = {
        "absorbed": _bfloat16(count, heads, key_width),
        "query_scales": jax.ShapeDtypeStruct((count,), jnp.float32),
    }
    if indexes:
        assert cache.index_keys is not None
        index_width = config.index_n_heads * config.index_head_dim
        operands["index_keys"] = cache.index_keys
        results["index_queries"] = jax.ShapeDtypeStruct((count, index_width), jnp.uint16)
        results["head_weights"] = jax.ShapeDtypeStruct((count, config.index_n_heads), jnp.float32)
    return operands, results


def _projection_results(config: ModelConfig, heads: int, tokens: int, indexes: bool) -> _Shapes:
    latent_width = config.q_lora_rank + config.kv_lora_rank + config.qk_rope_head_dim
    query_width = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
    # The indexer's rows come last in both matrices, and are read only if it runs.
    if indexes:
        latent_width += config.index_head_dim + config.index_n_heads
        query_width += config.index_n_heads * config.index_head_dim
    return {"latent": _bfloat16(tokens, latent_width), "queries": _bfloat16(tokens, query_width)}


def _select_operands(
    queries: IndexQueries, key_pages: Operand, tokens: TokenBatch
) -> dict[str, Operand]:
    return _token_operands(tokens) | {
        "index_queries": queries.queries,
        "head_weights": queries.head_weights,
        "index_keys": key_pages,
    }


def all_scores(tokens: TokenBatch) -> jax.ShapeDtypeStruct:
    positions = tokens.page_table.shape[1] * PAGE_SIZE
    return jax.ShapeDtypeStruct((len(tokens.positions), positions), jnp.float32)


def select_results(config: ModelConfig, tokens: TokenBatch) -> _Shapes:
    count, positions = all_scores(tokens).shape
    scored = min(count, _SCORED_TOKENS, max(_SCORE_BYTES // (4 * positions), 1))
    return {
        "topk_indices": jax.ShapeDtypeStruct((count, config.index_topk), jnp.int32),
        "scores": jax.ShapeDtypeStruct((scored, positions), jnp.float32),
    }


def _bfloat16(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)
