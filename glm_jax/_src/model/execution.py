"""How a rank computes and talks to its peers. Fixed at trace time."""

import dataclasses

import jax
import jax.numpy as jnp

from glm_jax._src.ops.backend import Backend
from glm_jax._src.ops.comm.all_gather import all_gather
from glm_jax._src.ops.comm.allreduce_norm import fused_allreduce_rms_norm, max_deferred_tokens
from glm_jax._src.ops.comm.workspace import Workspace
from glm_jax._src.ops.moe.output import Partial


@dataclasses.dataclass(frozen=True)
class Execution:
    axis_name: str
    ranks: int
    backend: Backend
    workspace: Workspace | None
    fuse_finalize: bool

    def defers(self, tokens: int) -> bool:
        """Whether a MoE layer may leave its top-k sum to the next norm's custom call."""
        return self.fuse_finalize and tokens <= max_deferred_tokens(self.workspace)

    @property
    def rank(self) -> jax.Array:
        return jax.lax.axis_index(self.axis_name)

    @property
    def is_looped_back(self) -> bool:
        """Whether one device stands in for all ranks, as under `--single-rank`."""
        return jax.lax.axis_size(self.axis_name) < self.ranks

    def allreduce_norm(
        self, partial: Partial, residual: jax.Array, weight: jax.Array, eps: float
    ) -> tuple[jax.Array, jax.Array]:
        with jax.named_scope("allreduce_norm"):
            return fused_allreduce_rms_norm(
                partial,
                residual,
                weight,
                eps=eps,
                axis_name=self.axis_name,
                workspace=self.workspace,
            )

    def gather(self, x: jax.Array) -> jax.Array:
        """Every rank's [T, n], as [T, ranks, n]."""
        parts = all_gather(x, axis_name=self.axis_name, workspace=self.workspace)
        return jnp.broadcast_to(parts, (self.ranks, *x.shape)).swapaxes(0, 1)
