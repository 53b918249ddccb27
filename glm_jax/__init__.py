"""Serve GLM-5.x from JAX on NVIDIA GPUs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from glm_jax._src.core.errors import GlmError
    from glm_jax._src.core.sampling_params import SamplingParams
    from glm_jax._src.core.structured_outputs import StructuredOutputsParams
    from glm_jax._src.llm import LLM
    from glm_jax._src.nn.model import GlmForCausalLM
    from glm_jax._src.ops.comm.allreduce_norm import fused_allreduce_rms_norm
    from glm_jax._src.ops.comm.workspace import Workspace, WorkspaceUnavailable, max_deferred_tokens
    from glm_jax._src.ops.moe.output import MoEOutput, UnfinalizedMoEOutput

__all__ = [
    "LLM",
    "GlmError",
    "GlmForCausalLM",
    "MoEOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "UnfinalizedMoEOutput",
    "Workspace",
    "WorkspaceUnavailable",
    "fused_allreduce_rms_norm",
    "max_deferred_tokens",
]

# Names load on first use: importing jax takes seconds, and `--help` and the scheduler need none.
_MODULE_OF = {
    "LLM": "llm",
    "GlmError": "core.errors",
    "GlmForCausalLM": "nn.model",
    "MoEOutput": "ops.moe.output",
    "SamplingParams": "core.sampling_params",
    "StructuredOutputsParams": "core.structured_outputs",
    "UnfinalizedMoEOutput": "ops.moe.output",
    "Workspace": "ops.comm.workspace",
    "WorkspaceUnavailable": "ops.comm.workspace",
    "fused_allreduce_rms_norm": "ops.comm.allreduce_norm",
    "max_deferred_tokens": "ops.comm.workspace",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"glm_jax._src.{_MODULE_OF[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
