"""One decoder layer. It starts by closing the sum that the layer before it left open."""

import functools
from typing import NamedTuple

import jax
from flax import nnx

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.model.attention import Attention
from glm_jax._src.model.execution import Execution
from glm_jax._src.model.mlp import DenseMLP, MoE
from glm_jax._src.ops.attention.cache import LayerCache, TokenBatch
from glm_jax._src.ops.moe.output import Partial
from glm_jax._src.weights.source import WeightSource


class Stream(NamedTuple):
    """What passes between layers. The hidden state is `residual` plus all ranks' `partial`."""

    partial: Partial
    residual: jax.Array
    # The cache rows that each token attends to. None tells the next layer to run its indexer.
    topk_indices: jax.Array | None


class LayerOutput(NamedTuple):
    stream: Stream
    cache: LayerCache
    entering_state: jax.Array
    mlp_input: jax.Array


class DecoderLayer(nnx.Module):
    def __init__(
        self, config: ModelConfig, source: WeightSource, *, has_indexer: bool, is_moe: bool
    ) -> None:
        hidden = config.hidden_size
        self.eps = config.rms_norm_eps
        self.attention_norm = nnx.Param(source.vector("input_layernorm.weight", hidden))
        self.attention = Attention(config, source.scope("self_attn"), has_indexer)
        self.mlp_norm = nnx.Param(source.vector("post_attention_layernorm.weight", hidden))
        self.mlp = (MoE if is_moe else DenseMLP)(config, source.scope("mlp"))

    # Under its own `jit`, each kind of layer is traced once rather than once a layer.
    @functools.partial(jax.jit, static_argnames=("execution", "defer"))
    def __call__(
        self,
        stream: Stream,
        cache: LayerCache,
        tokens: TokenBatch,
        *,
        execution: Execution,
        defer: bool,
    ) -> LayerOutput:
        backend = execution.backend
        x, entering = execution.allreduce_norm(
            stream.partial, stream.residual, self.attention_norm[...], self.eps
        )
        with jax.named_scope("attention"):
            attended, cache, topk_indices = self.attention(
                x, cache, tokens, stream.topk_indices, backend=backend
            )
        x, residual = execution.allreduce_norm(attended, entering, self.mlp_norm[...], self.eps)
        partial: Partial
        if isinstance(self.mlp, MoE):
            with jax.named_scope("moe"):
                partial = self.mlp(x, tokens.positions >= 0, defer=defer, backend=backend)
        else:
            with jax.named_scope("dense_mlp"):
                partial = self.mlp(x, backend=backend)
        return LayerOutput(Stream(partial, residual, topk_indices), cache, entering, x)
