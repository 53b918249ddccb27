"""Ranks as CPU processes, on one host and on two: calls, clean ends, and every way to die."""

import json
import signal
import socket

import pytest

from tests.support.jobs import Host, free_port

# Generous for a loaded machine, and far below the 100 s after which jax itself gives up.
ENDS_WITHIN = 30


def toy(folder, scenario, environment=(), **settings):
    arguments = ("-m", "tests.support.toy_job", scenario, json.dumps(settings))
    return Host(folder, f"host{settings.get('node_rank', 0)}", *arguments, **dict(environment))


def test_a_followers_start_up_error_reaches_the_user_as_one_line(tmp_path):
    with toy(tmp_path, "add", tensor_parallel_size=2, model="broken on 1") as host:
        assert host.finish() == 1
        assert host.errors == ["rank 1 failed: shard-2.safetensors is cut short"]


def test_a_followers_exception_is_blamed_rather_than_the_collective_it_breaks(tmp_path):
    with toy(tmp_path, "raise", tensor_parallel_size=2) as host:
        assert host.finish() == 1
        (error,) = host.errors
        assert error.startswith("rank 1 failed: ZeroDivisionError")


@pytest.mark.parametrize(
    ("size", "victim", "how", "expected"),
    [
        (4, 2, signal.SIGKILL, "rank 2 was killed by signal SIGKILL"),
        (2, 1, signal.SIGTERM, "rank 1 was killed by signal SIGTERM"),
        (2, 0, signal.SIGKILL, "rank 0 died"),
    ],
)
def test_killing_a_rank_ends_the_others_inside_a_collective(tmp_path, size, victim, how, expected):
    with toy(tmp_path, "stuck", tensor_parallel_size=size) as host:
        host.wait_until(lambda: "[[" in host.stdout)
        host.ranks()[victim].send_signal(how)
        assert host.finish(ENDS_WITHIN) != 0
        (error,) = host.errors
        assert error.startswith(expected)


@pytest.mark.parametrize("victim", [0, 1])
def test_killing_a_host_ends_the_other_with_its_name(tmp_path, victim):
    cluster = {"nnodes": 2, "master_port": free_port()}
    with (
        toy(tmp_path, "stuck", tensor_parallel_size=2, **cluster) as first,
        toy(tmp_path, "stuck", node_rank=1, **cluster) as second,
    ):
        first.wait_until(lambda: "[[" in first.stdout)
        dead, survivor = (first, second) if victim == 0 else (second, first)
        dead.process.kill()
        assert survivor.finish(ENDS_WITHIN) == 1
        assert survivor.errors == [f"rank {victim} on host {victim} died or cannot be reached"]


def test_only_hosts_with_the_key_join_and_every_rank_makes_every_call_in_order(tmp_path):
    cluster = {"nnodes": 2, "master_port": free_port()}
    with toy(tmp_path, "add", tensor_parallel_size=2, pipeline_parallel_size=2, **cluster) as first:
        with toy(tmp_path, "add", {"GLM_JAX_CLUSTER_KEY": "x"}, node_rank=1, **cluster) as other:
            assert other.finish() == 1
            assert "has another key" in other.errors[0]
        first.wait_until(lambda: "lacks this job's key" in first.stderr)
        with toy(tmp_path, "add", node_rank=1, **cluster) as second:
            second.wait_until(lambda: "[[" in first.stdout)
            assert (first.finish(), second.finish()) == (0, 0)
            assert len(first.ranks()) == len(second.ranks()) == 2
        assert json.loads(first.stdout) == [[2, 2], 123 * (1 + 2 + 3 + 4)]
        assert (tmp_path / "glm-jax" / "cluster-key").stat().st_mode & 0o077 == 0


def test_cpu_ranks_cache_no_program_since_its_collectives_would_hang_at_the_next_start(tmp_path):
    (cache := tmp_path / "cache").mkdir()
    keep_all = {
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    with toy(tmp_path, "add", keep_all, tensor_parallel_size=2) as host:
        assert host.finish() == 0
    assert list(cache.glob("*-cache")) == []


def test_a_taken_master_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with toy(tmp_path, "add", tensor_parallel_size=2, nnodes=2, master_port=port) as host:
            assert host.finish() == 1
            assert f"--master-port {port}" in host.errors[0]


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", ["add", "stuck"])
def test_four_ranks_share_one_gpu_and_end_when_one_is_killed(tmp_path, scenario):
    on_gpu = {"JAX_PLATFORMS": "cuda,cpu"}
    with toy(tmp_path, scenario, on_gpu, tensor_parallel_size=4, share_gpu=True) as host:
        host.wait_until(lambda: "[[" in host.stdout)
        assert json.loads(host.stdout) == [[1, 4], 1230]
        if scenario == "add":
            assert host.finish() == 0
        else:
            host.ranks()[2].kill()
            assert host.finish(ENDS_WITHIN) == 1
            assert host.errors[0].startswith("rank 2 was killed")
