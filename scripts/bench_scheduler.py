"""The scheduler's time per step, against the length of the contexts and of the queue.

No model runs: a stand-in accepts two of three drafts, and only the scheduler's calls are timed, in
CPU time. Exits non-zero if a step costs more as the contexts or the queue grow.
"""

import argparse
import statistics
import sys
import time
from typing import Any

import numpy as np

from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.core.plan import Sampled, Scores, Sizes, StepResult
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.request import Request
from glm_jax._src.engine.scheduler import Scheduler
from glm_jax._src.engine.tokens import Tokens
from glm_jax._src.tools.bench.report import format_table, write_report

RUNNING, DRAFTS, BUDGET, VOCAB = 8, 3, 4096, 154_856
STEPS, REPEATS = 500, 3
# How much more a step may seem to cost at the largest size, for noise and colder caches.
TOLERANCE = 1.5

NO_SCORES = Scores(np.zeros(0), np.zeros((0, 0)), np.zeros((0, 0)), np.zeros(0))


class Loop:
    """The engine's loop: a step is scheduled before the one before it is committed."""

    def __init__(self, max_model_len: int, num_pages: int, slots: int) -> None:
        sizes = Sizes(max_model_len, slots, BUDGET, DRAFTS, num_pages)
        self.scheduler = Scheduler(sizes, vocab_limit=VOCAB)
        self.seconds = 0.0
        self._random = np.random.default_rng(0)
        self._unread: Any = None

    def add(self, length: int, max_tokens: int) -> Request:
        tokens = Tokens(self._random.integers(VOCAB, size=length, dtype=np.int32), drafting=True)
        request = Request(tokens, SamplingParams(max_tokens=max_tokens))
        self.scheduler.add(request)
        return request

    def step(self) -> None:
        started = time.thread_time()
        step = self.scheduler.schedule()
        plan = step.plan()
        if self._unread:
            self.scheduler.commit(*self._unread)
        self.seconds += time.thread_time() - started
        self._unread = None
        if plan:
            counts = dict.fromkeys(plan.decodes, DRAFTS)
            counts |= {chunk.slot: 1 for chunk in plan.chunks if chunk.next_token is None}
            sampled = {
                slot: Sampled(self._random.integers(VOCAB, size=count).tolist(), NO_SCORES, True)
                for slot, count in counts.items()
            }
            self._unread = step, StepResult(sampled, {}, {})


def decode_step(context: int) -> float:
    """Seconds per step while eight requests decode, and one more as long waits for a slot."""
    # Room for what the first requests generate while the last are still being prefilled.
    growth = DRAFTS * (2 * STEPS + RUNNING * context // (BUDGET // 2))
    limit = context + growth
    loop = Loop(limit, RUNNING * (limit // PAGE_SIZE + 1), RUNNING)
    requests = [loop.add(context, growth) for _ in range(RUNNING + 1)]
    while not requests[RUNNING - 1].tokens.generated:
        loop.step()
    before, loop.seconds = loop.scheduler.stats().generation_tokens, 0.0
    for _ in range(STEPS):
        loop.step()
    assert loop.scheduler.stats().generation_tokens - before == STEPS * RUNNING * DRAFTS
    return loop.seconds / STEPS


def prefill_step(context: int) -> float:
    """Seconds for a step that adds a full chunk, over whole prompts, with the cache evicting."""
    loop = Loop(context + 1, context // PAGE_SIZE + 2, RUNNING)
    requests = [loop.add(context, 1) for _ in range(max(STEPS * BUDGET // context, 2))]
    while loop.scheduler.has_requests:
        loop.step()
    assert all(request.tokens.generated for request in requests)
    return loop.seconds * BUDGET / (len(requests) * context)


def queue_step(queued: int) -> float:
    """Seconds per step while a queue of short requests drains."""
    loop = Loop(1024, 1024, RUNNING)
    requests = [loop.add(200, 16) for _ in range(queued)]
    while loop.scheduler.has_requests:
        loop.step()
    assert all(len(request.tokens.generated) == 16 for request in requests)
    return loop.seconds / loop.scheduler.stats().steps


CASES = [
    ("decode", decode_step, "context", (10_000, 100_000, 1_000_000)),
    ("prefill", prefill_step, "context", (10_000, 100_000, 1_000_000)),
    ("queue", queue_step, "queued", (100, 1_000, 10_000)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", metavar="FILE")
    arguments = parser.parse_args()
    rows, growing = [], []
    for case, function, variable, values in CASES:
        times = [statistics.median(function(value) for _ in range(REPEATS)) for value in values]
        for value, seconds in zip(values, times):
            rows.append({"case": case, variable: value, "us_per_step": 1e6 * seconds})
        if times[-1] > TOLERANCE * times[0]:
            growing.append(case)
    print(format_table(rows))
    write_report(arguments.json, rows)
    if growing:
        sys.exit(f"the time per step grows in: {', '.join(growing)}")


if __name__ == "__main__":
    main()
