"""Host memory that a running step can read and write."""

import ctypes

import jax
import numpy as np

from glm_jax._src.core.errors import KernelUnavailableError
from glm_jax._src.ops import native

# What is allocated here starts with a header of this size and alignment.
HEADER_WORDS = 32
# A step that is still queued after a failure may use its memory at any time, so none is freed.
_CPU_MEMORIES: list[np.ndarray] = []


def has_mapped_memory(platform: str) -> bool:
    try:
        return native.has_cuda() or platform == "cpu"
    except KernelUnavailableError:
        return False


def allocate_mapped(device: jax.Device, words: int) -> np.ndarray:
    """Int32 zeros, which every device of the process sees at the host's address."""
    if device.platform == "cpu":
        memory = np.zeros(words + HEADER_WORDS, np.int32)
        _CPU_MEMORIES.append(memory)
        return memory[-memory.ctypes.data // 4 % HEADER_WORDS :][:words]
    address = native.module().allocate_mapped(device.local_hardware_id, 4 * words)
    memory = np.ctypeslib.as_array((ctypes.c_int32 * words).from_address(address))
    memory[:] = 0
    return memory
