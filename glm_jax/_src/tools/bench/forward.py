"""`glm-jax bench forward`: the decode step, beside the time that its bytes alone would take."""

import dataclasses
import functools
import logging
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from glm_jax._src import distributed
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.runner.buckets import decode_bucket
from glm_jax._src.runner.runner import Runner
from glm_jax._src.tools.bench.bandwidth import read_bandwidth
from glm_jax._src.tools.bench.floor import step_bytes
from glm_jax._src.tools.bench.probes import count_experts, stop_at_logits
from glm_jax._src.tools.bench.report import format_table, write_report
from glm_jax._src.tools.bench.tracing import profile_step
from glm_jax._src.tools.bench.workload import GROWTH, VERIFIED_TOKENS, Workload, verify_bucket

logger = logging.getLogger(__name__)


class Point(NamedTuple):
    requests: int
    context: int


POINTS = (
    Point(1, 25_000),
    Point(3, 25_000),
    Point(7, 25_000),
    Point(3, 94_000),
    Point(2, 142_000),
    Point(32, 8_000),
)
# At its power limit a GPU's clock swings about once a second, so the longest run lasts that long.
_STEPS, _RUNS = 48, 3
_LAUNCHES = 15


def run(config: EngineConfig, *, processes: bool, json_path: Path | None = None) -> None:
    if config.kv_cache_dtype == "auto" and config.dtype != "float32":
        config = dataclasses.replace(config, kv_cache_dtype="fp8")
    with distributed.start(config, processes=processes, make_runner=lazy_runner) as group:
        rows, bandwidth = group.call(measure)
        # Last, since a profiler that has once been attached can slow later launches.
        on_gpu = group.runner.platform == "gpu"
        profiles = [group.call(break_down, row, bandwidth) for row in rows if on_gpu]
        for row, profile in zip(rows, profiles):
            row["gpu_ms"] = profile["gpu_ms"]
        print(format_table(rows))
        for profile in profiles:
            print(
                "\n{requests} x {context:,} tokens, in {graphs:g} CUDA graph(s) with "
                "{graph_updates:g} update(s) per step".format(**profile)
            )
            print(format_table(profile["kernels"]))
        warn_if_shared(config)
        extra = {"read_bytes_per_second": bandwidth, "profiles": profiles}
        write_report(json_path, rows, **extra, **describe_ranks(config))


lazy_runner = functools.partial(Runner, warm_up=False)


def measure(runner: Runner, points: Sequence[Point] = POINTS) -> tuple[list[dict[str, Any]], float]:
    """Returns a row a point, and the bandwidth behind their floors."""
    points = points_that_fit(runner, points)
    counts = sorted({point.requests for point in points})
    widest = verify_bucket(counts[-1])
    drafting = runner.sizes.num_speculative_tokens == VERIFIED_TOKENS - 1
    runner.compile(
        [(verify_bucket(count), stop_at_logits) for count in counts]
        + [(decode_bucket(count, runner.sizes), None) for count in counts if drafting]
        + [(widest, count_experts)]
    )
    bandwidth = read_bandwidth(2**30 if runner.platform == "gpu" else 2**26)
    steps = _STEPS if runner.platform == "gpu" and not runner.config.share_gpu else 2
    rows = []
    for point in points:
        workload = Workload(runner, *point)
        experts = workload.distinct_experts(widest) or 0.0
        row = {
            **point._asdict(),
            "ms": 1e3 * statistics.median(workload.time_forward(steps) for _ in range(_RUNS)),
            "gpu_ms": None,
            "launch_ms": 1e3 * workload.time_launch(min(steps, _LAUNCHES)),
            "arguments": workload.forward_program().num_arguments,
            "floor_ms": 1e3 * sum(step_bytes(runner.layout, *point, experts).values()) / bandwidth,
            "distinct_experts": experts,
        }
        if drafting:
            seconds = statistics.median(workload.time_iteration(steps) for _ in range(_RUNS))
            row["iteration_ms"] = 1e3 * seconds
            row["iteration_distinct_experts"] = workload.distinct_experts(widest, decoding=True)
        if 0 < experts < 0.9 * uniform_distinct_experts(runner.model_config, point.requests):
            logger.warning("routing at %s is far from uniform, which flatters the time", point)
        rows.append(row)
    return rows, bandwidth


def break_down(runner: Runner, row: dict[str, Any], bandwidth: float) -> dict[str, Any]:
    """Where the time of one row of `measure` goes, and where its bytes do."""
    point = Point(row["requests"], row["context"])
    workload, devices = Workload(runner, *point), runner.local_stages[-1].mesh.local_devices
    workload.admit()
    forward, iteration = profile_step(workload.forward, workload.read, devices), None
    if "iteration_ms" in row:
        workload.start_decoding()
        iteration = profile_step(workload.iterate, workload.read, devices)
    parts = step_bytes(runner.layout, *point, row["distinct_experts"])
    floors = {part: 1e3 * size / bandwidth for part, size in parts.items()}
    return {**point._asdict(), **forward, "floor_ms": floors, "iteration": iteration}


def points_that_fit(runner: Runner, points: Sequence[Point]) -> list[Point]:
    """Shortens each context to what the model and the cache hold. The rows state what ran."""
    sizes, fitted = runner.sizes, []
    for requests, context in points:
        room = min(sizes.max_model_len, sizes.cache_tokens(shared_by=requests)) - GROWTH
        if requests <= sizes.max_num_seqs and room > 0:
            fitted.append(Point(requests, min(context, room)))
    if not fitted:
        raise ConfigError(f"the benchmark needs a --max-model-len above {GROWTH}")
    if fitted != list(points):
        logger.warning("some points were shortened or left out to fit the model and the cache")
    return list(dict.fromkeys(fitted))


def uniform_distinct_experts(model: ModelConfig, requests: int) -> float:
    missed = 1 - model.num_experts_per_tok / model.n_routed_experts
    return model.n_routed_experts * (1 - missed ** (requests * VERIFIED_TOKENS))


def describe_ranks(config: EngineConfig) -> dict[str, Any]:
    names = ("tensor_parallel_size", "single_rank", "share_gpu")
    return {name: getattr(config, name) for name in names}


def warn_if_shared(config: EngineConfig) -> None:
    if config.share_gpu:
        logger.warning("the ranks took turns on one GPU, so these times mean nothing")
