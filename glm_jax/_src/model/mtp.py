"""The multi-token prediction layer, which drafts the token after next."""

import jax
import jax.numpy as jnp
from flax import nnx

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.model.execution import Execution
from glm_jax._src.model.layer import DecoderLayer, Stream
from glm_jax._src.ops.attention.cache import LayerCache, TokenBatch
from glm_jax._src.ops.comm.allreduce_norm import rms_norm
from glm_jax._src.ops.linear import linear
from glm_jax._src.weights.source import WeightSource


class MtpLayer(nnx.Module):
    def __init__(self, config: ModelConfig, source: WeightSource) -> None:
        hidden = config.hidden_size
        self.eps = config.rms_norm_eps
        self.embedding_norm = nnx.Param(source.vector("enorm.weight", hidden))
        self.hidden_norm = nnx.Param(source.vector("hnorm.weight", hidden))
        self.projection = nnx.Param(source.matrix("eh_proj", (hidden, 2 * hidden), split=0))
        self.layer = DecoderLayer(config, source, has_indexer=True, is_moe=True)
        self.final_norm = nnx.Param(source.vector("shared_head.norm.weight", hidden))

    @jax.named_scope("mtp")
    def __call__(
        self,
        embedded: jax.Array,
        hidden: jax.Array,
        cache: LayerCache,
        tokens: TokenBatch,
        topk_indices: jax.Array | None,
        execution: Execution,
    ) -> tuple[jax.Array, LayerCache, jax.Array]:
        """Returns the normed state for the head and next draft, the cache and the top-k indices.

        The row at position i pairs `hidden`, the normed state at i, with `embedded`, this rank's
        partial embedding of token i + 1.
        """
        zeros = jnp.zeros_like(hidden)
        embedded = jnp.where(tokens.positions[:, None] == 0, 0, embedded)
        embedded, _ = execution.allreduce_norm(embedded, zeros, self.embedding_norm[...], self.eps)
        pair = jnp.concatenate([embedded, rms_norm(hidden, self.hidden_norm[...], self.eps)], 1)
        # Each rank projects onto its own columns, and the layer's first exchange joins them.
        columns = linear(pair, self.projection[...], backend=execution.backend)
        partial = jax.lax.dynamic_update_slice_in_dim(
            zeros, columns, execution.rank * columns.shape[1], 1
        )
        stream, cache, _, _ = self.layer(
            Stream(partial, zeros, topk_indices),
            cache,
            tokens,
            execution=execution,
            defer=execution.defers(len(hidden)),
        )
        normed, _ = execution.allreduce_norm(
            stream.partial, stream.residual, self.final_norm[...], self.eps
        )
        return normed, cache, stream.topk_indices
