"""The dense and the mixture-of-experts block of one layer on one rank."""

import jax
from flax import nnx

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.ops.kernels import Kernels
from glm_jax._src.ops.moe.output import MoEOutput, UnfinalizedMoEOutput
from glm_jax._src.ops.moe.packing import Experts, SharedExpert
from glm_jax._src.ops.moe.router import Router
from glm_jax._src.weights.store import ModuleWeights

# Under a `jit`, all layers share one lowering of it.
_finalize = jax.jit(UnfinalizedMoEOutput.finalize)


class DenseMLP(nnx.Module):
    def __init__(self, config: ModelConfig, weights: ModuleWeights) -> None:
        self.gate_up = nnx.data(weights["mlp_gate_up"])
        self.down = nnx.data(weights["mlp_down"])

    def __call__(self, x: jax.Array, *, kernels: Kernels) -> jax.Array:
        """Returns this rank's partial [T, hidden]."""
        return kernels.gated_mlp(x, self.gate_up, self.down)


class MoE(nnx.Module):
    def __init__(self, config: ModelConfig, weights: ModuleWeights) -> None:
        self.config = config
        self.router_weight = nnx.data(weights["router_weight"])
        self.router_bias = nnx.data(weights["router_bias"])
        self.experts = nnx.data(Experts._make(weights[f"expert_{f}"] for f in Experts._fields))
        self.shared = nnx.data(SharedExpert(weights["shared_gate_up"], weights["shared_down"]))

    def __call__(
        self, x: jax.Array, valid: jax.Array, *, defer: bool, kernels: Kernels
    ) -> tuple[MoEOutput, jax.Array]:
        """Returns this rank's partial, and the experts that each row picked.

        With `defer`, the top-k sum is left to the next norm. Rows that are not `valid` are padding:
        they may hold anything, and go to no expert.
        """
        routed, shared, ids = kernels.moe_block(x, valid, self.router, self.experts, self.shared)
        scale = self.config.routed_scaling_factor
        return MoEOutput(routed if defer else _finalize(routed), shared, scale), ids

    @property
    def router(self) -> Router:
        top_k, normalize = self.config.num_experts_per_tok, self.config.norm_topk_prob
        return Router(self.router_weight, self.router_bias, top_k, normalize)
