"""Time per token over HTTP, against the engine's own.

    python scripts/bench_http.py scripts/glm-5.2-nvfp4 --load-format dummy -tp 4 --single-rank \\
        --synthetic-acceptance-length 2.99 --max-model-len 32768 --json http.json

One engine takes the same seeded requests in turn directly and through the server, from a client in
another process. Time counts while every request of a round is decoding.
"""

import dataclasses
import json
import queue
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from glm_jax._src import distributed
from glm_jax._src.cli import flags
from glm_jax._src.cli.outcome import run_to_exit
from glm_jax._src.core.errors import GlmError
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.deltas import Delta
from glm_jax._src.engine.engine import Engine
from glm_jax._src.server.config import ServerConfig
from glm_jax._src.server.run import serve_in_background
from glm_jax._src.tools.bench.report import format_table, write_report

_CLIENT = Path(__file__).parent / "serving/stream_client.py"
_OWN_TOKENS = 256

# A prompt and its settings.
Job = tuple[list[int], dict[str, Any]]


@dataclasses.dataclass
class Stream:
    # (Arrival time, tokens so far), for each step.
    progress: list[tuple[float, int]] = dataclasses.field(default_factory=list)
    text: str = ""


def run_direct(engine: Engine, jobs: Sequence[Job]) -> list[Stream]:
    streams, ended = [Stream() for _ in jobs], queue.SimpleQueue[Delta]()
    for stream, (prompt, settings) in zip(streams, jobs):

        def receive(delta: Delta, stream: Stream = stream) -> None:
            so_far = stream.progress[-1][1] if stream.progress else 0
            stream.progress.append((time.perf_counter(), so_far + len(delta.token_ids)))
            stream.text += delta.text
            if delta.finish_reason:
                ended.put(delta)

        engine.submit(prompt, SamplingParams(**settings), receive)
    for _ in jobs:
        if error := ended.get().error:
            raise error
    return streams


def run_over_http(url: str, jobs: Sequence[Job]) -> list[Stream]:
    streaming = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    bodies = [{"prompt": prompt, **settings, **streaming} for prompt, settings in jobs]
    job = json.dumps({"url": url, "bodies": bodies}).encode()
    output = subprocess.run(
        [sys.executable, _CLIENT], input=job, stdout=subprocess.PIPE, check=True
    )
    return [Stream(**stream) for stream in json.loads(output.stdout)]


def milliseconds_per_token(streams: Sequence[Stream], reply_tokens: int) -> float:
    if (lengths := {stream.progress[-1][1] for stream in streams}) != {reply_tokens}:
        raise GlmError(f"asked for {reply_tokens} tokens, and got {sorted(lengths)}")
    start = max(stream.progress[0][0] for stream in streams)
    end = min(stream.progress[-1][0] for stream in streams)
    rates = []
    for stream in streams:
        inside = [(arrival, count) for arrival, count in stream.progress if start <= arrival <= end]
        if len(inside) < 2:
            raise GlmError("the requests did not decode side by side; raise --reply-tokens")
        rates.append((inside[-1][0] - inside[0][0]) / (inside[-1][1] - inside[0][1]))
    return 1e3 * statistics.mean(rates)


def measure(
    engine: Engine,
    *,
    concurrency: Sequence[int] = (1, 8),
    context: int = 25_000,
    reply_tokens: int = 440,
    rounds: int = 3,
) -> list[dict[str, Any]]:
    """One row for each concurrency. The engine stays open."""
    # The prompts differ only at their ends, so that the context is read in once.
    rng, num_own = np.random.default_rng(0), min(_OWN_TOKENS, context)
    shared = rng.integers(engine.vocab_size, size=context - num_own).tolist()
    prompts = [
        shared + rng.integers(engine.vocab_size, size=num_own).tolist()
        for _ in range(max(concurrency))
    ]
    for prompt in prompts:
        run_direct(engine, [(prompt, {"max_tokens": 8})])

    sampling = {"max_tokens": reply_tokens, "ignore_eos": True, "temperature": 1.0, "top_p": 0.95}
    rows = []
    with serve_in_background(engine, ServerConfig(port=0)) as server:
        for count in concurrency:
            direct_ms, http_ms, num_equal = [], [], 0
            for turn in range(rounds):
                jobs = [(prompts[i], sampling | {"seed": turn * count + i}) for i in range(count)]
                # The order alternates, so that a drifting clock favours neither.
                if turn % 2:
                    http, direct = run_over_http(server.url, jobs), run_direct(engine, jobs)
                else:
                    direct, http = run_direct(engine, jobs), run_over_http(server.url, jobs)
                direct_ms.append(milliseconds_per_token(direct, reply_tokens))
                http_ms.append(milliseconds_per_token(http, reply_tokens))
                num_equal += sum(a.text == b.text for a, b in zip(direct, http))
            rows.append(
                {
                    "moe_finalize": engine.config.moe_finalize,
                    "concurrency": count,
                    "context": context,
                    "engine_ms_per_token": statistics.median(direct_ms),
                    "http_ms_per_token": statistics.median(http_ms),
                    "overhead_percent": 100 * float(np.median(np.divide(http_ms, direct_ms)) - 1),
                    "http_spread_percent": 100 * (max(http_ms) / min(http_ms) - 1),
                    # In BF16 a reply can depend on what shared its steps.
                    "share_of_equal_replies": num_equal / (rounds * count),
                }
            )
    return rows


def main() -> None:
    parser = flags.benchmark_parser(__doc__)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--context", type=int, default=25_000)
    parser.add_argument("--reply-tokens", type=int, default=440)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with Engine.start(flags.engine_config(args), processes=distributed.gpu_count() > 0) as engine:
        rows = measure(
            engine,
            concurrency=args.concurrency,
            context=args.context,
            reply_tokens=args.reply_tokens,
            rounds=args.rounds,
        )
        print(format_table(rows))
        write_report(args.json, rows)


if __name__ == "__main__":
    run_to_exit(main)
