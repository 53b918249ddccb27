"""What XLA is told: as flags where we start jax, and with each program, for a caller's process."""

import importlib.metadata
import importlib.resources
import mmap
import os
import re
from pathlib import Path
from typing import Any, Literal

# What goes into CUDA graphs. XLA's collectives stay out by default: inside, they can hang.
Graphs = Literal["default", "none", "with collectives"]
_GRAPH_CONTENTS = {
    "none": "",
    "with collectives": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,"
    "DYNAMIC_SLICE_FUSION,COLLECTIVES",
}

_JAXLIB = tuple(map(int, re.findall(r"\d+", importlib.metadata.version("jaxlib"))[:3]))

_GPU_OPTIONS: dict[str, Any] = {
    # A step is one CUDA graph, however small, and also while it is being profiled.
    "xla_gpu_graph_min_graph_size": 1,
    "xla_enable_command_buffers_during_profiling": True,
    # Ranks repeat some work and must get the same bits, so no timing may pick their algorithms.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_shard_autotuning": False,
    # cuBLAS reads a layer's weights where they lie in their stack. jax 0.10 fails to compile that.
    "xla_gpu_enable_dynamic_slice_fusion": _JAXLIB >= (0, 11, 2),
}
# This pass counts a stack anew for each layer that writes to it, and tries in vain to make room.
_OWN_PROGRAM_OPTIONS = {"xla_disable_hlo_passes": "rematerialization"}
# XLA takes these as flags alone.
_CPU_FLAGS = {
    # On CPU a step is hundreds of small loops. These emitters compile them in half the time.
    "xla_backend_extra_options": "xla_cpu_disable_new_fusion_emitters=1,"
    "xla_cpu_disable_loop_unrolling=1,xla_cpu_disable_slp_vectorizer=1",
    # Virtual devices share a few cores, and one can be minutes late without being stuck.
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": 300,
    "xla_cpu_collective_call_terminate_timeout_seconds": 600,
}
# In newer jax, XLA's own kernel does small sums between processes, where ranks can deadlock.
_CROSS_PROCESS_KERNEL = "xla_gpu_unsupported_use_cross_host_one_shot_kernel"


def set_xla_flags(*, between_processes: bool = False) -> None:
    """For a process in which jax has yet to start. Whatever the user has set stays."""
    flags, settings = os.environ.get("XLA_FLAGS", ""), _GPU_OPTIONS | _CPU_FLAGS
    if between_processes and _xla_knows(_CROSS_PROCESS_KERNEL):
        settings[_CROSS_PROCESS_KERNEL] = ""  # The collectives that may use it.
    ours = [_flag(name, value) for name, value in settings.items() if f"--{name}" not in flags]
    os.environ["XLA_FLAGS"] = " ".join([*ours, flags]).strip()


def compiler_options(platform: str, graphs: Graphs = "default") -> dict[str, Any]:
    """The settings for one program, but for those that the user's flags set otherwise."""
    if platform != "gpu":
        # Higher levels cost seconds of compiling for a few percent of a step.
        return {"xla_backend_optimization_level": 1}
    flags = os.environ.get("XLA_FLAGS", "")
    options = {
        name: value
        for name, value in (_GPU_OPTIONS | _OWN_PROGRAM_OPTIONS).items()
        if f"--{name}" not in flags or _flag(name, value) in flags.split()
    }
    if graphs != "default":
        options["xla_gpu_enable_command_buffer"] = _GRAPH_CONTENTS[graphs]
    return options


def _xla_knows(flag: str) -> bool:
    """XLA aborts on an unknown flag, and cannot be asked before it has read them."""
    library = Path(str(importlib.resources.files("jaxlib")), "libjax_common.so")
    if not library.exists():
        return False
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
        return code.find(flag.encode() + b"\0") >= 0


def _flag(name: str, value: Any) -> str:
    return f"--{name}={str(value).lower() if isinstance(value, bool) else value}"
