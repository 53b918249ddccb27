"""The tail of every block: MoE finalize, all-reduce, residual add and RMSNorm."""

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.ops.comm.exchange_call import exchange_call
from glm_jax._src.ops.comm.workspace import Workspace, max_deferred_tokens
from glm_jax._src.ops.moe.output import MoEOutput, OperandError, Partial, UnfinalizedMoEOutput

TARGET = "glm_fused_allreduce_rms_norm"
# The scope that either path has in a profile: after a plain tensor, and after an MoE block.
SCOPE = "allreduce_norm"
MOE_SCOPE = "moe_tail"


def fused_allreduce_rms_norm(
    x: Partial,
    residual: jax.Array,
    weight: jax.Array,
    *,
    eps: float = 1e-5,
    axis_name: str | None = None,
    workspace: Workspace | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Sums `x` over the ranks of a `shard_map`, adds the residual, and applies RMSNorm.

    Up to `max_deferred_tokens(workspace)` tokens this is one custom call, which accumulates in
    float32 and gives every rank the same bits. Above that, or with no workspace, it finalizes in
    `jax.numpy` and then does `psum` and the norm.

    Args:
        x: this rank's partial: [tokens, hidden], or a `MoEOutput` that stands for such a tensor.
        residual: [tokens, hidden] of the same type, equal on all ranks.
        weight: [hidden], the norm's weight, in any float type.
        eps: added to the mean square.
        axis_name: the mesh axis to sum over. It defaults to the workspace's, or to a single rank.
        workspace: the memory through which ranks exchange. It takes bfloat16 and float32.

    Returns:
        The normed value and the new residual, both like `residual`.
    """
    partial = x if isinstance(x, MoEOutput) else MoEOutput(x)
    _check_operands(partial, residual, weight)
    if workspace is not None:
        axis_name = workspace._resolve_axis(axis_name)
    with jax.named_scope(MOE_SCOPE if isinstance(x, MoEOutput | UnfinalizedMoEOutput) else SCOPE):
        if workspace is not None and 0 < len(residual) <= max_deferred_tokens(workspace):
            return _fused(partial, residual, weight, eps, workspace)
        total = partial.finalize()
        with jax.named_scope("all_reduce"):
            if axis_name is not None:
                total = jax.lax.psum(total, axis_name)
            if workspace is not None and workspace.is_loopback:
                total *= workspace.ranks
        with jax.named_scope("norm"):
            new_residual = residual + total
            return rms_norm(new_residual, weight, eps), new_residual


def rms_norm(x: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    """RMSNorm over the last axis: computed in float32, rounded once."""
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * scale * weight.astype(jnp.float32)).astype(x.dtype)


def _check_operands(partial: MoEOutput, residual: jax.Array, weight: jax.Array) -> None:
    if residual.ndim != 2 or weight.shape != residual.shape[1:]:
        raise OperandError(
            "expected residual [tokens, hidden] and weight [hidden]; "
            f"got {residual.shape} and {weight.shape}"
        )
    for name, part in (("x", partial.routed), ("shared_output", partial.shared_output)):
        if part is not None and (part.shape, part.dtype) != (residual.shape, residual.dtype):
            raise OperandError(
                f"{name} is {part.dtype}{list(part.shape)}, "
                f"but residual is {residual.dtype}{list(residual.shape)}"
            )


def _fused(
    partial: MoEOutput, residual: jax.Array, weight: jax.Array, eps: float, workspace: Workspace
) -> tuple[jax.Array, jax.Array]:
    dtype, hidden = residual.dtype, residual.shape[1]
    if dtype not in (jnp.bfloat16, jnp.float32):
        raise OperandError(f"the fused call takes bfloat16 or float32, not {dtype}")
    if hidden != workspace.hidden_size:
        raise OperandError(
            f"the hidden size is {hidden}, but the workspace was made for {workspace.hidden_size}"
        )

    def readable(weights: jax.Array) -> jax.Array:
        return weights if weights.dtype == dtype else weights.astype(jnp.float32)

    routed = partial.routed
    operands = [residual, readable(weight)]
    if isinstance(routed, UnfinalizedMoEOutput):
        operands += [
            routed.gemm2_permuted,
            readable(routed.expert_weights),
            routed.expanded_idx_to_permuted_idx,
        ]
    else:
        operands.append(routed)
    if partial.shared_output is not None:
        operands.append(partial.shared_output)
    normed, new_residual = exchange_call(
        workspace,
        TARGET,
        operands,
        result_shapes=[residual.shape] * 2,
        replicated=True,
        unfinalized=isinstance(routed, UnfinalizedMoEOutput),
        has_shared=partial.shared_output is not None,
        routed_scale=np.float32(partial.routed_scaling_factor),
        eps=np.float32(eps),
    )
    return normed, new_residual
