"""One HTTP request's sequences in the engine, and the way from its thread to the event loop."""

import asyncio
import collections
import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence

from glm_jax._src.core.errors import EngineError, GlmError
from glm_jax._src.engine.deltas import Delta
from glm_jax._src.engine.engine import Engine, RequestHandle
from glm_jax._src.engine.logprobs import Logprobs
from glm_jax._src.server.backlog import Backlog
from glm_jax._src.server.budget import Budget
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.events import Choice, Event, Usage
from glm_jax._src.server.limiter import Ticket
from glm_jax._src.server.metrics import Metrics, SequenceTimes
from glm_jax._src.server.request import GenerationRequest
from glm_jax._src.text.grammar.matcher import Grammar

# How far one stream's reader may fall behind.
MAX_STREAM_BACKLOG_BYTES = 64 << 20


class Generation:
    """Made and closed on the event loop. Only `submit` runs on a worker thread.

    Deltas are counted as they arrive, whether or not the client reads, so a sequence gives up its
    place in the queue when it ends. They wait in the backlog until `take_events`.
    """

    def __init__(self, engine: Engine, ticket: Ticket, metrics: Metrics, budget: Budget) -> None:
        self.choices: Sequence[Choice] = ()
        self.stream = False
        self.failure: ApiError | None = None
        # Called when the request has lost its share of the budget, and must let go of its reply.
        self.on_drop: Callable[[], None] = lambda: None
        self._engine, self._ticket, self._metrics = engine, ticket, metrics
        self._share = budget.open(on_drop=self._dropped)
        self._arrival = time.perf_counter()
        self._loop = asyncio.get_running_loop()
        self._posted: collections.deque[tuple[int, Delta, float]] = collections.deque()
        self._will_collect = False
        self._backlog = Backlog()
        self._arrived = asyncio.Event()
        self._handles: list[RequestHandle] = []
        self._times: list[SequenceTimes] = []
        self._num_running = 0
        self._n = 1

    def reserve(self, num_bytes: int) -> None:
        """Counts memory that the request holds until it closes. Raises if there is no room."""
        self._share.add(num_bytes)
        if self.failure is not None:
            raise self.failure

    def plan(self, request: GenerationRequest, choices: Sequence[Choice]) -> None:
        num_tokens = sum(len(choice.prompt_ids) for choice in choices)
        self._ticket.grow(len(choices), num_tokens)
        num_top = request.params.prompt_logprobs
        self.reserve(0 if num_top is None else num_tokens * Logprobs.row_bytes(num_top))
        self.choices, self.stream, self._n = choices, request.stream, request.n
        self._times = [SequenceTimes(self._arrival) for _ in choices]
        self._num_running = len(choices)

    def submit(self, grammar: Grammar | None) -> None:
        for choice in self.choices:
            if choice.index % self._n == 0:
                prompt = self._engine.prepare_prompt(choice.prompt_ids)
            self._times[choice.index].queued = time.perf_counter()
            handle = self._engine.submit(
                prompt,
                choice.params,
                functools.partial(self._post, choice.index),
                starts_in_reasoning=choice.starts_in_reasoning,
                grammar=grammar,
            )
            self._handles.append(handle)

    @property
    def finished(self) -> bool:
        """Whether every event has been taken."""
        return not (self._num_running or self._backlog or self.failure)

    async def wait(self) -> None:
        """Until there is an event to take, or a failure. Safe to cancel."""
        await self._arrived.wait()
        self._arrived.clear()

    def take_events(self) -> Iterator[Event]:
        """The events that have arrived, made one at a time. Raises if a sequence has failed."""
        while taken := self._backlog.take(all_of_it=self.stream):
            index, delta, num_bytes = taken
            yield self.choices[index].read(delta)
            # A whole reply keeps its events to the end.
            self._share.add(-num_bytes if self.stream else 0)
        if self.failure is not None:
            raise self.failure

    def fail(self, error: GlmError) -> None:
        if self._num_running or not self.choices:
            self._stop(ApiError.from_failure(error))

    def usage(self) -> Usage:
        return Usage.of(self.choices, self._n)

    def summary(self) -> dict[str, object]:
        """For the access line."""
        prompts = slice(None, None, self._n)
        fields: dict[str, object] = {
            "prompt_tokens": sum(len(choice.prompt_ids) for choice in self.choices[prompts]),
            "cached_tokens": sum(times.num_cached_tokens for times in self._times[prompts]),
            "completion_tokens": sum(times.num_tokens for times in self._times),
        }
        if started := [times for times in self._times if times.first_token]:
            first = min(started, key=lambda times: times.first_token)
            fields["queue"] = f"{first.admitted - first.queued:.3f}s"
            fields["first_token"] = f"{first.first_token - self._arrival:.3f}s"
        if self.failure is not None:
            fields["error"] = self.failure.code
        elif self._num_running:
            fields["error"] = "client_left"
        return fields

    def close(self) -> None:
        """Aborts whatever still runs, and gives back all that the request holds."""
        self._abort()
        self._share.close()
        self._backlog.clear()
        self.on_drop = lambda: None

    def _post(self, index: int, delta: Delta) -> None:
        """Runs on the engine's thread."""
        self._posted.append((index, delta, time.perf_counter()))
        if not self._will_collect:
            self._will_collect = True
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is listening.
                self._loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        self._will_collect = False
        for _ in range(len(self._posted)):
            index, delta, now = self._posted.popleft()
            if self.failure is not None or self._share.closed:
                continue
            if delta.finish_reason in ("error", "abort"):
                self.fail(delta.error or EngineError("The engine has been closed."))
                continue
            self._record(index, delta, now)
            self._share.add(self._backlog.put(index, delta, join=not self.stream))
            if self.stream and self._backlog.num_bytes > MAX_STREAM_BACKLOG_BYTES:
                self._share.drop()
        if self._backlog.has_ready:
            self._arrived.set()

    def _record(self, index: int, delta: Delta, now: float) -> None:
        times, choice = self._times[index], self.choices[index]
        if not times.first_token:
            self._ticket.prompt_read(len(choice.prompt_ids))
        self._metrics.record_delta(times, delta, now)
        if delta.finish_reason:
            times.finished = True
            self._num_running -= 1
            self._ticket.sequence_ended()
            self._metrics.record_end(times, delta.finish_reason, len(choice.prompt_ids))
            if not self._num_running:
                self._metrics.record_request(self._times, self._n, choice.params.max_tokens)

    def _dropped(self) -> None:
        message = (
            "The server holds too much unsent output, and this request held the most "
            "(--max-backlog-mib). Ask for fewer choices or log-probabilities, or read faster."
        )
        self._stop(ApiError(503, "backlog_full", message))
        self._backlog.clear()
        self.on_drop()

    def _stop(self, failure: ApiError) -> None:
        self.failure = self.failure or failure
        self._abort()
        self._arrived.set()

    def _abort(self) -> None:
        for handle, times in zip(self._handles, self._times):
            if not times.finished:
                times.finished = True
                handle.abort()
                self._metrics.finished["error" if self.failure else "abort"].inc()
        self._ticket.release()
