"""Times JAX and torch code in the same way: many calls in one CUDA graph, by the wall clock."""

import functools
import importlib
import importlib.metadata
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.ops import native

Row = dict[str, Any]
TOKENS = (4, 12, 28)
PEER_VERSIONS: dict[str, str] = {}


class MissingPeerError(Exception):
    """A peer is not installed, so its race cannot run."""


def require_gpu() -> None:
    if jax.default_backend() != "gpu" or not native.has_cuda():
        sys.exit("this benchmark needs an NVIDIA GPU, and glm-jax built with nvcc")


def import_peer(module: str, distribution: str) -> ModuleType:
    try:
        peer = importlib.import_module(module)
    except ImportError as error:
        raise MissingPeerError(f"{error}: pip install {distribution}") from None
    PEER_VERSIONS[distribution] = importlib.metadata.version(distribution)
    return peer


def check_close(what: str, actual: Any, expected: Any, bound: float = 0.01) -> None:
    actual, expected = (np.asarray(array).astype(np.float32) for array in (actual, expected))
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not error < bound:
        raise AssertionError(f"{what} is off by {error:.2%}, so its time would mean nothing")


def time_jax(call: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> float:
    """Microseconds for `call(*one)`, over all of `arguments` in one executable.

    No two calls may have the same arguments, or XLA runs only one.
    """

    # One value of each result keeps its call alive. Returning them all would cost the host more
    # than a short kernel takes, and donating keeps the address stable for the graph's replay.
    @functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
    def step(last: jax.Array, arguments: Sequence[tuple[Any, ...]]) -> jax.Array:
        whole = [jax.lax.optimization_barrier(call(*one)) for one in arguments]
        return jnp.stack([result.ravel()[0].astype(jnp.float32) for result in whole])

    results = jnp.zeros(len(arguments), jnp.float32)

    def launch() -> None:
        nonlocal results
        results = step(results, arguments)

    launch()
    return median_microseconds(launch, lambda: jax.block_until_ready(results)) / len(arguments)


def time_torch(call: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> float:
    """The same for a torch function."""
    torch = import_peer("torch", "torch")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for one in arguments:
            call(*one)
    with torch.cuda.graph(graph, stream=stream):
        for one in arguments:
            call(*one)
    return median_microseconds(graph.replay, torch.cuda.synchronize) / len(arguments)


def median_microseconds(launch: Callable[[], object], wait: Callable[[], object]) -> float:
    """Of five runs of back-to-back launches, each about 15 ms long."""

    def run(launches: int) -> float:
        started = time.perf_counter()
        for _ in range(launches):
            launch()
        wait()
        return (time.perf_counter() - started) / launches

    run(2)
    launches = max(1, round(0.015 / run(2)))
    return statistics.median(run(launches) for _ in range(5)) * 1e6
