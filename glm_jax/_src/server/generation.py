"""One HTTP request's sequences in the engine, and the way from its thread to the event loop."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence

from glm_jax._src.core.errors import EngineError, GlmError
from glm_jax._src.engine.deltas import Delta
from glm_jax._src.engine.engine import Engine, RequestHandle
from glm_jax._src.engine.logprobs import Logprobs
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.events import Choice, Event, Usage
from glm_jax._src.server.limiter import Ticket
from glm_jax._src.server.metrics import Metrics
from glm_jax._src.server.request import GenerationRequest


@dataclasses.dataclass
class _Progress:
    num_tokens: int = 0
    first_token_time: float | None = None
    last_token_time: float = 0.0
    finished: bool = False


class Generation:
    """Made and closed on the event loop. Only `submit` runs on a worker thread."""

    request: GenerationRequest

    def __init__(self, engine: Engine, ticket: Ticket, metrics: Metrics) -> None:
        self.choices: Sequence[Choice] = ()
        self._engine, self._ticket, self._metrics = engine, ticket, metrics
        self._arrival = time.perf_counter()
        self._loop = asyncio.get_running_loop()
        # The whole backlog: a delta is parsed and encoded only when the client is ready for it.
        self._inbox: collections.deque[tuple[int, Delta]] = collections.deque()
        self._arrived = asyncio.Event()
        self._handles: list[RequestHandle] = []
        self._progress: list[_Progress] = []
        self._failure: GlmError | None = None

    def submit(self, request: GenerationRequest, choices: Sequence[Choice]) -> None:
        self._ticket.grow(len(choices), sum(len(choice.prompt_ids) for choice in choices))
        self.request, self.choices = request, choices
        for choice in choices:
            handle = self._engine.submit(
                choice.prompt_ids,
                choice.params,
                functools.partial(self._post, choice.index),
                starts_in_reasoning=choice.starts_in_reasoning,
            )
            self._handles.append(handle)
            self._progress.append(_Progress())

    @property
    def finished(self) -> bool:
        return all(progress.finished for progress in self._progress)

    async def wait(self) -> None:
        """Until the engine has added or failed something. Safe to cancel."""
        await self._arrived.wait()
        self._arrived.clear()

    def take_events(self) -> Iterator[Event]:
        """The events that have arrived, made one at a time. Raises if a sequence has failed."""
        while self._inbox and self._failure is None:
            index, delta = self._inbox.popleft()
            if delta.finish_reason in ("error", "abort"):
                self._failure = delta.error or EngineError("The engine has been closed.")
                break
            if self.request.stated_max_tokens == 0:
                delta = _without_tokens(delta)
            self._record(index, delta)
            yield self.choices[index].read(delta)
        if self._failure is not None:
            raise ApiError.from_failure(self._failure)

    def fail(self, error: GlmError) -> None:
        self._failure = error
        self._arrived.set()

    def usage(self) -> Usage:
        return Usage.of(self.choices, self.request.n)

    def close(self) -> None:
        """Aborts whatever still runs, and gives up the place in the queue."""
        for handle, progress in zip(self._handles, self._progress):
            if not progress.finished:
                handle.abort()
                self._metrics.finished["error" if self._failure else "abort"].inc()
        self._ticket.release()

    def _post(self, index: int, delta: Delta) -> None:
        """Runs on the engine's thread."""
        self._inbox.append((index, delta))
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is listening.
            self._loop.call_soon_threadsafe(self._arrived.set)

    def _record(self, index: int, delta: Delta) -> None:
        progress, metrics, now = self._progress[index], self._metrics, time.perf_counter()
        num_prompt_tokens = len(self.choices[index].prompt_ids)
        if progress.first_token_time is None:
            progress.first_token_time = now
            metrics.time_to_first_token.observe(now - self._arrival)
            self._ticket.prompt_read(num_prompt_tokens)
        else:
            metrics.inter_token_latency.observe(now - progress.last_token_time)
        progress.last_token_time = now
        progress.num_tokens += len(delta.token_ids)
        if delta.finish_reason:
            progress.finished = True
            decode_time = now - progress.first_token_time
            metrics.finished[delta.finish_reason].inc()
            metrics.latency.observe(now - self._arrival)
            metrics.decode_time.observe(decode_time)
            metrics.prompt_tokens.observe(num_prompt_tokens)
            metrics.reply_tokens.observe(progress.num_tokens)
            if progress.num_tokens > 1:
                metrics.time_per_output_token.observe(decode_time / (progress.num_tokens - 1))


def _without_tokens(delta: Delta) -> Delta:
    """For a request that only scores its prompt."""
    return dataclasses.replace(
        delta, token_ids=[], text="", logprobs=Logprobs(0), finish_reason="length", stop_reason=None
    )
