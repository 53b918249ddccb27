"""Keeps a rank on the CPUs beside its GPU. Every rank waits for the one that launches slowest."""

import contextlib
import ctypes
import logging
import os

from glm_jax._src.core import host

logger = logging.getLogger(__name__)

# A rank's threads launch, compile and serve. On fewer CPUs they would lose more than they gain.
_FEWEST_CPUS = 4


def cpus_near_gpu(ordinal: int) -> set[int]:
    """Empty if unknown. This goes by the PCI device: NVML's node on GB200 is the GPU's memory."""
    if not (address := _pci_address(ordinal)):
        return set()
    domain, rest = address.lower().split(":", 1)
    device = f"sys/bus/pci/devices/{int(domain, 16):04x}:{rest}"
    return host.parse_cpu_list(host.read_system_file(f"{device}/local_cpulist"))


def bind_to_gpu(ordinal: int) -> None:
    """Narrows this process's affinity, and never widens what `taskset` or a cgroup has set.

    Call it after starting other ranks, which would inherit it, and before jax allocates memory.
    """
    cpus = cpus_near_gpu(ordinal) & os.sched_getaffinity(0)
    if len(cpus) < _FEWEST_CPUS:
        return
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # The thread has ended, or a sandbox forbids this.
            os.sched_setaffinity(int(thread), cpus)
    logger.debug("bound to CPUs %s, beside GPU %d", host.format_cpu_list(cpus), ordinal)


def _pci_address(ordinal: int) -> str:
    driver = ctypes.CDLL("libcuda.so.1")
    device, address = ctypes.c_int(), ctypes.create_string_buffer(32)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), ordinal)
        or driver.cuDeviceGetPCIBusId(address, len(address), device)
    )
    return "" if failed else address.value.decode()
