"""`glm-jax serve` with a process for each rank, as on GPUs. The runner is scripted."""

import json
import sys
import time

import httpx
import psutil
import pytest
from serving.process import running_server

from tests.support.chat_files import REPOSITORY
from tests.support.scripted_server import wait_until

IMPATIENT = (
    "import runpy; from glm_jax._src.distributed import leader\n"
    "leader.SILENCE_SECONDS = leader.LOADING_SILENCE_SECONDS = 5\n"
    "runpy.run_module('tests.support.scripted_runner', run_name='__main__')"
)
SERVE = [sys.executable, "-c", IMPATIENT, "serve"]


@pytest.fixture
def job(tmp_path, monkeypatch):
    """The server and its other rank, which must both be gone after the test."""
    monkeypatch.chdir(REPOSITORY)
    command = [*SERVE, "-tp", "2", "--distributed-executor-backend", "mp"]
    with running_server(command, tmp_path / "log") as server:
        [rank] = psutil.Process(server.process.pid).children()
        yield server, rank
        assert server.process.poll() is not None
        wait_until(lambda: not rank.is_running())
    assert "Traceback" not in (tmp_path / "log").read_text()


def last_event(server, max_tokens, after_first_event):
    body = {"prompt": "a", "max_tokens": max_tokens, "stream": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=60) as response:
        lines = filter(None, response.iter_lines())
        next(lines)
        after_first_event()
        *_, last, done = lines
    assert done == "data: [DONE]"
    return json.loads(last.removeprefix("data: "))


def test_sigterm_drains_and_then_ends_every_rank(job):
    server, _ = job
    event = last_event(server, 150, server.process.terminate)
    assert event["choices"][0]["finish_reason"] == "length"
    assert server.process.wait(60) == 0


def test_killed_rank_fails_the_stream_and_the_process(job, tmp_path):
    server, rank = job
    assert "rank 1" in last_event(server, 4000, rank.kill)["error"]["message"]
    assert server.process.wait(60) != 0
    assert "rank 1" in (tmp_path / "log").read_text()


def test_suspended_rank_of_an_idle_server_is_named_and_killed(job, tmp_path):
    server, rank = job
    rank.suspend()
    with httpx.Client(base_url=server.url, trust_env=False, verify=False) as http:
        wait_until(lambda: time.sleep(0.1) or http.get("/health").status_code == 503, 60)
    assert server.process.wait(60) == 1
    last = (tmp_path / "log").read_text().splitlines()[-1]
    assert last.startswith("glm-jax: error: rank 1 stopped answering")
