"""Starts a job's ranks, and makes each call on all of them."""

from __future__ import annotations

import atexit
import functools
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import numpy as np

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError, GlmError
from glm_jax._src.core.plan import TokenMasks
from glm_jax._src.distributed import devices, nccl, process
from glm_jax._src.distributed.channel import Message
from glm_jax._src.distributed.follower import follow
from glm_jax._src.distributed.leader import Followers
from glm_jax._src.runner.interface import ModelRunner
from glm_jax._src.weights.resolve import pin_revision

if TYPE_CHECKING:
    import jax

MakeRunner = Callable[[EngineConfig, np.ndarray], Any]
R = TypeVar("R")


class RankGroup(Generic[R]):
    """Rank 0's runner, and the processes that repeat whatever it is asked."""

    def __init__(self, runner: R, followers: Followers | None = None) -> None:
        self.runner = runner
        self._followers = followers
        self._closed = False

    @property
    def has_followers(self) -> bool:
        return self._followers is not None

    @property
    def on_all(self) -> R:
        """Stands for the runner: each method called on it goes through `call`."""
        return cast(R, _Calls(self.call))

    def call(self, target: process.Target, *args: Any) -> Any:
        """Calls the runner's method of that name, or `target(runner, *args)`, on every rank.

        Followers make their calls in order, and are not waited for. Returns rank 0's value.
        """
        if self._followers is not None:
            self.check()
            self._followers.send(Message.CALL, pickle.dumps((target, args), protocol=5))
        return process.invoke(self.runner, target, args)

    def post_masks(self: RankGroup[ModelRunner], masks: TokenMasks) -> None:
        """Unlike a call, this does not queue behind the launch of the step that waits for it."""
        if self._followers is not None:
            self._followers.send(Message.MASKS, pickle.dumps(masks, protocol=5))
        self.runner.post_masks(masks)

    def check(self) -> None:
        """Raises RankError once a rank has died or failed."""
        if self._followers is not None and self._followers.failure is not None:
            raise self._followers.failure

    def blame(self, error: BaseException) -> BaseException:
        """The cause to report for an error on rank 0: a lost rank also breaks its collectives."""
        if self._followers is None or isinstance(error, GlmError | KeyboardInterrupt):
            return error
        self._followers.wait_for_cause()
        return self._followers.failure or error

    def close(self, error: BaseException | None = None) -> None:
        """Ends the job. After an `error`, followers exit at once with a non-zero status."""
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        if self._followers is None:
            process.close_runner(self.runner)
        elif cause := error or self._followers.failure:
            self._followers.end(self.blame(cause))
        else:
            self._followers.ask_to_stop()
            process.close_runner(self.runner)
            devices.leave_grid()
            self._followers.wait_until_stopped()

    def __enter__(self) -> RankGroup[R]:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        cause = error and self.blame(error)
        self.close(cause)
        if cause is not None and cause is not error:
            raise cause from error


class _Calls:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)


def start(
    config: EngineConfig,
    *,
    mesh: jax.sharding.Mesh | None = None,
    processes: bool = False,
    make_runner: MakeRunner | None = None,
) -> RankGroup[Any]:
    """Builds `make_runner(config, devices)`, by default the model's runner, for every rank.

    Ranks are devices of this process or of `mesh`, unless `processes`, `share_gpu` or several hosts
    make each a process. On any host but the first, this follows the job and never returns.
    """
    make_runner = make_runner or _model_runner
    processes = processes or config.share_gpu or config.nnodes > 1
    if processes and mesh is not None:
        raise ConfigError("a mesh belongs to one process; it excludes share_gpu and nnodes")
    if config.node_rank > 0:
        follow(config)
    if not processes or devices.ranks_per_host(config) * config.nnodes == 1:
        grid = devices.local_grid(config, mesh)
        try:
            return RankGroup(make_runner(config, grid))
        except RuntimeError as error:
            if advice := nccl.advice(error):
                error.add_note(advice)
            raise

    devices.require_gpus(config, devices.gpu_count())
    config = pin_revision(config)
    followers = Followers(config, make_runner)
    group: RankGroup[Any] = RankGroup(None, followers)
    try:
        group.runner = make_runner(config, devices.join_grid(config, 0, followers.coordinator))
    except BaseException:
        with group:
            raise
    # Registered after jax's own clean-up, so that it runs before it.
    atexit.register(group.close)
    return group


def _model_runner(config: EngineConfig, grid: np.ndarray) -> ModelRunner:
    import jax

    from glm_jax._src.runner.runner import Runner

    if jax.sharding.get_abstract_mesh().empty:
        return Runner(config, grid)
    with jax.set_mesh(None):  # The caller's own mesh has no say in the engine's programs.
        return Runner(config, grid)
