"""The engine's start, its first steps, what it adds to an iteration, and prefix hits.

    python scripts/bench_engine.py scripts/glm-5.2-nvfp4 --load-format dummy -tp 4 --single-rank \
        --kv-cache-dtype fp8 --kv-offloading-size 12 --synthetic-acceptance-length 2.99

A cached prefix is planted, not computed: its pages hold random data, as in `glm-jax bench forward`,
and are entered in the prefix cache. From there on, requests take the path that any request does.
"""

import functools
import queue
import statistics
import time
import zlib
from typing import Any

import jax
import numpy as np

from glm_jax._src import distributed
from glm_jax._src.cli import flags
from glm_jax._src.cli.outcome import run_to_exit
from glm_jax._src.core.errors import ConfigError, GlmError
from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.core.plan import StepPlan
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.deltas import Delta
from glm_jax._src.engine.engine import Engine
from glm_jax._src.engine.tokens import Tokens
from glm_jax._src.runner.runner import Runner
from glm_jax._src.step.batch import Bucket, pack
from glm_jax._src.tools.bench.report import format_table, write_report
from glm_jax._src.tools.bench.tracing import count_graph_events, profile_step, record
from glm_jax._src.tools.bench.workload import GROWTH, Workload, fill_caches
from glm_jax._src.weights.placement import own_copy

Row = dict[str, Any]
Arrival = tuple[float, Delta]

# Steps before and after the timed ones, in which requests join and leave.
MARGIN_STEPS = 8
_LATER, _TRACED_STEPS = 3, 8


def first_steps(engine: Engine) -> list[Row]:
    """The first request and each bucket's first step, beside later ones. Call it first."""
    seconds = []
    for seed in range(1 + _LATER):
        started = time.perf_counter()
        serve(engine, [random_tokens(engine, 20, seed)], [SamplingParams(max_tokens=2, logprobs=0)])
        seconds.append(time.perf_counter() - started)
    cases = {"first request": seconds} | on_ranks(engine, time_buckets)
    return [
        {"case": case, "ms": 1e3 * first, "later_ms": 1e3 * statistics.median(later)}
        for case, (first, *later) in cases.items()
    ]


def time_buckets(runner: Runner) -> dict[str, list[float]]:
    def seconds(bucket: Bucket) -> float:
        started = time.perf_counter()
        jax.block_until_ready(runner.run(bucket, pack(StepPlan(), [], bucket)))
        return time.perf_counter() - started

    return {
        f"first step of {bucket.tokens} tokens": [seconds(bucket) for _ in range(1 + _LATER)]
        for bucket in runner.buckets
    }


def trace_steps(engine: Engine, row: Row) -> None:
    """Adds the GPU's own time to a row of `step_times`, and graph updates through the engine."""
    requests, context = row["requests"], row["context"]
    engine.reset_prefix_cache()
    row["gpu_ms"] = on_ranks(engine, trace_bare_iteration, requests, context)
    for column, logprobs in (("updates", None), ("updates_with_logprobs", 5)):
        prompts, params = planted_requests(engine, requests, context, _TRACED_STEPS, logprobs)
        serve(engine, prompts, params)
        trace = record(functools.partial(serve, engine, prompts, params))
        launches, row[column] = count_graph_events(trace)
        if launches < _TRACED_STEPS:
            raise GlmError(f"the trace shows only {launches} graphs")


def trace_bare_iteration(runner: Runner, requests: int, context: int) -> float:
    workload = Workload(runner, requests, context)
    workload.start_decoding()
    devices = runner.local_stages[-1].mesh.local_devices
    return profile_step(workload.iterate, workload.read, devices)["gpu_ms"]


def step_times(
    engine: Engine, requests: int, context: int = 25_000, steps: int = 40, repeats: int = 3
) -> Row:
    """Milliseconds a decode step, through the engine and without it, measured by turns."""
    bare, served = [], []
    for _ in range(repeats):
        engine.reset_prefix_cache()
        bare.append(on_ranks(engine, time_bare_iteration, requests, context, steps))
        served.append(time_engine_step(engine, requests, context, steps))
    bare_ms, engine_ms = 1e3 * statistics.median(bare), 1e3 * statistics.median(served)
    return {
        "case": "step",
        "requests": requests,
        "context": context,
        "ms": engine_ms,
        "bare_ms": bare_ms,
        "overhead_percent": 100 * (engine_ms / bare_ms - 1),
    }


def first_token_times(
    engine: Engine, cached: int = 100_000, new: int = 500, repeats: int = 3
) -> list[Row]:
    """Milliseconds from `submit` to the first token, with the prefix on the device and the host.

    In the second case the device is full of other prefixes, so each page that returns evicts one.
    """
    on_ranks(engine, fill_caches)
    prompt = random_tokens(engine, cached + new, seed=0)
    params = SamplingParams(max_tokens=1)
    hit = cached // PAGE_SIZE * PAGE_SIZE
    times: dict[str, list[float]] = {"device": []}
    if engine.stats().host_pages_total:
        times["host"] = []
    for _ in range(repeats):
        engine.reset_prefix_cache()
        plant(engine, prompt, hit // PAGE_SIZE)
        planted = checksums(engine, prompt, hit // PAGE_SIZE)
        for tier, seconds in times.items():
            if tier == "host":
                forget_beyond(engine, prompt, hit // PAGE_SIZE)
                crowd_out(engine)
            before, started = engine.stats(), time.perf_counter()
            ((arrived, delta),) = serve(engine, [prompt], [params])[0]
            seconds.append(arrived - started)
            from_host = engine.stats().host_cache_hits - before.host_cache_hits
            if (delta.num_cached_tokens, from_host) != (hit, hit * (tier == "host")):
                raise GlmError(f"the prefix was not on the {tier}: is --kv-offloading-size enough?")
            if checksums(engine, prompt, hit // PAGE_SIZE) != planted:
                raise GlmError(f"the pages found on the {tier} are not those that were planted")
    return [
        {"case": f"first token, {tier} hit", "context": hit, "ms": 1e3 * statistics.median(seconds)}
        for tier, seconds in times.items()
    ]


def time_bare_iteration(runner: Runner, requests: int, context: int, steps: int) -> float:
    return Workload(runner, requests, context).time_iteration(steps)


def planted_requests(
    engine: Engine, requests: int, context: int, steps: int, logprobs: int | None = None
) -> tuple[list[list[int]], list[SamplingParams]]:
    prompts = [random_tokens(engine, context, seed) for seed in range(requests)]
    engine.reset_prefix_cache()
    for prompt in prompts:
        plant(engine, prompt, (context - 1) // PAGE_SIZE)
    max_tokens = steps * (1 + engine.sizes.num_speculative_tokens)
    settings = {"temperature": 1, "top_p": 0.95, "ignore_eos": True, "logprobs": logprobs}
    return prompts, [
        SamplingParams(max_tokens=max_tokens, seed=seed, **settings) for seed in range(requests)
    ]


def time_engine_step(engine: Engine, requests: int, context: int, steps: int) -> float:
    prompts, params = planted_requests(engine, requests, context, steps + 2 * MARGIN_STEPS)
    times = [[at for at, _ in arrivals] for arrivals in serve(engine, prompts, params)]
    timed = max(times, key=lambda own: own[0])[MARGIN_STEPS // 2 :][: steps + 1]
    if min(own[-1] for own in times) < timed[-1]:
        raise GlmError("a request ended inside the timed steps")
    return (timed[-1] - timed[0]) / steps


def serve(engine: Engine, prompts: list[list[int]], params: list[SamplingParams]) -> list[Any]:
    """Each request's deltas, with the time at which this thread received them."""
    inbox: queue.SimpleQueue[tuple[int, Delta]] = queue.SimpleQueue()
    for index, pair in enumerate(zip(prompts, params)):
        engine.submit(*pair, lambda delta, index=index: inbox.put((index, delta)))
    arrivals: list[list[Arrival]] = [[] for _ in prompts]
    num_open = len(prompts)
    while num_open:
        index, delta = inbox.get()
        arrivals[index].append((time.perf_counter(), delta))
        if delta.error:
            raise delta.error
        num_open -= delta.finish_reason is not None
    return arrivals


def plant(engine: Engine, prompt: list[int], num_pages: int) -> None:
    enter_pages(engine, keys_of(engine, prompt)[:num_pages])


def crowd_out(engine: Engine) -> None:
    enter_pages(engine, [b"other %d" % page for page in range(engine.sizes.num_pages)])


def forget_beyond(engine: Engine, prompt: list[int], num_pages: int) -> None:
    keys = keys_of(engine, prompt)[num_pages:]
    engine.between_steps(lambda: engine.scheduler.cache.forget(keys))


def enter_pages(engine: Engine, keys: list[bytes]) -> None:
    def enter() -> None:
        cache = engine.scheduler.cache
        pages = [cache.allocate() for _ in keys]
        for page, key in zip(pages, keys):
            cache.device.publish(page, key)
            cache.device.release(page)
        if moves := cache.take_moves():
            engine.ranks.on_all.move_pages(moves)

    engine.between_steps(enter)


def checksums(engine: Engine, prompt: list[int], num_pages: int) -> list[int]:
    """Of each of the prompt's pages on the device, in the last layer."""
    keys = keys_of(engine, prompt)[:num_pages]

    def read() -> list[int]:
        pages = np.array(engine.scheduler.cache.match(keys).pages)
        latents = own_copy(engine.ranks.runner.stages[-1].cache.latents)
        return [zlib.crc32(page) for page in np.asarray(latents[-1, pages])]

    return engine.between_steps(read)


def keys_of(engine: Engine, prompt: list[int]) -> list[bytes]:
    drafting = engine.sizes.num_speculative_tokens > 0
    return Tokens(np.array(prompt, np.int32), drafting=drafting).keys


def random_tokens(engine: Engine, count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(engine.vocab_size, size=count).tolist()


def on_ranks(engine: Engine, function: Any, *args: Any) -> Any:
    return engine.between_steps(lambda: engine.ranks.call(function, *args))


def measure(engine: Engine, context: int = 25_000, cached: int = 100_000) -> list[Row]:
    if max(context + GROWTH, cached + 501) > engine.max_model_len:
        raise ConfigError(f"lower --context or --cached to fit {engine.max_model_len:,} tokens")
    rows = first_steps(engine)
    steps = [step_times(engine, requests, context) for requests in (1, 7)]
    rows += steps + first_token_times(engine, cached)
    # Last, since a profiler that has once been attached can slow later launches.
    for row in steps if jax.default_backend() == "gpu" else ():
        trace_steps(engine, row)
    return rows


def main() -> None:
    parser = flags.benchmark_parser(__doc__)
    parser.add_argument("--context", type=int, default=25_000, help="of each decoding request")
    parser.add_argument("--cached", type=int, default=100_000, help="tokens of the prefix hit")
    arguments = parser.parse_args()
    config = flags.engine_config(arguments)
    started = time.perf_counter()
    with Engine.start(config, processes=distributed.gpu_count() > 0) as engine:
        rows: list[Row] = [{"case": "start", "ms": 1e3 * (time.perf_counter() - started)}]
        rows += measure(engine, arguments.context, arguments.cached)
        print(format_table(rows))
        write_report(arguments.json, rows)


if __name__ == "__main__":
    import bench_engine  # By name, so that other ranks can import the functions they are sent.

    run_to_exit(bench_engine.main)
