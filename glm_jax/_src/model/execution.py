"""How a rank computes and talks to its peers. Fixed at trace time."""

import dataclasses

import jax
import jax.numpy as jnp

from glm_jax._src.ops.comm.all_gather import all_gather
from glm_jax._src.ops.comm.allreduce_norm import fused_allreduce_rms_norm, max_deferred_tokens
from glm_jax._src.ops.comm.workspace import Workspace
from glm_jax._src.ops.kernels import Kernels
from glm_jax._src.ops.layer_slice import Operand
from glm_jax._src.ops.moe.output import Partial


@dataclasses.dataclass(frozen=True)
class Execution:
    axis_name: str
    ranks: int
    kernels: Kernels
    # Compared by what a trace sees of it, so that a later engine reuses this one's traces.
    workspace: Workspace | None = dataclasses.field(compare=False, repr=False)
    fuse_finalize: bool
    _workspace_key: tuple[int, bool, str] | None = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        workspace = self.workspace
        key = workspace and (workspace.id, workspace.is_loopback, workspace.platform)
        object.__setattr__(self, "_workspace_key", key)

    def defers(self, tokens: int) -> bool:
        """Whether a MoE layer may leave its top-k sum to the next norm's custom call."""
        return self.fuse_finalize and tokens <= max_deferred_tokens(self.workspace)

    @property
    def rank(self) -> jax.Array:
        return jax.lax.axis_index(self.axis_name)

    def plays(self, rank: jax.Array) -> jax.Array:
        """Whether this device does the work of `rank`. A lone one stands in for them all."""
        return rank >= 0 if jax.lax.axis_size(self.axis_name) < self.ranks else rank == self.rank

    def allreduce_norm(
        self, partial: Partial, residual: jax.Array, weight: Operand, eps: float
    ) -> tuple[jax.Array, jax.Array]:
        fused = len(residual) <= max_deferred_tokens(self.workspace)
        run = _allreduce_norm if fused else _allreduce_norm_by_xla
        return run(self, partial, residual, weight, eps)

    def gather(self, x: jax.Array) -> jax.Array:
        """Every rank's [T, n], as [T, ranks, n]."""
        parts = all_gather(x, axis_name=self.axis_name, workspace=self.workspace)
        return jnp.broadcast_to(parts, (self.ranks, *x.shape)).swapaxes(0, 1)


@jax.named_scope("allreduce_norm")
def _allreduce_norm(
    execution: Execution, partial: Partial, residual: jax.Array, weight: Operand, eps: float
) -> tuple[jax.Array, jax.Array]:
    return fused_allreduce_rms_norm(
        partial,
        residual,
        weight,
        eps=eps,
        axis_name=execution.axis_name,
        workspace=execution.workspace,
    )


# This path has dozens of ops. Under a `jit`, all layers share one lowering of them.
_allreduce_norm_by_xla = jax.jit(_allreduce_norm, static_argnums=(0, 4))
