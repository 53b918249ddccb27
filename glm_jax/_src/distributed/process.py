"""What the processes of a job have in common: how they start and end."""

import contextlib
import dataclasses
import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import GlmError
from glm_jax._src.core.logs import LOG_LEVEL_VARIABLE
from glm_jax._src.distributed import nccl

logger = logging.getLogger(__name__)

Target = str | Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class RankInfo:
    """Where a follower finds rank 0, and which rank it asks to be."""

    address: str
    port: int
    key: str
    host: int
    # The first rank of each host is the process that the user started. It starts the others.
    index_on_host: int
    # A host may keep the model at a path of its own.
    model: str | None


@dataclasses.dataclass(frozen=True)
class Job:
    """What rank 0 tells a follower that has joined."""

    config: EngineConfig
    coordinator: str
    # Pickled apart: loading it imports jax, which must wait until its settings are made.
    make_runner: bytes


def invoke(runner: Any, target: Target, args: tuple[Any, ...]) -> Any:
    return getattr(runner, target)(*args) if isinstance(target, str) else target(runner, *args)


def close_runner(runner: Any) -> None:
    if hasattr(runner, "close"):
        runner.close()


def spawn(info: RankInfo) -> subprocess.Popen[bytes]:
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "glm_jax._src.distributed"],
        stdin=subprocess.PIPE,
        stdout=2,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        # A signal to the terminal's group must leave followers running while rank 0 drains.
        start_new_session=True,
    )
    assert child.stdin is not None
    # Not as an argument, where other users could read the key.
    with contextlib.suppress(BrokenPipeError), child.stdin:
        child.stdin.write(json.dumps(dataclasses.asdict(info)).encode())
    return child


def reap(children: Iterable[subprocess.Popen[bytes]], patience: float) -> None:
    """Waits for the children to exit, and kills those that have not after `patience` seconds."""
    deadline = time.monotonic() + patience
    for child in children:
        try:
            child.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(1)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = {int(known): known.name for known in signal.Signals}.get(-status, -status)
    hint = " (the system sends it when memory runs out)" if name == "SIGKILL" else ""
    return f"was killed by signal {name}{hint}"


def describe_error(error: BaseException) -> str:
    """An error as the user reads it. Its traceback goes to the debug log."""
    logger.debug("Traceback of the error", exc_info=error)
    if isinstance(error, GlmError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if explained := nccl.describe(error):
        return explained
    summary = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    if isinstance(error, OSError):
        return summary
    return f"{summary} ({LOG_LEVEL_VARIABLE}=debug shows the traceback)"


def print_error(message: str) -> None:
    # One write, so that the lines of several ranks do not mix.
    with contextlib.suppress(OSError):
        os.write(2, f"glm-jax: error: {message}\n".encode(errors="backslashreplace"))


def exit_now(status: int) -> NoReturn:
    """Exits without Python's clean-up, which waits for devices and peers that may be stuck."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
