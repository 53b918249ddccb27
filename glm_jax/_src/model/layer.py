"""One decoder layer. It starts by closing the sum that the layer before it left open."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
from flax import nnx

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.model.attention import Attention
from glm_jax._src.model.execution import Execution
from glm_jax._src.model.mlp import DenseMLP, MoE
from glm_jax._src.ops.attention.cache import LayerCache, TokenBatch
from glm_jax._src.ops.custom_call import INLINE
from glm_jax._src.ops.moe.output import Partial
from glm_jax._src.weights.description import layer_name
from glm_jax._src.weights.store import ModuleWeights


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
    routed_experts: jax.Array | None  # [T, top_k]


class DecoderLayer(nnx.Module):
    def __init__(
        self, config: ModelConfig, weights: Mapping[str, ModuleWeights], number: int
    ) -> None:
        name = layer_name(number)
        is_moe = number == config.num_hidden_layers or config.layer_is_moe[number]
        self.eps = config.rms_norm_eps
        self.attention_norm = nnx.data(weights[name]["attention_norm"])
        self.attention = Attention(config, weights[f"{name}.self_attn"])
        self.mlp_norm = nnx.data(weights[name]["mlp_norm"])
        self.mlp = (MoE if is_moe else DenseMLP)(config, weights[f"{name}.mlp"])

    # Under its own `jit`, each kind of layer is traced once rather than once a layer. Inlined, its
    # custom calls see the layer's place in each stack as a constant.
    @functools.partial(jax.jit, static_argnames=("execution", "defer"), inline=INLINE)
    def __call__(
        self,
        stream: Stream,
        cache: LayerCache,
        tokens: TokenBatch,
        *,
        execution: Execution,
        defer: bool,
    ) -> LayerOutput:
        kernels = execution.kernels
        x, entering = execution.allreduce_norm(
            stream.partial, stream.residual, self.attention_norm, self.eps
        )
        with jax.named_scope("attention"):
            attended, cache, topk_indices = self.attention(
                x, cache, tokens, stream.topk_indices, kernels=kernels
            )
        x, residual = execution.allreduce_norm(attended, entering, self.mlp_norm, self.eps)
        partial: Partial
        if isinstance(self.mlp, MoE):
            with jax.named_scope("moe"):
                partial, experts = self.mlp(x, tokens.positions >= 0, defer=defer, kernels=kernels)
        else:
            with jax.named_scope("dense_mlp"):
                partial, experts = self.mlp(x, kernels=kernels), None
        return LayerOutput(Stream(partial, residual, topk_indices), cache, entering, experts)
