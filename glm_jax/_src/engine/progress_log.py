"""The periodic log line: throughput, cache use and draft acceptance."""

import logging
import time
from collections.abc import Callable

from glm_jax._src.engine.deltas import EngineStats

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 10.0


class ProgressLog:
    def __init__(self, stats: Callable[[], EngineStats]) -> None:
        self._stats = stats
        self._last = stats()
        self._last_time = time.monotonic()

    def tick(self) -> None:
        """Logs what happened since the last line, if it is time and anything did."""
        seconds = time.monotonic() - self._last_time
        if seconds < _INTERVAL_SECONDS:
            return
        now, last = self._stats(), self._last
        self._last, self._last_time = now, time.monotonic()
        if now.steps == last.steps:
            return
        hits = now.prefix_cache_hits + now.host_cache_hits
        line = (
            f"{(now.generation_tokens - last.generation_tokens) / seconds:.1f} tokens/s, "
            f"{now.num_running} running, {now.num_waiting} waiting, "
            f"cache {now.kv_cache_usage:.1%} used, "
            f"{hits / max(now.prefix_cache_queries, 1):.1%} of prompt tokens cached"
        )
        if now.preemptions > last.preemptions:
            line += f", {now.preemptions - last.preemptions} preempted"
        if now.num_drafts > last.num_drafts:
            pairs = zip(now.accepted_per_position, last.accepted_per_position)
            recent = EngineStats(
                num_drafts=now.num_drafts - last.num_drafts,
                accepted_per_position=[new - old for new, old in pairs],
            )
            line += f", {_acceptance(recent)}"
        logger.info("%s", line)

    def finish(self) -> None:
        if (stats := self._stats()).num_drafts:
            logger.info("Over %d verify steps: %s", stats.num_drafts, _acceptance(stats))


def _acceptance(stats: EngineStats) -> str:
    rates = ", ".join(f"{rate:.2f}" for rate in stats.acceptance_rates)
    return f"mean acceptance length {stats.acceptance_length:.2f} (by draft position: {rates})"
