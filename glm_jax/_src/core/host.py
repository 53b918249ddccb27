"""What Linux says about this host's CPUs and memory."""

import os
import re
from pathlib import Path

# Tests put a made-up /sys and /proc here.
ROOT = Path("/")


def read_system_file(path: str | Path) -> str:
    """Empty if there is none, as in many containers."""
    try:
        return (ROOT / path).read_text().strip()
    except OSError:
        return ""


def parse_cpu_list(text: str) -> set[int]:
    """Reads the kernel's notation, such as 0-3,8."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in runs for cpu in range(int(first), int(last or first) + 1)}


def format_cpu_list(cpus: set[int]) -> str:
    firsts = sorted(cpu for cpu in cpus if cpu - 1 not in cpus)
    lasts = sorted(cpu for cpu in cpus if cpu + 1 not in cpus)
    return ",".join(f"{a}-{b}" if a < b else f"{a}" for a, b in zip(firsts, lasts))


def numa_nodes() -> dict[int, set[int]]:
    """The CPUs of each node that has any. On GB200 a GPU's memory is a node too, with none."""
    nodes = {
        int(node.name.removeprefix("node")): parse_cpu_list(read_system_file(node / "cpulist"))
        for node in (ROOT / "sys/devices/system/node").glob("node[0-9]*")
    }
    return {node: cpus for node, cpus in sorted(nodes.items()) if cpus}


def memory_bytes() -> int:
    """The memory beside the CPUs, or the limit of this process's cgroup if that is lower."""
    total = 0
    for node in numa_nodes():
        meminfo = read_system_file(f"sys/devices/system/node/node{node}/meminfo")
        total += sum(int(kib) * 1024 for kib in re.findall(r"MemTotal:\s*(\d+) kB", meminfo))
    total = total or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([total, *_cgroup_limits()])


def _cgroup_limits() -> list[int]:
    """Those of our group and of every group above it, under cgroup v2 and v1."""
    limits = []
    for line in read_system_file("proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                limits.append(read_system_file(Path("sys/fs/cgroup", mount, folder, file)))
    return [int(limit) for limit in limits if limit.isdecimal()]
