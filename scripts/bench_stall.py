"""How long a decoding request waits for a step while a cold, long prompt is prefilled.

    python scripts/bench_stall.py scripts/glm-5.2-nvfp4 --load-format dummy -tp 4 --single-rank \
        --max-num-seqs 2

One random prompt is prefilled alone, and another beside a request that decodes all the while.
"""

import gc
import queue
import time
from typing import Any

import numpy as np

from glm_jax._src import distributed
from glm_jax._src.cli import flags
from glm_jax._src.cli.outcome import run_to_exit
from glm_jax._src.core.errors import GlmError
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.deltas import Delta
from glm_jax._src.engine.engine import Engine
from glm_jax._src.tools.bench.report import format_table, write_report

Row = dict[str, Any]
WARM_UP_STEPS = 4


class TimedRequest:
    """A random prompt, and the times at which the engine hands over its deltas."""

    def __init__(self, engine: Engine, length: int, max_tokens: int, seed: int) -> None:
        prompt = np.random.default_rng(seed).integers(engine.vocab_size, size=length)
        params = SamplingParams(max_tokens=max_tokens, seed=seed, ignore_eos=True)
        self._arrivals: queue.SimpleQueue[tuple[float, Delta]] = queue.SimpleQueue()
        self.submitted = time.perf_counter()
        self.handle = engine.submit(
            prompt, params, lambda delta: self._arrivals.put((time.perf_counter(), delta))
        )
        self.finished = False

    def next_arrival(self) -> float:
        if self.finished:
            raise GlmError("the decoding request ended before the prefill: lower --tokens")
        arrived, delta = self._arrivals.get()
        if delta.error:
            raise delta.error
        if delta.num_cached_tokens:
            raise GlmError("the prompt was not cold")
        self.finished = delta.finish_reason is not None
        return arrived


def prefill(engine: Engine, tokens: int, seed: int) -> tuple[Row, float, float]:
    request = TimedRequest(engine, tokens, 1, seed)
    start, end = request.submitted, request.next_arrival()
    row = {"tokens": tokens, "seconds": end - start, "tokens_per_second": tokens / (end - start)}
    return row, start, end


def measure(engine: Engine, tokens: int = 142_000, context: int = 8_000) -> list[Row]:
    alone, _, _ = prefill(engine, tokens, seed=0)
    engine.reset_prefix_cache()

    decoding = TimedRequest(engine, context, engine.max_model_len, seed=1)
    times = [decoding.next_arrival() for _ in range(WARM_UP_STEPS)]
    beside, start, end = prefill(engine, tokens, seed=2)
    while times[-1] < end:
        times.append(decoding.next_arrival())
    decoding.handle.abort()
    waits = 1e3 * np.diff(times)[np.array(times[1:]) > start]
    beside |= {
        "steps": len(waits),
        "median_wait_ms": float(np.median(waits)),
        "longest_wait_ms": float(waits.max()),
        "longest_at_step": int(waits.argmax()),
    }
    return [{"case": "alone", **alone}, {"case": "beside a decode", **beside}]


def main() -> None:
    parser = flags.benchmark_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=142_000, help="of the cold prompt")
    parser.add_argument("--context", type=int, default=8_000, help="of the decoding request")
    arguments = parser.parse_args()
    config = flags.engine_config(arguments)
    with Engine.start(config, processes=distributed.gpu_count() > 0) as engine:
        gc.freeze()  # As `serve` does. A full collection would take longer than any step.
        rows = measure(engine, arguments.tokens, arguments.context)
        print(format_table(rows))
        write_report(arguments.json, rows)


if __name__ == "__main__":
    run_to_exit(main)
