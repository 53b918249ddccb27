"""The `select` stage with its scores on `wgmma`. Top-k is the portable kernel.

Against an FP8 cache, prefill's queries are rounded to E4M3, with a scale for each head.
"""

import jax

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.ops.attention import kernels as portable
from glm_jax._src.ops.attention.block import IndexQueries
from glm_jax._src.ops.attention.cache import TokenBatch
from glm_jax._src.ops.custom_call import cuda_call
from glm_jax._src.ops.layer_slice import Operand


def select(
    queries: IndexQueries, key_pages: Operand, tokens: TokenBatch, config: ModelConfig
) -> jax.Array:
    if tokens.tokens_per_request is not None:
        return portable.select(queries, key_pages, tokens, config, on_hopper=True)
    results = portable.select_results(config, tokens)
    return _call(queries, key_pages, tokens, results["scores"], results["topk_indices"])


def score(
    queries: IndexQueries, key_pages: Operand, tokens: TokenBatch, config: ModelConfig
) -> jax.Array:
    """The first half of `select`: scores [T, positions], undefined past each token's own."""
    if tokens.tokens_per_request is not None:
        return portable.score(queries, key_pages, tokens, config, on_hopper=True)
    return _call(queries, key_pages, tokens, portable.all_scores(tokens))


def _call(
    queries: IndexQueries, key_pages: Operand, tokens: TokenBatch, *results: jax.ShapeDtypeStruct
) -> jax.Array:
    operands = [*queries, key_pages, tokens.positions, tokens.slots, tokens.page_table]
    return cuda_call("glm_hopper_select", operands, results)[-1]
