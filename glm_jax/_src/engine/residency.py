"""Changes what the devices hold, between requests: new weights, sleep and waking."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from glm_jax._src.core.errors import ConfigError
from glm_jax._src.engine.replicas import Replicas
from glm_jax._src.runner.interface import ModelRunner

if TYPE_CHECKING:
    from glm_jax._src.weights.arrays import ArraySource, Piece


class Residency:
    """Every method waits for open requests to end. Those that come meanwhile wait for it."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self.is_sleeping = False

    def update_weights(self, weights: Any) -> None:
        self._require_one_process("update_weights")
        pairs = self._source.check(weights)
        with self._changing():
            # Before an iterator makes its first array, which would take the stacks' old place.
            self._on_ranks(lambda runner: runner.reserve_weights())
            has_written = False
            try:
                for piece in self._source.pieces(pairs):
                    has_written = True
                    self._write(piece)
                    del piece  # Or it would live on while the caller makes the next.
                self._on_ranks(lambda runner: runner.wait_for_weights())
            except BaseException:
                if has_written:
                    self._source.forget()
                raise
            finally:
                if has_written:
                    self._clear_caches()
            if has_written and not self.is_sleeping:
                # Loading any program, ours or the trainer's, throws the steps' CUDA graphs away.
                self._on_ranks(lambda runner: runner.warm_up())

    def sleep(self, level: int) -> None:
        if level not in (1, 2):
            raise ConfigError(f"level must be 1 (the cache) or 2 (the weights too), not {level!r}")
        if level == 2:
            self._require_one_process("sleep(level=2)")
        with self._changing():
            self.is_sleeping = True
            self._clear_caches()
            if level == 2:
                self._source.forget()
            self._on_ranks(lambda runner: runner.sleep(level == 2))

    def wake_up(self) -> None:
        with self._changing():
            if self.is_sleeping:
                self._on_ranks(lambda runner: runner.wake_up())
                self.is_sleeping = False

    @functools.cached_property
    def _source(self) -> "ArraySource":
        return self._replicas.engines[0].ranks.runner.layout.array_source()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._replicas.paused():
            try:
                yield
            finally:
                refusal = self._refusal()
                for engine in self._replicas.engines:
                    engine.refusal = refusal

    def _refusal(self) -> str | None:
        if self.is_sleeping:
            return "the engine is asleep; call wake_up() first"
        if "_source" in vars(self) and (missing := self._source.missing):
            return (
                "after a failed update or sleep(level=2), the engine needs whole weights from "
                f"update_weights(); it still lacks {len(missing):,} tensor(s), such as {missing[0]}"
            )
        return None

    def _write(self, piece: "Piece") -> None:
        import jax  # Loaded by now, though not by this module's importers.

        # The caller may be inside the `jax.set_mesh` of its own program.
        with jax.set_mesh(None):
            for engine in self._replicas.engines:
                engine.ranks.on_all.write_weights(piece)

    def _on_ranks(self, action: Callable[[ModelRunner], None]) -> None:
        for engine in self._replicas.engines:
            engine.between_steps(functools.partial(action, engine.ranks.on_all))

    def _clear_caches(self) -> None:
        for engine in self._replicas.engines:
            engine.reset_prefix_cache()

    def _require_one_process(self, what: str) -> None:
        if self._replicas.engines[0].ranks.has_followers:
            raise ConfigError(
                f"{what} needs all ranks in this process, without share_gpu or nnodes"
            )
