"""Pages come back from the host bit for bit, however late a copy or a rank is."""

import json

import jax
import numpy as np
import pytest

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError
from glm_jax._src.runner import host_memory
from tests.support.jobs import Host, free_port
from tests.support.offload import Rehearsal, size_in_gib


def rehearse(devices, size):
    rehearsal = Rehearsal(EngineConfig(kv_offloading_size=size), devices)
    try:
        return rehearsal.run(40)
    finally:
        rehearsal.close()


def cpu_grid(stages, ranks):
    return np.array(jax.devices("cpu")[: stages * ranks]).reshape(stages, ranks)


@pytest.mark.parametrize(("stages", "ranks"), [(1, 1), (2, 4)])
def test_one_copy_serves_all_the_ranks_of_a_stage(stages, ranks):
    assert rehearse(cpu_grid(stages, ranks), size_in_gib(stages)) > 40


@pytest.mark.parametrize(("size", "words"), [(1e-6, "holds no page"), (1e6, "on a host that has")])
def test_an_impossible_size_is_refused(size, words):
    with pytest.raises(ConfigError, match=words):
        rehearse(cpu_grid(1, 1), size)


def test_a_failed_copy_raises_and_does_not_hang(monkeypatch):
    monkeypatch.setattr(host_memory._CpuCopyStream, "wait", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rehearse(cpu_grid(1, 1), size_in_gib(1))


def job(folder, name, settings, **environment):
    return Host(folder, name, "-m", "tests.support.offload", json.dumps(settings), **environment)


def test_processes_of_one_host_wait_for_each_other(tmp_path):
    settings = {"tensor_parallel_size": 2, "kv_offloading_size": size_in_gib(1)}
    with job(tmp_path, "host", settings) as host:
        assert host.finish() == 0, host.stderr
        assert int(host.stdout.splitlines()[-1]) > 40


def test_each_host_keeps_a_copy_of_its_own(tmp_path):
    settings = {"tensor_parallel_size": 2, "kv_offloading_size": size_in_gib(2)}
    settings |= {"nnodes": 2, "master_port": free_port()}
    with (
        job(tmp_path, "first", settings) as first,
        job(tmp_path, "second", {**settings, "node_rank": 1}) as second,
    ):
        assert (first.finish(), second.finish()) == (0, 0), first.stderr + second.stderr
        assert int(first.stdout.splitlines()[-1]) > 40


@pytest.mark.gpu
def test_pinned_copies_on_a_gpu(monkeypatch):
    monkeypatch.delattr(host_memory, "_CpuCopyStream")
    assert rehearse(np.array([jax.devices()[:1]]), size_in_gib(1)) > 40


@pytest.mark.gpu
def test_processes_on_a_gpu_pin_the_same_memory(tmp_path):
    settings = {"tensor_parallel_size": 2, "share_gpu": True, "kv_offloading_size": size_in_gib(1)}
    with job(tmp_path, "host", settings, JAX_PLATFORMS="cuda,cpu") as host:
        assert host.finish() == 0, host.stderr
        assert int(host.stdout.splitlines()[-1]) > 40
