"""Records steps with `jax.profiler`, and reads what the GPU ran."""

import collections
import contextlib
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from glm_jax._src.tools.bench.timing import Launched, time_steps

_STEPS = 8
# XLA builds a graph on a program's second run.
_WARM_UP_STEPS = 3
# A longer pause is the host's, between steps.
_LONGEST_GAP_US = 30


class Launch(NamedTuple):
    """One kernel on a GPU, or one XLA op on a CPU."""

    name: str
    start_us: float
    duration_us: float
    # The stages of the MoE tail that it does, where `profile` has labelled them.
    stages: str = ""

    @classmethod
    def of(cls, event: Any, stages: str = "") -> Self:
        return cls(event.name, event.start_ns / 1e3, event.duration_ns / 1e3, stages)

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us


def recording(folder: Path, *, perfetto: bool = False) -> contextlib.AbstractContextManager[Any]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    return jax.profiler.trace(folder, create_perfetto_trace=perfetto, profiler_options=options)


def newest_trace(folder: Path) -> Path:
    return max(folder.glob("plugins/profile/*/*.xplane.pb"))


def gpu_kernels(planes: Any, device: jax.Device) -> Iterator[Launch]:
    for plane in planes:
        if plane.name == f"/device:GPU:{device.local_hardware_id}":
            streams = (line for line in plane.lines if line.name.startswith("Stream"))
            yield from (Launch.of(event) for line in streams for event in line.events)


def record(run: Callable[[], object]) -> Any:
    """The trace of this process while it calls `run`."""
    with tempfile.TemporaryDirectory() as folder:
        with recording(Path(folder)):
            run()
        return jax.profiler.ProfileData.from_file(str(newest_trace(Path(folder))))


def count_graph_events(trace: Any) -> tuple[int, int]:
    """How often a CUDA graph was launched, and how often XLA had to update one first."""
    names = [event.name for plane in trace.planes for line in plane.lines for event in line.events]
    launches = sum(name.startswith("cuGraphLaunch") for name in names)
    return launches, sum(name.startswith("command_buffer::update") for name in names)


def profile_step(
    launch: Callable[[], Launched],
    read: Callable[[Launched], object],
    devices: Sequence[jax.Device],
    steps: int = _STEPS,
) -> dict[str, Any]:
    """Graphs and time by kernel, per step, with each step launched ahead as the engine does.

    Every process calls it with its GPUs. The updates are those of the rank that had most.
    """

    def run(count: int) -> None:
        time_steps((launch() for _ in range(count)), read)
        jax.block_until_ready(jax.live_arrays())

    run(_WARM_UP_STEPS)
    trace = record(lambda: run(steps))
    launches, updates = count_graph_events(trace)
    if jax.process_count() > 1:
        updates = int(multihost_utils.process_allgather(np.int32(updates)).max())
    kernels = time_by_kernel(list(gpu_kernels(trace.planes, devices[0])), steps)
    return {
        "graphs": launches / steps / len(devices),
        "graph_updates": updates / steps / len(devices),
        "gpu_ms": sum(kernel["ms"] for kernel in kernels),
        "kernels": kernels,
    }


def time_by_kernel(kernels: list[Launch], steps: int) -> list[dict[str, Any]]:
    """Kernels overlap, so each is charged from the end of the one before it to its own end."""
    charges, ended = collections.defaultdict(list), 0.0
    for kernel in sorted(kernels, key=lambda kernel: kernel.end_us):
        since = kernel.start_us if kernel.start_us - ended > _LONGEST_GAP_US else ended
        ours = re.search(r"\bglm::(?:.*?::)*?(\w+)(?=[<(])", kernel.name)
        other = "NCCL" if kernel.name.startswith("nccl") else "XLA and cuBLAS"
        charges[ours[1] if ours else other].append(kernel.end_us - since)
        ended = kernel.end_us
    return [
        {"kernel": name, "launches": len(times) // steps, "ms": sum(times) / steps / 1e3}
        for name, times in sorted(charges.items(), key=lambda item: -sum(item[1]))
    ]
