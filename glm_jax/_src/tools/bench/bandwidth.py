"""The memory bandwidth that floors are computed from."""

import time

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.errors import EngineError
from glm_jax._src.ops import native
from glm_jax._src.ops.custom_call import cuda_call

_WORDS_PER_SUM = 1024
# Reads of the whole buffer in one launch, so that the launch itself hardly counts.
_PASSES = 16


def read_bandwidth(size_bytes: int = 2**30, repeats: int = 4) -> float:
    """The most bytes per second at which this process's first device reads random data."""
    words = size_bytes // 4
    data = jax.jit(jax.random.bits, static_argnums=1)(jax.random.key(0, impl="rbg"), (words,))
    uses_kernel = jax.default_backend() == "gpu" and native.has_cuda()
    read, passes = (jax.jit(read_kernel), _PASSES) if uses_kernel else (_sums, 1)
    if np.asarray(read(data)).sum(dtype=np.uint32) != np.asarray(_sums(data)).sum(dtype=np.uint32):
        raise EngineError("the bandwidth kernel did not read what XLA reads")

    def seconds_per_pass() -> float:
        started = time.perf_counter()
        jax.block_until_ready([read(data) for _ in range(repeats)])
        return (time.perf_counter() - started) / (repeats * passes)

    return size_bytes / min(seconds_per_pass() for _ in range(5))


def read_kernel(data: jax.Array) -> jax.Array:
    """Partial sums of uint32 `data`, whose length is a multiple of 16,384."""
    sums = jax.ShapeDtypeStruct((len(data) // _WORDS_PER_SUM,), jnp.uint32)
    return cuda_call("glm_read", [data], [sums], passes=np.int32(_PASSES))[0]


@jax.jit
def _sums(data: jax.Array) -> jax.Array:
    return data.reshape(-1, _WORDS_PER_SUM).sum(1, jnp.uint32)
