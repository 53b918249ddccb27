"""One engine for each copy of the model on a caller's mesh, and the choice among them."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError, EngineError
from glm_jax._src.engine.deltas import Delta, EngineStats
from glm_jax._src.engine.engine import Engine, RequestHandle
from glm_jax._src.engine.input_processor import InputProcessor
from glm_jax._src.engine.jobs import Job
from glm_jax._src.engine.tokens import Tokens

if TYPE_CHECKING:
    import jax


class Replicas:
    def __init__(self, engines: Sequence[Engine]) -> None:
        self.engines = list(engines)
        # Memory may leave replicas with different limits, and a prompt must fit any of them.
        self.smallest = min(engines, key=lambda engine: engine.max_model_len)
        self._pause_lock = threading.Lock()
        self._pausing_thread: threading.Thread | None = None

    @classmethod
    def start(cls, config: EngineConfig, mesh: jax.sharding.Mesh | None) -> Replicas:
        meshes = [None] if mesh is None else _split_mesh(mesh, config)
        # One for all, or unseeded requests would draw the same seeds on every replica.
        processor = InputProcessor(config) if config.node_rank == 0 else None
        with contextlib.ExitStack() as started:
            engines = [
                started.enter_context(Engine.start(config, mesh=part, input_processor=processor))
                for part in meshes
            ]
            started.pop_all()
        return cls(engines)

    @contextlib.contextmanager
    def running(
        self, jobs: Sequence[Job], on_delta: Callable[[int, Delta], None]
    ) -> Iterator[None]:
        """Submits every choice of every job, and aborts those still open when the block ends.

        `on_delta` gets a job's number, and a delta whose `index` is the choice's.
        """
        self._refuse_waiting_for_itself()
        total = sum(engine.num_open for engine in self.engines) + sum(job.params.n for job in jobs)
        share = -(-total // len(self.engines))
        handles: list[RequestHandle] = []
        try:
            for number, job in enumerate(jobs):
                engine = None
                for index in range(job.params.n):
                    # Choices stay together while they fit, since they share their prompt's pages.
                    if engine is None or engine.num_open >= share:
                        engine = self._pick(job.tokens, share)

                    def deliver(delta: Delta, number: int = number, index: int = index) -> None:
                        delta.index = index
                        on_delta(number, delta)

                    handles.append(job.submit(engine, index, deliver))
            yield
        finally:
            for handle in handles:
                handle.abort()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for open requests to end, and holds new ones back until the block does."""
        self._refuse_waiting_for_itself()
        with self._pause_lock, contextlib.ExitStack() as pauses:
            self._pausing_thread = threading.current_thread()
            pauses.callback(setattr, self, "_pausing_thread", None)
            for wait in [pauses.enter_context(engine.draining()) for engine in self.engines]:
                wait()
            yield

    def stats(self) -> EngineStats:
        each = [dataclasses.asdict(engine.stats()) for engine in self.engines]
        return EngineStats(**{key: np.sum([s[key] for s in each], 0).tolist() for key in each[0]})

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for engine in self.engines:
                closing.callback(engine.close)

    def _refuse_waiting_for_itself(self) -> None:
        if self._pausing_thread is threading.current_thread():
            raise EngineError(
                "an iterator given to update_weights may not call this LLM: the call would wait "
                "for the update to end"
            )

    def _pick(self, tokens: Tokens, share: int) -> Engine:
        """Among those below their share: the one with most of the prompt cached, or the idlest."""

        def cost(engine: Engine) -> tuple[bool, int, int]:
            cache = engine.scheduler.cache
            cached_pages = bisect.bisect_left(tokens.keys, True, key=lambda key: key not in cache)
            return engine.num_open >= share, -cached_pages, engine.num_open

        return min(self.engines, key=cost)


def _split_mesh(mesh: jax.sharding.Mesh, config: EngineConfig) -> list[jax.sharding.Mesh]:
    """A replica's ranks lie along the axis named "tp" if it has their number, or else the last."""
    import jax

    size = config.tensor_parallel_size * config.pipeline_parallel_size
    if mesh.size <= size or mesh.is_multi_process:
        return [mesh]
    if mesh.size % size:
        raise ConfigError(
            f"a replica takes {size} devices, tensor_parallel_size times pipeline_parallel_size, "
            f"which does not divide the mesh's {mesh.size}"
        )
    devices = mesh.devices
    if mesh.shape.get("tp") == config.tensor_parallel_size:
        devices = np.moveaxis(devices, mesh.axis_names.index("tp"), -1)
    return [jax.sharding.Mesh(row, ("ranks",)) for row in devices.reshape(-1, size)]
