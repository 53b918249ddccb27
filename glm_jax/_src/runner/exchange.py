"""Opens the exchange that a stage will use, and says what will run."""

import logging

import jax
from jax.sharding import Mesh

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import KernelUnavailableError
from glm_jax._src.model.execution import Execution
from glm_jax._src.ops.comm.allreduce_norm import max_deferred_tokens
from glm_jax._src.ops.comm.workspace import ReusableWorkspace, Workspace
from glm_jax._src.runner.layout import Layout
from glm_jax._src.weights.placement import AXIS

logger = logging.getLogger(__name__)

_WAITS_ON_DEVICE = "gpu"


def open_workspace(config: EngineConfig, layout: Layout, mesh: Mesh) -> Workspace | None:
    if config.disable_custom_all_reduce:
        return None
    loopback_ranks = layout.ranks if config.single_rank else None
    try:
        return ReusableWorkspace(
            mesh, AXIS, layout.model.hidden_size, loopback_ranks=loopback_ranks
        )
    except KernelUnavailableError as error:
        if config.moe_finalize == "fused":
            raise KernelUnavailableError(f"--moe-finalize fused cannot run: {error}") from None
        logger.warning("XLA's collectives will do the all-reduces: %s", error)
        return None


def after_meeting(numbers: jax.Array, workspace: Workspace | None) -> jax.Array:
    """Returns the int32 `numbers`, by way of a tiny sum where one process drives several GPUs.

    One GPU's kernel may wait for its peers while another's thread still loads a module or builds a
    graph, which can block in the driver. XLA has the threads meet first only in a program that
    holds one of its own collectives.
    """
    if workspace is None or workspace.platform != _WAITS_ON_DEVICE:
        return numbers
    if len(workspace.mesh.local_devices) == 1:
        return numbers
    return numbers + (jax.lax.psum(jax.lax.axis_index(AXIS), AXIS) - sum(range(workspace.ranks)))


def describe(execution: Execution) -> str:
    bound = max_deferred_tokens(execution.workspace)
    if not bound:
        tail = "finalize, all-reduce and norm by XLA"
    elif execution.fuse_finalize:
        tail = f"fused into one custom call up to {bound} tokens"
    else:
        tail = f"unfused: finalize by XLA, then our all-reduce and norm up to {bound} tokens"
    return f"attention and experts: {execution.kernels}; MoE tail: {tail}"
