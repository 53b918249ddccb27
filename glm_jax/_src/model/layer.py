"""One decoder layer. It starts by closing the sum that the layer before it left open."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.model.attention import Attention
from glm_jax._src.model.execution import Execution
from glm_jax._src.model.mlp import DenseMLP, MoE
from glm_jax._src.ops.attention.cache import LayerCache, TokenBatch
from glm_jax._src.ops.comm.token_split import TokenSplit
from glm_jax._src.ops.custom_call import INLINE
from glm_jax._src.ops.moe.output import Partial, finalized
from glm_jax._src.weights.description import layer_name
from glm_jax._src.weights.store import ModuleWeights


class Stream(NamedTuple):
    """What passes between layers. The hidden state is `residual` plus all ranks' `partial`."""

    partial: Partial
    residual: jax.Array
    # The cache rows that each token attends to. None tells the next layer to run its indexer.
    topk_indices: jax.Array | None

    def dealt(self, split: TokenSplit) -> "Stream":
        """As layers take it: in the order of `split`, and with only this rank's `residual`."""
        if split.ranks == 1:
            return self
        return Stream(
            split.deal(finalized(self.partial)),
            split.own(split.deal(self.residual)),
            None if self.topk_indices is None else split.deal(self.topk_indices, -1),
        )

    def collected(
        self, split: TokenSplit, states: Sequence[jax.Array] = ()
    ) -> tuple["Stream", tuple[jax.Array, ...]]:
        """Undoes `dealt`, also for `states` that were earlier residuals."""
        if split.ranks == 1:
            return self, tuple(states)
        # All go in one gather, on which every later exchange depends. On CPU each rank picks its
        # own order for independent ones, and XLA's would deadlock with ours.
        together = split.collect(split.gather(jnp.stack([self.residual, *states], 1)))
        residual, *states = jnp.unstack(together, axis=1)
        partial = split.collect(finalized(self.partial))
        topk_indices = jax.tree.map(split.collect, self.topk_indices)
        return Stream(partial, residual, topk_indices), tuple(states)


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
    @functools.partial(jax.jit, static_argnames=("execution", "split", "defer"), inline=INLINE)
    def __call__(
        self,
        stream: Stream,
        cache: LayerCache,
        tokens: TokenBatch,
        *,
        execution: Execution,
        split: TokenSplit,
        defer: bool,
    ) -> LayerOutput:
        """`stream` and `tokens` are dealt out by `split`, and so are the results."""
        kernels = execution.kernels
        x, entering = execution.allreduce_norm(
            stream.partial, stream.residual, self.attention_norm, self.eps, split
        )
        with jax.named_scope("attention"):
            attended, cache, topk_indices = self.attention(
                x, cache, tokens, stream.topk_indices, kernels=kernels, split=split
            )
        x, residual = execution.allreduce_norm(attended, entering, self.mlp_norm, self.eps, split)
        x = split.gather(x)
        partial: Partial
        if isinstance(self.mlp, MoE):
            with jax.named_scope("moe"):
                partial, experts = self.mlp(x, tokens.positions >= 0, defer=defer, kernels=kernels)
        else:
            with jax.named_scope("dense_mlp"):
                partial, experts = self.mlp(x, kernels=kernels), None
        return LayerOutput(Stream(partial, residual, topk_indices), cache, entering, experts)
