"""`glm-jax bench prefill`: a prompt in chunks, and the memory that it took."""

import time
from pathlib import Path
from typing import Any

import jax

from glm_jax._src import distributed
from glm_jax._src.core.engine_config import GIB, EngineConfig
from glm_jax._src.core.errors import ConfigError, EngineError
from glm_jax._src.core.plan import Chunk, StepPlan
from glm_jax._src.runner.buckets import pick_bucket
from glm_jax._src.runner.runner import Runner
from glm_jax._src.tools.bench.forward import (
    Point,
    describe_ranks,
    lazy_runner,
    points_that_fit,
    warn_if_shared,
)
from glm_jax._src.tools.bench.report import format_table, write_report
from glm_jax._src.tools.bench.workload import Workload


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
        rows = [group.call(measure, tokens, context)]
        print(format_table(rows))
        warn_if_shared(config)
        write_report(json_path, rows, **describe_ranks(config))


def measure(runner: Runner, tokens: int, context: int) -> dict[str, Any]:
    ((_, end),) = points_that_fit(runner, [Point(1, context + tokens)])
    if end <= context:
        raise ConfigError(f"--context {context:,} leaves no room: at most {end:,} tokens fit")
    workload, size = Workload(runner, 1, end), runner.sizes.max_num_batched_tokens
    prompt = workload.random_tokens(end)
    plans = []
    for start in range(context, end, size):
        following = int(prompt[start + size]) if start + size < end else None
        plans.append(StepPlan(chunks=[Chunk(0, start, prompt[start : start + size], following)]))
    ends = (plans[0], plans[-1])
    buckets = {pick_bucket(runner.buckets, plan, len(plan.chunks[0].token_ids)) for plan in ends}
    runner.compile([(bucket, None) for bucket in {*buckets, runner.buckets[0]}])

    def run_all(plans: Any) -> None:
        for pending in [runner.launch(plan) for plan in plans]:
            if pending and not all(s.finite for s in pending.result().sampled.values()):
                raise EngineError("a timed step gave logits that are not finite")

    workload.admit()
    run_all(ends)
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
        "peak_gib": stats["peak_bytes_in_use"] / GIB if stats else None,
        "budget_gib": (budget.weights + budget.cache + budget.work) / GIB,
    }
