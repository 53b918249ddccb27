"""Records steps with `jax.profiler`, and reads what the GPU ran."""

import collections
import contextlib
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax

_STEPS = 4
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
    """Traces on rank 0, and does nothing elsewhere."""
    if jax.process_index() != 0:
        return contextlib.nullcontext()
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


def profile_step(
    launch: Callable[[], object], devices: Sequence[jax.Device]
) -> dict[str, Any] | None:
    """Rank 0's CUDA graphs and time by kernel, a step. Every process calls it with its GPUs."""
    jax.block_until_ready(launch())
    with tempfile.TemporaryDirectory() as folder:
        with recording(Path(folder)):
            jax.block_until_ready([launch() for _ in range(_STEPS)])
        if jax.process_index() != 0:
            return None
        data = jax.profiler.ProfileData.from_file(str(newest_trace(Path(folder))))
    events = (event for plane in data.planes for line in plane.lines for event in line.events)
    graphs = sum(event.name.startswith("cuGraphLaunch") for event in events)
    kernels = list(gpu_kernels(data.planes, devices[0]))
    return {"graphs": graphs / _STEPS / len(devices), "kernels": time_by_kernel(kernels, _STEPS)}


def time_by_kernel(kernels: list[Launch], steps: int) -> list[dict[str, Any]]:
    """Kernels overlap, so each is charged from the end of the one before it to its own end."""
    charges, ended = collections.defaultdict(list), 0.0
    for kernel in sorted(kernels, key=lambda kernel: kernel.end_us):
        since = kernel.start_us if kernel.start_us - ended > _LONGEST_GAP_US else ended
        ours = re.search(r"\bglm::(?:.*?::)*?(\w+)(?=[<(])", kernel.name)
        charges[ours[1] if ours else "XLA and cuBLAS"].append(kernel.end_us - since)
        ended = kernel.end_us
    return [
        {"kernel": name, "launches": len(times) // steps, "ms": sum(times) / steps / 1e3}
        for name, times in sorted(charges.items(), key=lambda item: -sum(item[1]))
    ]
