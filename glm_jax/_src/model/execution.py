"""How a rank computes and talks to its peers. Fixed at trace time."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from glm_jax._src.core.plan import MAX_UNSPLIT_TOKENS
from glm_jax._src.ops.call_sequence import join_calls
from glm_jax._src.ops.comm.all_gather import all_gather
from glm_jax._src.ops.comm.allreduce_norm import (
    fused_allreduce_rms_norm,
    max_deferred_tokens,
    rms_norm,
)
from glm_jax._src.ops.comm.token_split import UNSPLIT, TokenSplit
from glm_jax._src.ops.comm.workspace import Workspace
from glm_jax._src.ops.kernels import REFERENCE, Kernels
from glm_jax._src.ops.layer_slice import Operand, read_layer
from glm_jax._src.ops.moe.output import Partial, finalized

# The indexer reads a request's keys once for neighbouring tokens, so those stay on one rank.
_MIXED_TILE = 8

Result = TypeVar("Result")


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

    def joined(self, function: Callable[[], Result], tokens: int) -> Result:
        """`function()`. A small step's kernels are short, so there its custom calls overlap."""
        if self.kernels is REFERENCE or tokens > MAX_UNSPLIT_TOKENS:
            return function()
        on_gpu = self.workspace is not None and self.workspace.platform == "gpu"
        return join_calls(function, exchanges=on_gpu)

    def split(self, tokens: int, tokens_per_request: int | None = None) -> TokenSplit:
        """How the ranks divide a step's tokens. In a small step each takes them all."""
        if self.ranks == 1 or tokens <= MAX_UNSPLIT_TOKENS:
            return UNSPLIT
        return TokenSplit(self.axis_name, self.ranks, tokens, tokens_per_request or _MIXED_TILE)

    @property
    def rank(self) -> jax.Array:
        return jax.lax.axis_index(self.axis_name)

    def plays(self, rank: jax.Array) -> jax.Array:
        """Whether this device does the work of `rank`. A lone one stands in for them all."""
        return rank >= 0 if jax.lax.axis_size(self.axis_name) < self.ranks else rank == self.rank

    def allreduce_norm(
        self,
        partial: Partial,
        residual: jax.Array,
        weight: Operand,
        eps: float,
        split: TokenSplit = UNSPLIT,
    ) -> tuple[jax.Array, jax.Array]:
        """The normed sum and the new residual. Like `residual`, they are this rank's share."""
        if split.ranks > 1:
            return _scatter_norm(split, partial, residual, weight, eps)
        fused = len(residual) <= max_deferred_tokens(self.workspace)
        run = _allreduce_norm if fused else _allreduce_norm_by_xla
        return run(self, partial, residual, weight, eps)

    def normed_sum(
        self, partial: Partial, residual: jax.Array, weight: Operand, eps: float
    ) -> jax.Array:
        """For a norm outside the layers, where tokens are in the step's order on every rank."""
        split = self.split(len(residual))
        if split.ranks > 1:
            partial, residual = split.deal(finalized(partial)), split.own(split.deal(residual))
        normed, _ = self.allreduce_norm(partial, residual, weight, eps, split)
        return split.collect(split.gather(normed))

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


@jax.jit(static_argnums=(0, 4))
@jax.named_scope("allreduce_norm")
def _scatter_norm(
    split: TokenSplit, partial: Partial, residual: jax.Array, weight: Operand, eps: float
) -> tuple[jax.Array, jax.Array]:
    """The first half of an all-reduce. The caller gathers what it makes of the result."""
    weight = read_layer(weight, residual)
    residual += split.sum(finalized(partial))
    return rms_norm(residual, weight, eps), residual


# This path has dozens of ops. Under a `jit`, all layers share one lowering of them.
_allreduce_norm_by_xla = jax.jit(_allreduce_norm, static_argnums=(0, 4))
