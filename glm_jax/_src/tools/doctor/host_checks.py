"""The installation, and where each rank runs on its host."""

import os
import platform

import flax
import jax
import numpy as np

from glm_jax._src import distributed
from glm_jax._src.core import host
from glm_jax._src.core.engine_config import GIB, EngineConfig
from glm_jax._src.core.errors import KernelUnavailableError
from glm_jax._src.distributed import affinity, nccl
from glm_jax._src.ops import native
from glm_jax._src.tools.doctor.exchange_checks import from_all_processes
from glm_jax._src.tools.doctor.findings import Finding, Status, caution

_LINE_BYTES = 512


def installation(config: EngineConfig, devices: np.ndarray) -> list[Finding]:
    device = devices.flat[0]
    on_gpu = device.platform == "gpu"
    versions = f"{distributed.versions()}, jax {jax.__version__}, flax {flax.__version__}, "
    if found := nccl.installed():
        versions += f"NCCL {found[1]}, "
    versions += f"Python {platform.python_version()} on {platform.machine()}"
    ranks = f"{devices.size} rank(s) in {jax.process_count()} process(es) on "
    ranks += ("one shared " if config.share_gpu else "") + device.device_kind
    if on_gpu:
        runtime = " ".join(device.client.platform_version.split())
        ranks += f", compute capability {device.compute_capability}, {runtime}"
    findings = [Finding(Status.OK, "versions", versions), Finding(Status.OK, "devices", ranks)]
    try:
        if on_gpu:
            native.require_cuda("a GPU")
        build = "with the CUDA kernels" if native.has_cuda() else "for CPU only"
    except KernelUnavailableError as error:
        advice = "Install glm-jax again, as docs/install.md describes."
        return [*findings, Finding(Status.FAILED, "build", str(error), advice)]
    return [*findings, Finding(Status.OK, "build", build)]


def placement(config: EngineConfig, gpus: list[int]) -> Finding:
    """`gpus` are the ordinals of this process's GPUs."""
    allowed, nodes = os.sched_getaffinity(0), host.numa_nodes()

    def describe(cpus: set[int]) -> str:
        on = ",".join(str(node) for node, own in nodes.items() if own & cpus) or "unknown"
        return f"CPUs {host.format_cpu_list(cpus)} (NUMA node {on})" if cpus else "unknown CPUs"

    near = {gpu: affinity.cpus_near_gpu(gpu) for gpu in gpus}
    line = f"process {jax.process_index()} runs on {describe(allowed)}"
    line += "".join(f", and GPU {gpu} is beside {describe(cpus)}" for gpu, cpus in near.items())
    lines = from_all_processes(
        np.frombuffer(line.encode().ljust(_LINE_BYTES)[:_LINE_BYTES], np.uint8)
    )
    # One process cannot be beside several GPUs, and ranks that share one are not timed.
    strays = len(near) == 1 and not config.share_gpu
    strays = strays and any(cpus and not allowed <= cpus for cpus in near.values())
    memory = host.memory_bytes()
    detail = "; ".join(each.tobytes().decode().rstrip() for each in lines)
    detail += f"; this host offers {memory / GIB:,.0f} GiB"
    advice = (
        "A rank launches more slowly from another socket. Let the job use at least four CPUs "
        "beside each GPU, or bind a lone rank with taskset."
    )
    return caution(not from_all_processes(strays).any(), "placement", detail, advice, memory=memory)
