"""Wall-clock timing of steps."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

Launched = TypeVar("Launched")


def time_steps(launched: Iterable[Launched], read: Callable[[Launched], object]) -> np.ndarray:
    """Seconds for each step but the first and the last, from the end of the step before it.

    Iterating over `launched` launches the steps. As in the engine, each is read once the next is
    launched, so host work counts where the device does not hide it.
    """
    steps, ends = iter(launched), []
    earlier = next(steps)
    for later in steps:
        read(earlier)
        ends.append(time.perf_counter())
        earlier = later
    read(earlier)
    return np.diff(ends)


def seconds_per_step(
    launch: Callable[[], Launched], read: Callable[[Launched], object], steps: int
) -> float:
    return float(time_steps((launch() for _ in range(steps + 2)), read).mean())


def time_in_turns(
    names: Sequence[str],
    launch: Callable[[str], Launched],
    read: Callable[[Launched], object],
    rounds: int,
    turns: int,
) -> dict[str, list[float]]:
    """Each contestant's mean seconds per step in each round, after one round of warm-up.

    In a turn each runs one step, in a shuffled order and without a pause. At its power limit a
    GPU's clock swings by several percent, but over many steps, so all feel the same.
    """
    in_order = np.tile(np.arange(len(names)), (1 + rounds, turns, 1))
    order = np.random.default_rng(0).permuted(in_order, axis=-1)
    seconds = time_steps((launch(names[i]) for i in [*order.flat, 0]), read)
    # The first step has no time, and belongs to the warm-up.
    seconds = np.append(np.nan, seconds)
    by_name = np.take_along_axis(seconds.reshape(order.shape), order.argsort(), axis=-1)
    return dict(zip(names, by_name[1:].mean(1).T.tolist(), strict=True))


def seconds_per_launch(
    launch: Callable[[], Launched], read: Callable[[Launched], object], steps: int
) -> float:
    """The median time that the host takes to launch a step, while the device is idle."""
    seconds = []
    for _ in range(steps):
        started = time.perf_counter()
        launched = launch()
        seconds.append(time.perf_counter() - started)
        read(launched)
    return float(np.median(seconds))
