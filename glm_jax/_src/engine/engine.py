"""The thread that schedules and launches steps, and the watchdog that outlives a stuck one."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from glm_jax._src import distributed
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import EngineError, GlmError
from glm_jax._src.core.plan import MAX_TICKET, Sizes
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.deltas import Delta, EngineStats
from glm_jax._src.engine.input_processor import InputProcessor, TokenIds
from glm_jax._src.engine.launch_thread import LaunchThread
from glm_jax._src.engine.progress_log import ProgressLog
from glm_jax._src.engine.request import Request
from glm_jax._src.engine.scheduler import Scheduler, Step
from glm_jax._src.engine.step_cost import StepCost
from glm_jax._src.engine.tokens import Tokens
from glm_jax._src.runner.interface import ModelRunner, StepInFlight
from glm_jax._src.text.grammar.matcher import Grammar

if TYPE_CHECKING:
    import jax

logger = logging.getLogger(__name__)

STEP_TIMEOUT_SECONDS = 300.0
_WATCH_INTERVAL_SECONDS = 0.1

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class RequestHandle:
    _engine: Engine
    _request: Request

    def abort(self) -> None:
        """Ends the request and frees its pages. Does nothing if it has ended already."""
        if self._request in self._engine._listeners:
            self._engine._abort(self._request)


# A step that is on the device, and its results to come.
_Unread = tuple[Step, StepInFlight]


class Engine:
    """Owns the ranks. Every method may be called from any thread."""

    def __init__(
        self,
        config: EngineConfig,
        ranks: distributed.RankGroup[ModelRunner],
        *,
        input_processor: InputProcessor | None = None,
        step_timeout: float = STEP_TIMEOUT_SECONDS,
    ) -> None:
        self.config = config
        self.ranks = ranks
        self.sizes: Sizes = ranks.runner.sizes
        self.input_processor = input_processor or InputProcessor(config)
        self.folder, self.tokenizer = self.input_processor.folder, self.input_processor.tokenizer
        self.vocab_size, self.max_model_len = (
            self.input_processor.vocab_size,
            self.sizes.max_model_len,
        )
        # Once set, the engine serves nothing more.
        self.failure: GlmError | None = None
        # Why it takes no request for now. Set it only while `draining`.
        self.refusal: str | None = None

        if config.synthetic_acceptance_length is not None:
            logger.warning(
                "--synthetic-acceptance-length %g keeps drafts whatever the model says: "
                "THE GENERATED TEXT IS WRONG. Use it only for timing.",
                config.synthetic_acceptance_length,
            )
        self.scheduler = self._new_scheduler()
        self._progress = ProgressLog(self.stats)
        self._step_timeout = step_timeout
        self._busy_since: float | None = None
        # Only the engine's thread touches the scheduler and the ranks. Others leave it work here.
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Guards the listeners, so that each request gets exactly one last delta.
        self._lock = threading.RLock()
        self._listeners: dict[Request, Callable[[Delta], None]] = {}
        # While `draining`: the requests that have come since, and what to set once all is idle.
        self._held: list[Request] | None = None
        self._on_idle: threading.Event | None = None
        self._ranks_lock = threading.RLock()
        self._stopping = threading.Event()
        self._closed = False
        self._mask_ticket = 0
        self._launch_thread = LaunchThread()
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch, name="engine-watchdog", daemon=True).start()

    @classmethod
    def start(
        cls,
        config: EngineConfig,
        *,
        mesh: jax.sharding.Mesh | None = None,
        processes: bool = False,
        input_processor: InputProcessor | None = None,
    ) -> Engine:
        """Starts the ranks, which load and compile the model, and an engine on them."""
        if input_processor is None and config.node_rank == 0:
            input_processor = InputProcessor(config)
        ranks = distributed.start(config, mesh=mesh, processes=processes)
        try:
            return cls(config, ranks, input_processor=input_processor)
        except BaseException as error:
            ranks.close(error)
            raise

    @property
    def num_open(self) -> int:
        return len(self._listeners)

    def check_prompt(self, token_ids: TokenIds, params: SamplingParams | None = None) -> np.ndarray:
        return self.input_processor.check_prompt(token_ids, self.max_model_len, params)

    def prepare_prompt(self, token_ids: TokenIds, params: SamplingParams | None = None) -> Tokens:
        """Checks and hashes a prompt once, for any number of `submit` calls."""
        return self.input_processor.prepare_prompt(token_ids, self.sizes, params)

    def submit(
        self,
        token_ids: TokenIds | Tokens,
        params: SamplingParams,
        on_delta: Callable[[Delta], None],
        *,
        starts_in_reasoning: bool = False,
        grammar: Grammar | None = None,
    ) -> RequestHandle:
        """Queues a request, or raises if it is invalid.

        `on_delta` runs on one of the engine's threads, so it must return quickly. `grammar` comes
        from `input_processor.grammars`, and takes the place of `params.structured_outputs`.
        """
        request = self.input_processor.make_request(
            token_ids, params, self.sizes, starts_in_reasoning, grammar
        )
        with self._lock:
            self._require_running()
            if self.refusal is not None and self._held is None:
                raise EngineError(self.refusal)
            self._listeners[request] = on_delta
            self._enqueue(request)
        return RequestHandle(self, request)

    def stats(self) -> EngineStats:
        return self.scheduler.stats()

    def reset_prefix_cache(self) -> None:
        """Forgets every cached page, on the device and the host. No request may be open."""

        def reset() -> None:
            if self.scheduler.has_requests:
                raise GlmError("the prefix cache cannot be reset while requests are open")
            self.scheduler.cache.clear()

        self.between_steps(reset)

    def between_steps(self, function: Callable[[], T]) -> T:
        """Runs `function` on the engine's thread, where it may use `ranks` and `scheduler`."""
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            self._busy_since = None
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self._inbox.put(run)
        while not concurrent.futures.wait([future], _WATCH_INTERVAL_SECONDS).done:
            self._require_running()
        return future.result()

    @contextlib.contextmanager
    def draining(self) -> Iterator[Callable[[], None]]:
        """Holds new requests back until the block ends. For one caller at a time.

        It yields a function that waits for the open ones. After that the caller may use `ranks`.
        """
        idle = threading.Event()

        def wait() -> None:
            while not idle.wait(_WATCH_INTERVAL_SECONDS):
                self._require_running()
            self._require_running()

        with self._ranks_lock:
            with self._lock:
                self._held = []
                self._inbox.put(lambda: setattr(self, "_on_idle", idle))
            try:
                yield wait
            finally:
                with self._lock:
                    held, self._held = self._held, None
                    for request in filter(self._listeners.__contains__, held):
                        self._enqueue(request)

    def close(self) -> None:
        """Aborts open requests, ends the ranks and frees the devices' memory."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._end_all(lambda request: request.cut_short("abort"))
        self._inbox.put(self._stopping.set)
        if threading.current_thread() is self._thread:
            # From a callback, or the garbage collector: the step in hand must end first.
            threading.Thread(target=self._close_ranks, name="engine-close").start()
        else:
            self._close_ranks()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _close_ranks(self) -> None:
        # After a failure, the thread may be stuck in a step for ever.
        while self._thread.is_alive() and self.failure is None:
            self._thread.join(_WATCH_INTERVAL_SECONDS)
        self._progress.finish()
        with self._ranks_lock:
            self.ranks.close(self.failure)

    def _enqueue(self, request: Request) -> None:
        if self._held is not None:
            self._held.append(request)
        elif self.refusal is not None:
            self._deliver(request, request.cut_short("error", EngineError(self.refusal)))
        else:
            self._inbox.put(lambda: self.scheduler.add(request))

    def _new_scheduler(self) -> Scheduler:
        offload, buckets = self.ranks.runner.offload, self.ranks.runner.buckets
        cost = StepCost.of_model(
            self.input_processor.model_config,
            self.config.tensor_parallel_size,
            [bucket.tokens for bucket in buckets if bucket.tokens_per_request is None],
        )
        return Scheduler(
            self.sizes,
            vocab_limit=self.input_processor.vocab_limit,
            num_host_pages=offload.num_pages if offload else 0,
            reload_batch=offload.batch_pages if offload else 0,
            cost=cost,
            long_prefill_token_threshold=self.config.long_prefill_token_threshold,
        )

    def _require_running(self) -> None:
        if self.failure is not None:
            raise EngineError(f"the engine has failed: {self.failure}")
        if self._closed:
            raise EngineError("the engine is closed")

    def _abort(self, request: Request) -> None:
        def abort() -> None:
            self.scheduler.remove(request)
            self._deliver(request, request.cut_short("abort"))

        self._inbox.put(abort)

    def _serve(self) -> None:
        try:
            self._run_steps()
        except BaseException as error:
            self._fail(self.ranks.blame(error))
        finally:
            self._launch_thread.stop()

    def _run_steps(self) -> None:
        unread: _Unread | None = None
        while True:
            if unread is None and not self.scheduler.has_requests:
                self._busy_since = None
                if self._on_idle is not None:
                    self._on_idle.set()
                self._inbox.get()()
            while not self._inbox.empty():
                self._inbox.get()()
            self._busy_since = time.monotonic()
            if self._stopping.is_set():
                break
            step = self.scheduler.schedule()
            if step.moves:
                self.ranks.on_all.move_pages(step.moves)
            advance = self._advance_with_masks if step.is_constrained else self._advance
            pending = advance(step, unread)
            unread = None if pending is None else (step, pending)
        if unread is not None and self.failure is None:
            unread[1].result()

    def _advance(self, step: Step, unread: _Unread | None) -> StepInFlight | None:
        """Queues `step` on the device, and only then waits for the step before it."""
        plan = step.plan()
        pending = None if plan is None else self.ranks.on_all.launch(plan)
        for request, delta in self._commit(unread):
            self._deliver(request, delta)
        return pending

    def _advance_with_masks(self, step: Step, unread: _Unread | None) -> StepInFlight | None:
        """As `_advance`. The masks need the step before, and are made while `step` runs."""
        self._mask_ticket = self._mask_ticket % MAX_TICKET + 1
        plan = step.plan(self._mask_ticket)
        assert plan is not None  # A constrained step has requests.
        launch = self._launch_thread.submit(lambda: self.ranks.on_all.launch(plan))
        deltas = self._commit(unread)
        self.ranks.post_masks(self.scheduler.token_masks(step, self._mask_ticket))
        for request, delta in deltas:
            self._deliver(request, delta)
        return launch.result()

    def _commit(self, unread: _Unread | None) -> list[tuple[Request, Delta]]:
        return [] if unread is None else self.scheduler.commit(unread[0], unread[1].result())

    def _deliver(self, request: Request, delta: Delta) -> None:
        with self._lock:
            listener = self._listeners.get(request)
            if listener is None:
                return
            if delta.finish_reason:
                del self._listeners[request]
            try:
                listener(delta)
            except Exception:
                logger.exception("A request's callback raised, so the request is dropped")
                self._listeners.pop(request, None)
                self._abort(request)

    def _end_all(self, last_delta: Callable[[Request], Delta]) -> None:
        for request in list(self._listeners):
            self._deliver(request, last_delta(request))

    def _watch(self) -> None:
        # Not until `_stopping`: the last step before a close can get stuck too.
        while self._thread.is_alive() and self.failure is None:
            self._thread.join(_WATCH_INTERVAL_SECONDS)
            try:
                self.ranks.check()
            except GlmError as error:
                self._fail(error)
            busy_since = self._busy_since
            if busy_since is not None and time.monotonic() - busy_since > self._step_timeout:
                self._fail(EngineError(f"a step did not end in {self._step_timeout:g} seconds"))
            self._progress.tick()

    def _fail(self, cause: BaseException) -> None:
        if isinstance(cause, EngineError):
            failure = cause
        elif isinstance(cause, GlmError):
            failure = EngineError(str(cause))
        else:
            failure = EngineError(f"a step failed: {type(cause).__name__}: {cause}")
        with self._lock:
            if self.failure is not None:
                return
            self.failure = failure
            traceback = None if isinstance(cause, GlmError) else cause
            logger.error("The engine has failed: %s", failure, exc_info=traceback)
            self._end_all(lambda request: request.cut_short("error", failure))
        self._inbox.put(self._stopping.set)
