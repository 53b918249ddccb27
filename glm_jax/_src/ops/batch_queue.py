"""Hands each step its batch through a ring in host memory, which the step itself reads.

An array from the host would land at a new address each time, and its transfer takes the host as
long as the launch. `custom_calls/mailbox/batches.h` has the layout.
"""

import time

import jax
import numpy as np

from glm_jax._src.core.errors import EngineError
from glm_jax._src.ops import native
from glm_jax._src.ops.mapped_memory import HEADER_WORDS, allocate_mapped

# A power of two, so that the counters may wrap. The engine has two steps in flight.
_SLOTS = 16
_TIMEOUT_SECONDS = 600.0


class BatchQueue:
    """One device's. Each `put` must be followed by one program that calls `take_batch` once."""

    def __init__(self, device: jax.Device, max_words: int) -> None:
        memory = allocate_mapped(device, HEADER_WORDS + _SLOTS * max_words)
        memory[1:3] = _SLOTS, max_words
        self._taken = memory[:1].view(np.uint32)
        self._slots = memory[HEADER_WORDS:].reshape(_SLOTS, max_words)
        self._count = 0
        # For `take_batch`. As data, it leaves programs the same in every process.
        self.address = jax.device_put(np.array([memory.ctypes.data]).view(np.uint32), device)

    def put(self, batch: np.ndarray) -> None:
        """Waits only if the device is a whole ring behind."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while (self._count - int(self._taken[0])) % 2**32 >= _SLOTS:
            if time.monotonic() > deadline:
                raise EngineError(f"no step began in {_TIMEOUT_SECONDS:g} seconds")
            time.sleep(1e-4)
        self._slots[self._count % _SLOTS, : len(batch)] = batch
        self._count += 1

    def retract(self) -> None:
        """Takes back the last batch, whose program could not be launched."""
        self._count -= 1


def take_batch(address: jax.Array, words: int) -> jax.Array:
    """The first `words` of the oldest batch in the queue at `address`."""
    native.module()
    return jax.ffi.ffi_call("glm_take_batch", jax.ShapeDtypeStruct((words,), np.int32))(address)
