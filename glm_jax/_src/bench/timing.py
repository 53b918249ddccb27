"""Wall-clock timing of steps, and the bandwidth that floors are computed from."""

import time
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

Launched = TypeVar("Launched")


def seconds_a_step(
    launch: Callable[[], Launched], read: Callable[[Launched], object], steps: int
) -> float:
    """Runs as the engine does, reading each step once the next is launched. Host work counts."""
    earlier, later = launch(), launch()
    read(earlier)
    started = time.perf_counter()
    for _ in range(steps):
        earlier, later = later, launch()
        read(earlier)
    elapsed = time.perf_counter() - started
    read(later)
    return elapsed / steps


def read_bandwidth(size_bytes: int = 2**30, repeats: int = 40) -> float:
    """Bytes a second at which this process's first device sums random data."""
    data = jax.jit(jax.random.bits, static_argnums=1)(jax.random.key(0), (size_bytes // 4096, 1024))
    total = jax.jit(lambda x: x.sum(1, jnp.uint32))

    def seconds_a_read() -> float:
        started = time.perf_counter()
        jax.block_until_ready([total(data) for _ in range(repeats)])
        return (time.perf_counter() - started) / repeats

    return size_bytes / min(seconds_a_read() for _ in range(4))
