"""The memory bandwidth that floors are computed from."""

import functools
import itertools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.errors import EngineError
from glm_jax._src.ops import native
from glm_jax._src.ops.custom_call import cuda_call

_WARPS_PER_BLOCK = 16
# Reads of the whole buffer in one launch, and launches in a run, so that the host hardly counts.
_PASSES, _LAUNCHES = 15, 16


def read_bandwidth(size_bytes: int = 2**30) -> float:
    """The most bytes per second at which this process's first device reads random data."""
    data, device = _random_words(size_bytes // 4), jax.local_devices()[0]
    rates = [_rate(_sums, data, passes=1)]
    if device.platform == "gpu" and native.has_cuda():
        # How many loads in flight are fastest depends on the GPU.
        for per_sm, loads in itertools.product((1, 2, 4), (4, 8)):
            read = functools.partial(_read, blocks=per_sm * device.core_count, loads=loads)
            rates.append(_rate(read, data, _PASSES))
    return max(rates)


def _rate(read: Callable[[jax.Array], jax.Array], data: jax.Array, passes: int) -> float:
    expected = passes * int(np.asarray(_sums(data)).sum()) % 2**32
    if int(np.asarray(read(data)).sum()) % 2**32 != expected:
        raise EngineError("the bandwidth kernel did not read what XLA reads")
    # Streaming loads would never displace what the check left of `data` in L2, and would hit it.
    _random_words(len(data) // 4).block_until_ready()

    def seconds() -> float:
        started = time.perf_counter()
        jax.block_until_ready([read(data) for _ in range(_LAUNCHES)])
        return time.perf_counter() - started

    return _LAUNCHES * passes * data.nbytes / min(seconds() for _ in range(3))


def _read(data: jax.Array, blocks: int, loads: int) -> jax.Array:
    sums = jax.ShapeDtypeStruct((blocks * _WARPS_PER_BLOCK,), jnp.uint32)
    return cuda_call("glm_read", [data], [sums], passes=np.int32(_PASSES), loads=np.int32(loads))[0]


@jax.jit(static_argnums=0)
def _random_words(count: int) -> jax.Array:
    return jax.random.bits(jax.random.key(0, impl="rbg"), (count,))


@jax.jit
def _sums(data: jax.Array) -> jax.Array:
    return data.reshape(-1, 1024).sum(1, jnp.uint32)
