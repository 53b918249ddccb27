"""All-gather through the workspace, so that a decode step needs no collective of XLA's."""

import jax
import jax.numpy as jnp

from glm_jax._src.ops.comm.exchange_call import exchange_call
from glm_jax._src.ops.comm.workspace import Workspace
from glm_jax._src.ops.moe.output import OperandError

TARGET = "glm_all_gather"


def all_gather(
    x: jax.Array, *, axis_name: str | None = None, workspace: Workspace | None = None
) -> jax.Array:
    """Every rank's `x`, bit for bit, stacked on a new first axis in rank order.

    With a workspace, `x` may have any shape and any 32-bit type. If a rank is missing, the result
    has all bits set, which reads as NaN or -1, and `workspace.check()` raises.
    """
    if workspace is None:
        return x[None] if axis_name is None else jax.lax.all_gather(x, axis_name)
    workspace._resolve_axis(axis_name)
    if x.dtype.itemsize != 4:
        raise OperandError(f"all_gather through a workspace takes 32-bit types, not {x.dtype}")
    if workspace.ranks == 1 or x.size == 0:
        return jnp.broadcast_to(x, (workspace.ranks, *x.shape))
    (gathered,) = exchange_call(
        workspace,
        TARGET,
        [x],
        result_shapes=[(workspace.ranks, *x.shape)],
        replicated=False,
    )
    return gathered
