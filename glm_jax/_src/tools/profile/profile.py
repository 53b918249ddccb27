"""`glm-jax profile`: the same decode step fused, unfused, and with XLA's own all-reduce."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np

from glm_jax._src import distributed
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError
from glm_jax._src.ops.comm.workspace import max_deferred_tokens
from glm_jax._src.runner.runner import Runner
from glm_jax._src.step.step import Output
from glm_jax._src.tools.bench import forward
from glm_jax._src.tools.bench.forward import Point
from glm_jax._src.tools.bench.probes import stop_at_logits
from glm_jax._src.tools.bench.report import write_report
from glm_jax._src.tools.bench.timing import time_in_turns
from glm_jax._src.tools.bench.tracing import newest_trace, recording
from glm_jax._src.tools.bench.workload import VERIFIED_TOKENS, Workload, verify_bucket
from glm_jax._src.tools.profile import tail_summary as trace
from glm_jax._src.tools.profile.comparison import ROUNDS, Comparison, Estimate, Variant
from glm_jax._src.tools.profile.hlo_schedule import read_schedule
from glm_jax._src.tools.profile.page import render_page
from glm_jax._src.weights.placement import own_copy

logger = logging.getLogger(__name__)

DEFAULT_OUTPUT = Path("glm-jax-profile")
_VARIANTS: dict[str, dict[str, Any]] = {
    "fused": {"moe_finalize": "fused", "disable_custom_all_reduce": False},
    "unfused": {"moe_finalize": "unfused", "disable_custom_all_reduce": False},
    "xla": {"moe_finalize": "unfused", "disable_custom_all_reduce": True},
}
_TRACED_STEPS = 5
_TURNS_PER_ROUND = 16


def run(
    config: EngineConfig,
    *,
    processes: bool,
    output: Path = DEFAULT_OUTPUT,
    json_path: Path | None = None,
    requests: int | None = None,
    context: int | None = None,
    rounds: int = ROUNDS,
) -> None:
    """Writes the page, the JSON and the traces under `output`.

    Without `requests` or `context`, it runs the points of `bench forward`, or only the first where
    times say nothing about a GPU.
    """
    if any(count is not None and count < 1 for count in (requests, context)):
        raise ConfigError("--requests and --context must be at least 1")
    if rounds < 2:
        raise ConfigError("--rounds must be at least 2")
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the folder {output}: {error.strerror}") from None
    config = dataclasses.replace(config, **_VARIANTS["fused"], num_speculative_tokens=0)
    if config.kv_cache_dtype == "auto" and config.dtype != "float32":
        config = dataclasses.replace(config, kv_cache_dtype="fp8")

    with distributed.start(config, processes=processes, make_runner=forward.lazy_runner) as group:
        runner, first = group.runner, forward.POINTS[0]
        points = list(forward.POINTS)
        if requests or context or not _is_at_speed(runner):
            points = [Point(requests or first.requests, context or first.context)]
        points = forward.points_that_fit(runner, points)
        _require_fusion(runner, max(points).requests)
        group.call(_compile, points)
        comparisons, caveat = [], _caveat(runner)
        for point in points:
            comparisons.append(group.call(_compare, point, output, rounds))
            verdict = comparisons[-1].verdict if _is_at_speed(runner) else ""
            print(comparisons[-1].as_text(), verdict, "", sep="\n", flush=True)
        if caveat:
            print(caveat)
        rows = [comparison.as_row() for comparison in comparisons]
        json_path, page = json_path or output / "profile.json", output / "profile.html"
        write_report(json_path, rows, caveat=caveat, **forward.describe_ranks(config))
        html = render_page(comparisons, _setting(runner), caveat, judge=_is_at_speed(runner))
        page.write_text(html, encoding="utf-8")
        print(f"Wrote {page}, {json_path} and {output / 'traces'}")


def _is_at_speed(runner: Runner) -> bool:
    return runner.platform == "gpu" and not runner.config.share_gpu


def _require_fusion(runner: Runner, requests: int) -> None:
    stage = runner.stages[-1]
    if not _moe_layers(runner):
        raise ConfigError(f"layers {list(stage.span.layers)} hold no MoE layer, so no tail to show")
    most = max_deferred_tokens(stage.execution.workspace) // VERIFIED_TOKENS
    if requests > most:
        raise ConfigError(f"--requests {requests}: a step is fused only up to {most} requests")


def _moe_layers(runner: Runner) -> int:
    """Those of the last stage, which rank 0 runs and traces."""
    return sum(runner.model_config.layer_is_moe[i] for i in runner.stages[-1].span.layers)


def _caveat(runner: Runner) -> str | None:
    if runner.config.share_gpu:
        return (
            "The ranks took turns on one GPU. The counts of kernels hold; the times mean nothing."
        )
    if runner.platform != "gpu":
        return "This ran on CPU. It counts XLA's ops as kernels; its times say nothing of a GPU."
    if runner.stages[-1].mesh.size == 1:
        stand_in = "ours writes to local buffers" if runner.config.single_rank else "nor has ours"
        return f"One rank ran, so no link was crossed: xla has no all-reduce at all, {stand_in}."
    return None


def _setting(runner: Runner) -> str:
    model, config = runner.model_config, runner.config
    return (
        f"{runner.layout.folder.name}: {model.num_hidden_layers} layers, hidden size "
        f"{model.hidden_size}, {config.dtype}, {runner.layout.kv_dtype} cache, "
        f"{VERIFIED_TOKENS} tokens per request. Rank 0 of {config.tensor_parallel_size} on "
        f"{jax.local_devices()[0].device_kind}. {distributed.versions()}."
    )


def _compile(runner: Runner, points: list[Point]) -> None:
    runner.graphs_hold_collectives = True
    for name, settings in _VARIANTS.items():
        logger.info("compiling the %s step", name)
        runner.reconfigure(**settings)
        runner.compile({(verify_bucket(point.requests), stop_at_logits) for point in points})


def _compare(runner: Runner, point: Point, output: Path, rounds: int) -> Comparison | None:
    """Runs on every rank. Only rank 0 traces, and only it has a result."""
    # Timing comes first, since a profiler that has once been attached can slow later launches.
    times = _time_variants(runner, point, rounds)
    folders = {
        name: Path("traces", f"{point.requests}x{point.context}-{name}") for name in _VARIANTS
    }
    picks = {name: _trace(runner, point, name, output / folders[name]) for name in _VARIANTS}
    if jax.process_index() != 0:
        return None

    variants = {}
    for name, folder in folders.items():
        runner.reconfigure(**_VARIANTS[name])
        executable = Workload(runner, *point).forward_program().compiled
        memory: Any = executable.memory_analysis()
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        newest = newest_trace(output / folder)
        schedule = read_schedule(executable.as_text() or "")
        launches = trace.read_launches(newest, runner.stages[-1].mesh.devices[0], schedule)
        variants[name] = Variant(
            step_ms=Estimate.of(times[name]),
            percent_over_unfused=Estimate.of_change(times[name], times["unfused"]),
            peak_bytes=memory.argument_size_in_bytes + results + memory.temp_size_in_bytes,
            scratch_bytes=memory.temp_size_in_bytes,
            same_tokens=float(np.mean(np.equal(picks[name], picks["unfused"]))),
            trace=trace.summarize(launches, _TRACED_STEPS, _moe_layers(runner)),
            trace_folder=str(folder),
        )
    return Comparison(*point, variants, Estimate.of_change(times["again"], times["unfused"]))


def _time_variants(runner: Runner, point: Point, rounds: int) -> dict[str, list[float]]:
    """Milliseconds per step in each round. All variants get the same tokens."""
    contestants = _VARIANTS | {"again": _VARIANTS["unfused"]}
    workloads = {name: Workload(runner, *point) for name in contestants}
    workloads["fused"].admit()

    def launch(name: str) -> Output | None:
        runner.reconfigure(**contestants[name])
        return workloads[name].forward()

    turns = _TURNS_PER_ROUND if _is_at_speed(runner) else 1
    seconds = time_in_turns(list(contestants), launch, workloads["fused"].read, rounds, turns)
    return {name: [1e3 * each for each in times] for name, times in seconds.items()}


def _trace(runner: Runner, point: Point, name: str, folder: Path) -> list[np.ndarray]:
    """Traces a few steps on rank 0, and returns the tokens that they ranked first."""
    runner.reconfigure(**_VARIANTS[name])
    workload = Workload(runner, *point)
    workload.admit()
    jax.block_until_ready(workload.forward())
    on_rank_0 = jax.process_index() == 0
    with recording(folder, perfetto=True) if on_rank_0 else contextlib.nullcontext():
        outputs = [jax.block_until_ready(workload.forward()) for _ in range(_TRACED_STEPS)]
    runner.check()
    return [np.asarray(own_copy(output.sampled))[:, 2:] for output in outputs if output]
