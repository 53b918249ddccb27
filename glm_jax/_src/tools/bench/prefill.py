"""`glm-jax bench prefill`: a prompt in chunks: its time, its memory and its bytes on the links."""

import collections
import time
from pathlib import Path
from typing import Any

import jax

from glm_jax._src import distributed
from glm_jax._src.core.engine_config import GIB, EngineConfig
from glm_jax._src.core.errors import ConfigError, EngineError
from glm_jax._src.core.plan import Chunk, StepPlan
from glm_jax._src.runner.buckets import pick_bucket
from glm_jax._src.runner.pending import PendingStep
from glm_jax._src.runner.runner import Runner
from glm_jax._src.tools.bench.forward import (
    Point,
    describe_ranks,
    lazy_runner,
    points_that_fit,
    warn_if_shared,
)
from glm_jax._src.tools.bench.links import bytes_sent
from glm_jax._src.tools.bench.report import format_table, write_report
from glm_jax._src.tools.bench.tracing import profile_step
from glm_jax._src.tools.bench.workload import Workload

_TRACED_STEPS = 2


def run(
    config: EngineConfig,
    *,
    processes: bool,
    json_path: Path | None = None,
    tokens: int = 32_000,
    context: int = 0,
) -> None:
    """Prefills `tokens` after `context` cached ones, then decodes one step."""
    if tokens < 1 or context < 0:
        raise ConfigError("--tokens must be at least 1, and --context at least 0")
    with distributed.start(config, processes=processes, make_runner=lazy_runner) as group:
        row = group.call(measure, tokens, context)
        print(format_table([row]))
        profiles = []
        # Last, since a profiler that has once been attached can slow later launches.
        if group.runner.platform == "gpu":
            profiles.append(group.call(break_down, row["tokens"], context))
            print("\nA chunk of {tokens:,} tokens after {context:,}".format(**profiles[0]))
            print(format_table(profiles[0]["kernels"]))
        warn_if_shared(config)
        write_report(json_path, [row], profiles=profiles, **describe_ranks(config))


def measure(runner: Runner, tokens: int, context: int) -> dict[str, Any]:
    ((_, end),) = points_that_fit(runner, [Point(1, context + tokens)])
    if end <= context:
        raise ConfigError(f"--context {context:,} leaves no room: at most {end:,} tokens fit")
    plans = _admit(runner, context, end)
    buckets = collections.Counter(
        pick_bucket(runner.buckets, plan, len(plan.chunks[0].token_ids)) for plan in plans
    )
    runner.compile([(bucket, None) for bucket in {*buckets, runner.buckets[0]}])

    def run_all(plans: list[StepPlan]) -> None:
        for pending in [runner.launch(plan) for plan in plans]:
            _read(pending)

    # XLA builds a program's graphs on its second run.
    run_all([plans[0], plans[-1]] * 2)
    started = time.perf_counter()
    run_all(plans)
    seconds = time.perf_counter() - started
    run_all([StepPlan(decodes=[0])])

    budget, stats = runner.budget, jax.local_devices()[0].memory_stats()
    return {
        "tokens": end - context,
        "context": context,
        "seconds": seconds,
        "tokens_per_second": (end - context) / seconds,
        "sent_gib": sum(n * bytes_sent(runner, bucket) for bucket, n in buckets.items()) / GIB,
        "peak_gib": stats["peak_bytes_in_use"] / GIB if stats else None,
        "budget_gib": (budget.weights + budget.cache + budget.work) / GIB,
    }


def break_down(runner: Runner, tokens: int, context: int) -> dict[str, Any]:
    """The time by kernel of the middle chunk, which is about the mean one."""
    plans = _admit(runner, context, context + tokens)
    plan, devices = plans[(len(plans) - 1) // 2], runner.local_stages[-1].mesh.local_devices
    profile = profile_step(lambda: runner.launch(plan), _read, devices, _TRACED_STEPS)
    return {"tokens": len(plan.chunks[0].token_ids), "context": plan.chunks[0].start, **profile}


def _admit(runner: Runner, context: int, end: int) -> list[StepPlan]:
    """Sets up a request with a random prompt, and returns the steps for its uncached part."""
    workload, size = Workload(runner, 1, end), runner.sizes.max_num_batched_tokens
    workload.admit()
    prompt, plans = workload.random_tokens(end), []
    for start in range(context, end, size):
        following = int(prompt[start + size]) if start + size < end else None
        plans.append(StepPlan(chunks=[Chunk(0, start, prompt[start : start + size], following)]))
    return plans


def _read(pending: PendingStep | None) -> None:
    if pending and not all(sampled.finite for sampled in pending.result().sampled.values()):
        raise EngineError("a timed step gave logits that are not finite")
