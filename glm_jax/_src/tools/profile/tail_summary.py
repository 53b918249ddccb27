"""Reads a `jax.profiler` trace of decode steps, and splits it into MoE tails and the rest."""

import collections
import dataclasses
import itertools
import math
import re
import statistics
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from glm_jax._src.core.errors import GlmError
from glm_jax._src.tools.bench.tracing import Launch, gpu_kernels
from glm_jax._src.tools.profile.hlo_schedule import ALL_REDUCE, EXCHANGE, STAGES, Instruction


class TraceError(GlmError, RuntimeError):
    """The profiler's trace does not show the program that ran."""


@dataclasses.dataclass(frozen=True)
class TraceSummary:
    """Times are means. Where kernels overlap, the time counts for the one that started first."""

    kernels_per_step: float
    kernels_per_layer: int
    kernels_per_tail: float
    # By what one kernel does, such as "finalize" or "all-reduce + norm".
    stage_us_per_layer: dict[str, float]
    tail_ms: float
    rest_ms: float
    # The MoE layer of median length, from the end of the tail before it.
    timeline: list[Launch]


def read_launches(path: Path, device: jax.Device, schedule: Sequence[Instruction]) -> list[Launch]:
    """What `device` ran in the .xplane.pb file at `path`, in order, with the tail labelled."""
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    if device.platform == "gpu":
        return label_kernels(sorted(gpu_kernels(planes, device), key=_start), schedule)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
        return sorted(_cpu_ops(planes, device, schedule), key=_start)


def _start(launch: Launch) -> float:
    return launch.start_us


def _cpu_ops(planes: Any, device: jax.Device, schedule: Sequence[Instruction]) -> Iterator[Launch]:
    stages = {instruction.name: instruction.stages for instruction in schedule}
    for line in (line for plane in planes for line in plane.lines):
        for event in line.events:
            if event.name in stages and dict(event.stats).get("device_ordinal") in (
                device.id,
                device.local_hardware_id,
            ):
                yield Launch.of(event, stages[event.name])


def label_kernels(kernels: Sequence[Launch], schedule: Sequence[Instruction]) -> list[Launch]:
    """Matches a GPU's kernels to the instructions that launched them.

    Inside a CUDA graph the trace has only each kernel's symbol, and equal instructions share one
    kernel. So the nth launch in a family of instructions is taken for the family's nth member.
    """
    members = collections.defaultdict(list)
    for instruction in schedule:
        members[instruction.family].append(instruction.stages)
    upcoming = {family: itertools.cycle(stages) for family, stages in members.items()}
    by_symbol = {re.sub(r"\W", "_", each.name): each.family for each in schedule}

    def family_of(symbol: str) -> str:
        if re.search("reduce_?norm", symbol, re.IGNORECASE):
            return EXCHANGE
        is_collective = re.search("all_?reduce", symbol, re.IGNORECASE)
        return by_symbol.get(symbol, ALL_REDUCE if is_collective else "")

    nothing = itertools.repeat("")
    return [
        kernel._replace(stages=next(upcoming.get(family_of(kernel.name), nothing)))
        for kernel in kernels
    ]


def summarize(launches: Sequence[Launch], steps: int, moe_layers: int) -> TraceSummary:
    in_tail = [at for at, launch in enumerate(launches) if launch.stages]
    tails = steps * moe_layers
    if len(in_tail) < tails or len(in_tail) % steps:
        raise TraceError(
            f"the trace holds {len(launches)} kernels, {len(in_tail)} of them in MoE tails, where "
            f"{steps} steps ran {tails} tails. On a GPU the profiler needs CUPTI, and no other "
            "profiler may be attached"
        )
    ends = [0] + [in_tail[round(n * len(in_tail) / tails) - 1] + 1 for n in range(1, tails + 1)]
    # A step's first tail has no tail before it, so what leads up to it is more than a layer.
    layers = [launches[ends[n] : ends[n + 1]] for n in range(tails) if n % moe_layers]
    layers = layers or [launches[: ends[1]]]
    kernels_per_layer = statistics.median_low(len(layer) for layer in layers)
    typical = sorted((layer for layer in layers if len(layer) == kernels_per_layer), key=_busy_us)
    timeline = typical[len(typical) // 2]

    by_stages, charged = collections.defaultdict(list), list(_without_waits(launches))
    for at in in_tail:
        by_stages[launches[at].stages].append(charged[at])
    order = list(STAGES.values())
    in_order = sorted(by_stages.items(), key=lambda item: [*map(order.index, item[0].split(" + "))])
    tail_us = _busy_us([charged[at] for at in in_tail])
    origin = timeline[0].start_us
    return TraceSummary(
        kernels_per_step=len(launches) / steps,
        kernels_per_layer=kernels_per_layer,
        kernels_per_tail=len(in_tail) / tails,
        stage_us_per_layer={stages: _busy_us(each) / tails for stages, each in in_order},
        tail_ms=tail_us / steps / 1e3,
        rest_ms=(_busy_us(launches) - tail_us) / steps / 1e3,
        timeline=[launch._replace(start_us=launch.start_us - origin) for launch in timeline],
    )


def _without_waits(launches: Sequence[Launch]) -> Iterator[Launch]:
    """Each from the end of those before it: a kernel that starts early waits for them."""
    covered = -math.inf
    for launch in launches:
        start, covered = max(covered, launch.start_us), max(covered, launch.end_us)
        yield launch._replace(start_us=start, duration_us=covered - start)


def _busy_us(launches: Sequence[Launch]) -> float:
    return sum(launch.duration_us for launch in _without_waits(launches))
