"""The files in which Linux describes a tray of two Grace CPUs and four GPUs."""

from glm_jax._src.core import host
from glm_jax._src.distributed import affinity

_GPUS = {"0008": "0-71", "0009": "0-71", "0018": "72-143", "001a": "72-143"}
# Each GPU's memory is a node without CPUs.
_NODES = {0: ("0-71", 480), 1: ("72-143", 480), **dict.fromkeys((2, 10, 18, 26), ("", 185))}


def write(root, path, value):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text(f"{value}\n")


def install(root, monkeypatch):
    for domain, cpus in _GPUS.items():
        write(root, f"sys/bus/pci/devices/{domain}:01:00.0/local_cpulist", cpus)
    for node, (cpus, gib) in _NODES.items():
        folder = f"sys/devices/system/node/node{node}"
        write(root, f"{folder}/cpulist", cpus)
        write(root, f"{folder}/meminfo", f"Node {node} MemTotal:   {gib << 20} kB")
    addresses = [f"0000{domain.upper()}:01:00.0" for domain in _GPUS]  # As the driver spells them.
    monkeypatch.setattr(host, "ROOT", root)
    monkeypatch.setattr(affinity, "_pci_address", addresses.__getitem__)
    return root
