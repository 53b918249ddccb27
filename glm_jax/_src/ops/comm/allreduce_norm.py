"""The tail of every block: MoE finalize, all-reduce, residual add and RMSNorm."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching

from glm_jax._src.ops.comm.exchange_call import (
    exchange_call,
    on_each_device,
    tracks_varying,
    varying_axes,
)
from glm_jax._src.ops.comm.workspace import Workspace, max_deferred_tokens
from glm_jax._src.ops.layer_slice import Operand, as_array
from glm_jax._src.ops.moe.output import MoEOutput, OperandError, Partial, UnfinalizedMoEOutput

TARGET = "glm_fused_allreduce_rms_norm"
# The scope that either path has in a profile: after a plain tensor, and after an MoE block.
SCOPE = "allreduce_norm"
MOE_SCOPE = "moe_tail"


def fused_allreduce_rms_norm(
    x: Partial,
    residual: jax.Array,
    weight: Operand,
    *,
    eps: float = 1e-5,
    axis_name: str | tuple[()] | None = None,
    workspace: Workspace | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Sums `x` over the ranks of a `shard_map`, adds the residual, and applies RMSNorm.

    Up to `max_deferred_tokens(workspace)` tokens this is one custom call, which accumulates in
    float32 and gives every rank the same bits. Above that, or with no workspace, it finalizes in
    `jax.numpy` and then does `psum` and the norm. Derivatives and `vmap` work at every size.

    Args:
        x: this rank's partial: [..., hidden], or a `MoEOutput` that stands for such a tensor.
        residual: of the same shape, equal on all ranks. It has the type of `x`, or float32.
        weight: [hidden], the norm's weight, in any float type.
        eps: added to the mean square.
        axis_name: the mesh axis to sum over, or `()` for none. It defaults to the workspace's, or
            to a single rank.
        workspace: the memory through which ranks exchange.

    Returns:
        The normed value, in the type of `x`, and the new residual.
    """
    partial = x if isinstance(x, MoEOutput) else MoEOutput(x)
    _check_operands(partial, residual, weight)
    if workspace is not None:
        axis_name = workspace._resolve_axis(axis_name)
    elif axis_name is None:
        _warn_if_ranks_differ(partial, residual)
    call = _Call(eps, axis_name, workspace, partial.routed_scaling_factor)
    with jax.named_scope(MOE_SCOPE if isinstance(x, MoEOutput | UnfinalizedMoEOutput) else SCOPE):
        return call(partial, residual, weight)


def rms_norm(x: jax.Array, weight: Operand, eps: float) -> jax.Array:
    """RMSNorm over the last axis: computed in float32, rounded once."""
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * scale * as_array(weight).astype(jnp.float32)).astype(x.dtype)


def _check_operands(partial: MoEOutput, residual: jax.Array, weight: Operand) -> None:
    if residual.ndim == 0 or weight.shape != residual.shape[-1:]:
        raise OperandError(
            "expected residual [..., hidden] and weight [hidden]; "
            f"got {residual.shape} and {weight.shape}"
        )
    dtype = partial.routed.dtype
    keeps_float32 = residual.dtype == jnp.float32 and dtype in (jnp.bfloat16, jnp.float16)
    expected = (residual.shape, dtype if keeps_float32 else residual.dtype)
    for name, part in (("x", partial.routed), ("shared_output", partial.shared_output)):
        if part is not None and (part.shape, part.dtype) != expected:
            raise OperandError(
                f"{name} is {part.dtype}{list(part.shape)}, but "
                + (f"x is {dtype} and " if name != "x" else "")
                + f"residual is {residual.dtype}{list(residual.shape)}"
            )


def _warn_if_ranks_differ(partial: MoEOutput, residual: jax.Array) -> None:
    """A partial that may differ between ranks where the residual does not is owed a sum."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = [name for name in mesh.manual_axes if mesh.shape[name] > 1]
    if axes and tracks_varying(axes[0]):
        differs = frozenset().union(*map(varying_axes, jax.tree.leaves(partial)))
        axes = [name for name in axes if name in differs - varying_axes(residual)]
    if axes:
        warnings.warn(
            f"fused_allreduce_rms_norm sums over no ranks, inside a shard_map over {axes}. Give "
            "axis_name the axis to sum over, or () if x is already whole",
            stacklevel=3,
        )


@dataclasses.dataclass(frozen=True)
class _Call:
    """The static part of one call: its two paths, and the `Rules` of the fused one."""

    eps: float
    axis_name: str | tuple[()] | None
    workspace: Workspace | None
    routed_scale: float

    def __call__(
        self, partial: MoEOutput, residual: jax.Array, weight: Operand
    ) -> tuple[jax.Array, jax.Array]:
        tokens = math.prod(residual.shape[:-1])
        fits = 0 < tokens <= max_deferred_tokens(self.workspace)
        if fits and residual.dtype in (jnp.bfloat16, jnp.float16, jnp.float32):
            return self._fused(partial, residual, weight)
        return self._plain(partial, residual, weight)

    def _plain(
        self, partial: MoEOutput, residual: jax.Array, weight: Operand
    ) -> tuple[jax.Array, jax.Array]:
        total = self._sum_over_ranks(partial)
        with jax.named_scope("norm"):
            new_residual = residual + total
            return rms_norm(new_residual, weight, self.eps).astype(total.dtype), new_residual

    def _sum_over_ranks(self, partial: MoEOutput) -> jax.Array:
        total = partial.finalize()
        with jax.named_scope("all_reduce"):
            if self.axis_name:
                total = jax.lax.psum(total, self.axis_name)
            if self.workspace is not None and self.workspace.is_loopback:
                total *= self.workspace.ranks
        return total

    def _fused(
        self, partial: MoEOutput, residual: jax.Array, weight: Operand
    ) -> tuple[jax.Array, jax.Array]:
        workspace, hidden = self.workspace, residual.shape[-1]
        assert workspace is not None
        if hidden != workspace.hidden_size:
            raise OperandError(
                f"the hidden size is {hidden}, but the workspace was made for "
                f"{workspace.hidden_size}"
            )
        # The kernel takes BF16 or float32 throughout. Anything else goes through it in float32.
        dtype = jnp.bfloat16 if residual.dtype == jnp.bfloat16 else jnp.float32

        def rows(x: jax.Array) -> jax.Array:
            return x.reshape(-1, x.shape[-1]).astype(dtype)

        def readable(weights: Operand) -> Any:
            if weights.dtype in (dtype, jnp.float32):
                return weights
            return as_array(weights).astype(jnp.float32)

        routed, shared = partial.routed, partial.shared_output
        operands = [rows(residual), readable(weight)]
        if unfinalized := isinstance(routed, UnfinalizedMoEOutput):
            routes = routed.expanded_idx_to_permuted_idx
            routes = routes.reshape(len(operands[0]), routes.shape[-1])
            route_weights = readable(routed.expert_weights).reshape(routes.shape)
            operands += [routed.gemm2_permuted.astype(dtype), route_weights, routes]
        else:
            operands.append(rows(routed))
        if shared is not None:
            operands.append(rows(shared))

        def launch(*operands: jax.Array) -> Sequence[jax.Array]:
            return exchange_call(
                workspace,
                TARGET,
                operands,
                result_shapes=[operands[0].shape] * 2,
                replicated=True,
                rules=self,
                unfinalized=unfinalized,
                has_shared=shared is not None,
                routed_scale=np.float32(self.routed_scale),
                eps=np.float32(self.eps),
            )

        by_token = [True, False, not unfinalized] + [True] * (len(operands) - 3)
        normed, new_residual = on_each_device(workspace, launch, operands, by_token)
        return (
            normed.reshape(residual.shape).astype(routed.dtype),
            new_residual.reshape(residual.shape).astype(residual.dtype),
        )

    def _arguments(self, operands: Sequence[jax.Array]) -> tuple[MoEOutput, jax.Array, jax.Array]:
        """The kernel's operands, as the arguments of a call."""
        residual, weight, *rest = operands
        routed, shared = (rest[0], rest[1:]) if len(rest) < 3 else (None, rest[3:])
        partial = MoEOutput(
            UnfinalizedMoEOutput(*rest[:3]) if routed is None else routed,
            shared[0] if shared else None,
            self.routed_scale,
        )
        return partial, residual, weight

    def tangents(
        self,
        operands: Sequence[jax.Array],
        tangents: Sequence[jax.Array],
        results: Sequence[jax.Array],
    ) -> list[jax.Array]:
        """Those of the plain path, with the norm taken at the residual that the kernel gave."""
        partial, _, weight = self._arguments(operands)
        d_partial, d_residual, d_weight = self._arguments(tangents)
        _, d_total = jax.jvp(self._sum_over_ranks, (partial,), (d_partial,))
        d_sum = _varying_like(d_residual + d_total, results[1])
        _, d_normed = jax.jvp(
            lambda x, weight: rms_norm(x, weight, self.eps), (results[1], weight), (d_sum, d_weight)
        )
        return [_varying_like(d_normed, results[0]), d_sum]

    def batched(
        self, operands: Sequence[jax.Array], axes: Sequence[int | None]
    ) -> tuple[jax.Array, jax.Array]:
        """One call on all the batch's tokens."""
        if axes[1] is not None:  # The kernel reads one norm weight.
            return jax.vmap(lambda *xs: self._plain(*self._arguments(xs)), tuple(axes))(*operands)
        size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
        stacked = [batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes)]
        partial, residual, _ = self._arguments(stacked)
        if isinstance(routed := partial.routed, UnfinalizedMoEOutput):
            rows, routes = operands[2], routed.expanded_idx_to_permuted_idx
            if axes[2] is not None:  # Each member's rows follow those of the one before.
                count = routed.gemm2_permuted.shape[1]
                rows = routed.gemm2_permuted.reshape(size * count, residual.shape[-1])
                first = count * jnp.arange(size, dtype=jnp.int32)[:, None, None]
                routes = jnp.where((routes >= 0) & (routes < count), first + routes, -1)
            routed = UnfinalizedMoEOutput(rows, routed.expert_weights, routes)
        return self(dataclasses.replace(partial, routed=routed), residual, operands[1])


def _varying_like(tangent: jax.Array, result: jax.Array) -> jax.Array:
    """A tangent must have its result's type. The residual and weight are equal on all ranks, even
    where their type does not say so."""
    if extra := varying_axes(tangent) - varying_axes(result):
        tangent = jax.lax.pmean(tangent, tuple(sorted(extra)))
    if missing := varying_axes(result) - varying_axes(tangent):
        tangent = jax.lax.pcast(tangent, tuple(sorted(missing)), to="varying")
    return tangent
