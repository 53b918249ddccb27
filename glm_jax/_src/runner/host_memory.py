"""Host memory that several processes map, and copies between it and a device."""

import ctypes
import mmap
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import jax
import numpy as np

from glm_jax._src.core.errors import ConfigError
from glm_jax._src.ops import native

# Destination address, source address, bytes.
Copy = tuple[int, int, int]

_TOUCHING_THREADS = 8


class HostMemory:
    """Anonymous memory, so that no /dev/shm limits it and a crash leaves nothing behind."""

    def __init__(self, size: int, descriptor: int = -1) -> None:
        self.descriptor = descriptor
        self.bytes = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        self.address: int = self.bytes.ctypes.data
        self._pinned_by: jax.Device | None = None

    @classmethod
    def shareable(cls, size: int) -> "HostMemory":
        descriptor = os.memfd_create("glm-jax-kv-offload")
        os.ftruncate(descriptor, size)
        return cls(size, descriptor)

    @classmethod
    def of_process(cls, size: int, pid: int, descriptor: int) -> "HostMemory":
        """Maps what another process of this user made with `shareable`."""
        return cls(size, os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR))

    def populate(self, part: int, parts: int) -> None:
        """Has the kernel supply a part of the pages, which pinning would do on one thread."""
        firsts = np.array_split(self.bytes[:: mmap.PAGESIZE], parts)[part]
        with ThreadPoolExecutor(_TOUCHING_THREADS) as pool:
            list(pool.map(lambda share: share.fill(0), np.array_split(firsts, _TOUCHING_THREADS)))

    def pin(self, device: jax.Device) -> None:
        """Lets every GPU of this process copy to and from the memory without the CPU."""
        native.require_cuda("--kv-offloading-size on a GPU")
        try:
            native.module().pin_host_memory(device.local_hardware_id, self.address, len(self.bytes))
        except RuntimeError as error:
            raise ConfigError(
                f"cannot pin {len(self.bytes) / 2**30:.1f} GiB of host memory ({error}); "
                "lower --kv-offloading-size"
            ) from None
        self._pinned_by = device

    def close(self) -> None:
        if self._pinned_by is not None:
            native.module().unpin_host_memory(self._pinned_by.local_hardware_id, self.address)
        if self.descriptor >= 0:
            os.close(self.descriptor)
        # The mapping ends with the last array that views it.
        del self.bytes


class CopyStream(Protocol):
    def enqueue(self, copies: Sequence[Copy]) -> None: ...

    def wait(self) -> None: ...


class _CpuCopyStream:
    def enqueue(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            ctypes.memmove(*copy)

    def wait(self) -> None:
        pass


def copy_stream(device: jax.Device) -> CopyStream:
    if device.platform == "cpu":
        return _CpuCopyStream()
    return native.module().CopyStream(device.local_hardware_id)
