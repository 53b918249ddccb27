"""The threads that take a request's heavy work off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")

# The most that a lane takes, as the bytes of body that would cost as much, and its threads. Large
# work has few: the event loop may wait for the GIL behind each of them in turn.
_LANES = {1 << 16: 4, 1 << 20: 2, float("inf"): 2}


class Workers:
    """Work queues only behind work of its own size, so a large request never holds up a small."""

    def __init__(self) -> None:
        self._lanes = {most: ThreadPoolExecutor(n, "prepare") for most, n in _LANES.items()}
        # Encoding holds the GIL, so a second thread would only take it from the engine more often.
        self._encoder = ThreadPoolExecutor(1, "encode")
        # A small schema can take long, so none is compiled in a lane.
        self._compiler = ThreadPoolExecutor(4, "compile")

    async def prepare(self, work: Callable[[], _Result], cost: int) -> _Result:
        lane = next(lane for most, lane in self._lanes.items() if cost <= most)
        return await asyncio.get_running_loop().run_in_executor(lane, work)

    async def compile(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._compiler, work)

    async def encode(self, work: Callable[[], _Result]) -> _Result:
        """For one piece of a large reply. Replies take turns."""
        return await asyncio.get_running_loop().run_in_executor(self._encoder, work)

    def close(self) -> None:
        for pool in (*self._lanes.values(), self._compiler, self._encoder):
            pool.shutdown(wait=False, cancel_futures=True)
