"""Runs scenarios of `exchange_scenarios` with one process for each rank, on CPU or on one GPU."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import jax

from tests.support import exchange, exchange_scenarios

# NCCL refuses two ranks on one GPU unless it takes them for different hosts.
_SHARED_GPU = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def run_ranks(ranks, platform, scenarios, timeout=240):
    """Each rank's exit status and output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    logs = [tempfile.TemporaryFile("w+") for _ in range(ranks)]  # noqa: SIM115
    processes = []
    try:
        for rank, log in enumerate(logs):
            # As in `join_grid`: between CPU processes, cached programs hang in jax 0.12.
            settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
            if platform == "gpu":
                settings = _SHARED_GPU | {"NCCL_HOSTID": f"rank{rank}"}
            command = [sys.executable, "-m", __name__, str(port), str(ranks), str(rank), *scenarios]
            root = Path(__file__).parents[2]
            processes.append(
                subprocess.Popen(
                    command, cwd=root, env=os.environ | settings, stdout=log, stderr=log
                )
            )
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and any(p.poll() is None for p in processes):
            if any(process.poll() for process in processes):
                deadline = min(deadline, time.monotonic() + 20)
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    results = []
    for process, log in zip(processes, logs, strict=True):
        with log:
            log.seek(0)
            results.append((process.returncode, log.read()))
    return results


def assert_ranks_pass(ranks, platform, scenarios):
    names = [scenario.__name__ for scenario in scenarios]
    results = run_ranks(ranks, platform, names)
    for status, log in results:
        assert status == 0, _report(results)
        assert all(f"passed {name}" in log for name in names), _report(results)


def assert_killing_rank_2_ends_the_rest(platform):
    results = run_ranks(4, platform, [exchange_scenarios.rank_2_is_killed.__name__])
    for status, log in results[:2] + results[3:]:
        assert status == 1, _report(results)
        assert "RankError: rank 2 did not answer within 2 s" in log, _report(results)
        assert "finished step 2" in log and "finished step 3" not in log, _report(results)


def _report(results):
    return "\n".join(f"rank {rank}:\n{log[-3000:]}" for rank, (_, log) in enumerate(results))


def _rank_main(port, ranks, rank, *scenarios):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, int(ranks), int(rank), local_device_ids=[0], coordinator_bind_address=address
    )
    try:
        for scenario in scenarios:
            getattr(exchange_scenarios, scenario)(exchange.tp_mesh(int(ranks)))
            print("passed", scenario, flush=True)
    except Exception:
        traceback.print_exc()
        # Rank 0 hosts the coordinator, whose end would abort the others before they report.
        time.sleep(3 if rank == "0" else 0)
        # A normal exit would wait for every rank.
        os._exit(1)


if __name__ == "__main__":
    _rank_main(*sys.argv[1:])
