"""The multi-token prediction layer, which drafts the token after next."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.model.execution import Execution
from glm_jax._src.model.layer import DecoderLayer, Stream
from glm_jax._src.ops.attention.cache import LayerCache, TokenBatch
from glm_jax._src.ops.comm.allreduce_norm import rms_norm
from glm_jax._src.weights.description import layer_name
from glm_jax._src.weights.store import ModuleWeights


class MtpLayer(nnx.Module):
    def __init__(self, config: ModelConfig, weights: Mapping[str, ModuleWeights]) -> None:
        own = weights[layer_name(config.num_hidden_layers)]
        self.eps = config.rms_norm_eps
        self.embedding_norm = nnx.data(own["enorm"])
        self.hidden_norm = nnx.data(own["hnorm"])
        self.projection = nnx.data(own["eh_proj"])
        self.layer = DecoderLayer(config, weights, config.num_hidden_layers)
        self.final_norm = nnx.data(own["shared_head_norm"])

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
        embedded = execution.normed_sum(embedded, zeros, self.embedding_norm, self.eps)
        pair = jnp.concatenate([embedded, rms_norm(hidden, self.hidden_norm, self.eps)], 1)
        # Each rank projects onto its own columns, and the layer's first exchange joins them.
        columns = execution.kernels.linear(pair, self.projection)
        partial = jax.lax.dynamic_update_slice_in_dim(
            zeros, columns, execution.rank * columns.shape[1], 1
        )
        split = execution.split(len(hidden), tokens.tokens_per_request)
        run_layer = functools.partial(
            self.layer.__call__,
            Stream(partial, zeros, topk_indices).dealt(split),
            cache,
            tokens.dealt(split),
            execution=execution,
            split=split,
            defer=execution.defers(len(hidden)),
        )
        stream, cache, _, _ = execution.joined(run_layer, len(hidden))
        stream, _ = stream.collected(split)
        normed = execution.normed_sum(stream.partial, stream.residual, self.final_norm, self.eps)
        return normed, cache, stream.topk_indices
