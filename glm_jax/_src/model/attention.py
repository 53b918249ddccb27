"""The attention block of one layer on one rank."""

import jax
from flax import nnx

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.ops.attention.block import BlockOutput, attention_block
from glm_jax._src.ops.attention.cache import LayerCache, TokenBatch
from glm_jax._src.ops.attention.weights import AttentionWeights
from glm_jax._src.ops.comm.token_split import UNSPLIT, TokenSplit
from glm_jax._src.ops.kernels import Kernels
from glm_jax._src.weights.store import ModuleWeights


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, weights: ModuleWeights) -> None:
        self.config = config
        self.weights = nnx.data(AttentionWeights(**weights))

    def __call__(
        self,
        x: jax.Array,
        cache: LayerCache,
        tokens: TokenBatch,
        topk_indices: jax.Array | None,
        *,
        kernels: Kernels,
        split: TokenSplit = UNSPLIT,
    ) -> BlockOutput:
        """Returns this rank's partial [T, hidden], the updated cache and the top-k indices used.

        `topk_indices` is int32 [T, index_topk]: cache rows, then -1. None runs the indexer.
        `x` holds only this rank's share of the `split` tokens.
        """
        return attention_block(
            kernels.attention, x, self.weights, cache, tokens, topk_indices, self.config, split
        )
