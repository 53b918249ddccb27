"""The dense and the mixture-of-experts block of one layer on one rank."""

import jax
from flax import nnx

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.ops.backend import Backend
from glm_jax._src.ops.linear import gated_mlp, interleave_rows
from glm_jax._src.ops.moe.experts import moe_block
from glm_jax._src.ops.moe.output import MoEOutput
from glm_jax._src.ops.moe.packing import Experts, SharedExpert, pack_experts, pack_shared_expert
from glm_jax._src.ops.moe.router import Router, route
from glm_jax._src.weights.source import WeightSource


class DenseMLP(nnx.Module):
    """The intermediate width is split over the ranks."""

    def __init__(self, config: ModelConfig, source: WeightSource) -> None:
        gate, up, down = _mlp_matrices(source, config.hidden_size, config.intermediate_size)
        self.gate_up = nnx.Param(jax.jit(interleave_rows)(gate, up))
        self.down = nnx.Param(down)

    def __call__(self, x: jax.Array, *, backend: Backend) -> jax.Array:
        """Returns this rank's partial [T, hidden]."""
        return gated_mlp(x, self.gate_up[...], self.down[...], backend=backend)


class MoE(nnx.Module):
    """Every rank has the whole router, and a slice of the width of every expert."""

    def __init__(self, config: ModelConfig, source: WeightSource) -> None:
        hidden, width = config.hidden_size, config.moe_intermediate_size
        count = config.n_routed_experts
        experts = pack_experts(
            source.experts("gate_proj", count, (width, hidden), split=0),
            source.experts("up_proj", count, (width, hidden), split=0),
            source.experts("down_proj", count, (hidden, width), split=1),
        )
        shared = pack_shared_expert(
            *_mlp_matrices(source.scope("shared_experts"), hidden, width * config.n_shared_experts)
        )
        self.config = config
        self.router_weight = nnx.Param(source.matrix("gate", (count, hidden)))
        self.router_bias = nnx.Param(source.vector("gate.e_score_correction_bias", count))
        self.gate_up = nnx.Param(experts.gate_up)
        self.down = nnx.Param(experts.down)
        self.global_scales = nnx.Param(experts.scales)
        self.shared_gate_up = nnx.Param(shared.gate_up)
        self.shared_down = nnx.Param(shared.down)

    def __call__(
        self, x: jax.Array, valid: jax.Array, *, defer: bool, backend: Backend
    ) -> MoEOutput:
        """Returns this rank's partial. With `defer`, its top-k sum is left to the next norm.

        Rows that are not `valid` are padding: they may hold anything, and go to no expert.
        """
        experts = Experts(self.gate_up[...], self.down[...], self.global_scales[...])
        shared = SharedExpert(self.shared_gate_up[...], self.shared_down[...])
        routed, shared_output = moe_block(x, valid, self._router, experts, shared, backend=backend)
        return MoEOutput(
            routed if defer else routed.finalize(), shared_output, self.config.routed_scaling_factor
        )

    def route(
        self, x: jax.Array, valid: jax.Array, backend: Backend
    ) -> tuple[jax.Array, jax.Array]:
        """The experts that a call picks, and their weights."""
        return route(x, valid, self._router, backend=backend)

    @property
    def _router(self) -> Router:
        top_k, normalize = self.config.num_experts_per_tok, self.config.norm_topk_prob
        return Router(self.router_weight[...], self.router_bias[...], top_k, normalize)


def _mlp_matrices(
    source: WeightSource, hidden: int, width: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    return (
        source.matrix("gate_proj", (width, hidden), split=0),
        source.matrix("up_proj", (width, hidden), split=0),
        source.matrix("down_proj", (hidden, width), split=1),
    )
