"""Start-up on a GB200 tray, with a made-up sysfs and injected errors in place of the hardware."""

import os
import platform
import threading

import jax
import pytest

from glm_jax._src import distributed
from glm_jax._src.core import host
from glm_jax._src.core.engine_config import GIB, EngineConfig
from glm_jax._src.core.errors import ConfigError
from glm_jax._src.distributed import affinity, devices, nccl, process
from tests.support.fake_tray import write


@pytest.fixture
def bound(tray, monkeypatch):
    """The CPUs that each thread is given."""
    calls = {}
    monkeypatch.setattr(os, "sched_setaffinity", calls.__setitem__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(144)))
    return calls


class Joined(Exception):
    pass


@pytest.mark.parametrize(("rank", "cpus"), [(1, "0-71"), (2, "72-143"), (7, "72-143")])
def test_a_rank_is_bound_beside_its_gpu_before_jax_starts(bound, monkeypatch, rank, cpus):
    def stop(*_):
        raise Joined

    monkeypatch.setattr(devices, "gpu_count", lambda: 4)
    monkeypatch.setattr(devices, "prepare_jax", stop)
    with pytest.raises(Joined):
        devices.join_grid(EngineConfig(tensor_parallel_size=8, nnodes=2), rank, "127.0.0.1:1")
    assert {thread.native_id for thread in threading.enumerate()} <= bound.keys()
    assert set(map(host.format_cpu_list, bound.values())) == {cpus}


@pytest.mark.parametrize(("allowed", "expected"), [("60-80,90", {"72-80,90"}), ("0-72", set())])
def test_binding_stays_within_the_users_affinity(bound, monkeypatch, allowed, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: host.parse_cpu_list(allowed))
    affinity.bind_to_gpu(3)
    assert set(map(host.format_cpu_list, bound.values())) == expected


def test_without_sysfs_nothing_is_bound_and_all_memory_counts(bound, monkeypatch, tmp_path):
    monkeypatch.setattr(host, "ROOT", tmp_path / "absent")
    affinity.bind_to_gpu(0)
    assert not bound
    assert host.memory_bytes() == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_the_gpus_memory_does_not_count_as_the_hosts(tray):
    assert host.memory_bytes() == 960 * GIB


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/pod/job", "pod/memory.max"),
        ("0::/", "memory.max"),
        ("5:cpu:/other\n4:memory:/docker/id", "memory/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_a_cgroup_above_ours_counts(tray, membership, file):
    write(tray, "proc/self/cgroup", membership)
    write(tray, "sys/fs/cgroup/pod/job/memory.max", "max")
    write(tray, f"sys/fs/cgroup/{file}", 100 * GIB)
    assert host.memory_bytes() == 100 * GIB


@pytest.mark.parametrize(
    ("machine", "version", "is_refused"),
    [("aarch64", "2.28.9", True), ("aarch64", "2.29.3", False), ("x86_64", "2.28.9", False)],
)
def test_an_nccl_that_can_hang_is_refused(monkeypatch, machine, version, is_refused):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(nccl, "installed", lambda: ("nvidia-nccl-cu13", version))
    config = EngineConfig(tensor_parallel_size=4)
    if is_refused:
        with pytest.raises(ConfigError, match=r"pip install 'nvidia-nccl-cu13>=2\.29\.3'"):
            devices.require_gpus(config, 4)
    else:
        devices.require_gpus(config, 4)
    devices.require_gpus(EngineConfig(), 4)  # One GPU needs no NCCL.


@pytest.mark.parametrize(
    ("warning", "remedy"),
    [
        ("Failed to bind NVLink SHARP (NVLS) Multicast memory", "NCCL_NVLS_ENABLE=0"),
        ("MNNVL (cliqueSize 8) is available but not working", "IMEX channel"),
    ],
)
def test_an_error_of_nccl_shows_its_warning_and_the_way_round(warning, remedy):
    def fail(*_):
        raise jax.errors.JaxRuntimeError(
            f"INTERNAL: NCCL operation failed: unhandled cuda error.\nLast NCCL warning '{warning}'"
        )

    with pytest.raises(jax.errors.JaxRuntimeError, match=remedy) as raised:
        distributed.start(EngineConfig(), make_runner=fail)
    line = process.describe_error(raised.value)
    assert warning in line and remedy in line and "\n" not in line


@pytest.mark.parametrize(("platforms", "warns"), [("", True), ("cpu", False)])
def test_running_on_the_cpu_of_a_gpu_machine_is_said(monkeypatch, caplog, platforms, warns):
    if jax.default_backend() != "cpu":
        pytest.skip("this runs on the GPU")
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    monkeypatch.setattr(devices, "_driver_gpu_count", lambda: 4)
    distributed.start(EngineConfig(), make_runner=lambda *_: None)
    assert ("has 4 GPU(s), and the model will run on its CPU" in caplog.text) == warns
