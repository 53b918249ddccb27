"""Launches a step from a thread of its own."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class LaunchThread:
    """A constrained step waits on the device for masks that the engine's thread has yet to make.

    A launch can block until the step has run: on CPU, or on a GPU outside a CUDA graph. So the
    engine's thread must not be the one to make it. Unlike a thread of `concurrent.futures`, this
    one does not hold up the process's exit when a step is stuck.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="engine-launch", daemon=True).start()

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, function))
        return future

    def stop(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for future, function in iter(self._calls.get, None):
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
            # The step's arrays must not outlive their reader.
            del future, function
