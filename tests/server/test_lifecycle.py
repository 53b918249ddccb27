"""Disconnects, overload, slow work, engine faults and shutting down."""

import contextlib
import http.client
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError, RankError
from glm_jax._src.engine.engine import RequestHandle
from glm_jax._src.server import connections
from glm_jax._src.server.config import ServerConfig
from glm_jax._src.server.run import serve
from glm_jax._src.text.chat_template import ChatTemplate
from tests.support.chat_files import TEMPLATES
from tests.support.scripted_runner import POISON
from tests.support.scripted_server import events_of, wait_until


def connect(server):
    return http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)


def send(server, **body):
    """Sends a chat or completion request, and leaves its reply unread."""
    connection = connect(server)
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    connection.request("POST", route, json.dumps(body))
    return connection


def turn(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_disconnect_frees_the_slot_and_pages_within_two_steps(
    start_server, monkeypatch, phase, stream, template
):
    server = start_server(template, max_num_seqs=1)
    runner, stats = server.runner, server.engine.stats
    aborted, abort = threading.Event(), RequestHandle.abort
    monkeypatch.setattr(RequestHandle, "abort", lambda handle: (abort(handle), aborted.set()))
    runner.step_seconds = 0.02
    endless = {"ignore_eos": True, "max_tokens": 1000, "stream": stream}

    if phase == "queued":
        holder = send(server, prompt="a", **endless)
        wait_until(lambda: stats().num_running)
    client = send(server, messages=turn("7" * (3000 if phase == "prefill" else 5)), **endless)
    if phase == "queued":
        wait_until(lambda: stats().num_waiting)
    else:
        wait_until(lambda: any(p.decodes if phase == "decode" else p.chunks for p in runner.plans))
    # The device stands still, so the steps counted are the engine's and not the network's.
    runner.unblocked.clear()
    client.close()
    assert aborted.wait(30)
    launched = len(runner.plans)
    runner.unblocked.set()

    if phase == "queued":
        wait_until(lambda: not stats().num_waiting)
        assert len(runner.admissions) == stats().num_running == 1
        holder.close()
    wait_until(server.is_idle)
    assert phase == "queued" or len(runner.plans) <= launched + 2
    assert phase != "prefill" or not any(plan.decodes for plan in runner.plans)


@pytest.mark.parametrize("template", TEMPLATES)
def test_burst_is_refused_before_it_is_tokenized(start_server, monkeypatch, template):
    server = start_server(template, max_num_seqs=2, max_num_queued_reqs=2)
    tokenized, encode = [], ChatTemplate.encode
    monkeypatch.setattr(
        ChatTemplate, "encode", lambda *a, **k: tokenized.append(a) or encode(*a, **k)
    )
    server.runner.unblocked.clear()
    with ThreadPoolExecutor(20) as pool:
        replies = [pool.submit(server.chat, turn(f"{i} " * 1000)) for i in range(20)]
        wait_until(lambda: sum(reply.done() for reply in replies) == 16)
        assert server.http.get("/health").status_code == 200
        server.runner.unblocked.set()
    statuses = [(r.result().status_code, r.result().headers.get("retry-after")) for r in replies]
    assert sorted(statuses) == [(200, None)] * 4 + [(503, "1")] * 16
    assert len(tokenized) == 4


def test_queued_tokens_are_bounded_until_their_prompt_is_read(start_server):
    server = start_server(max_num_queued_tokens=100)
    server.runner.step_seconds = 0.01
    server.runner.unblocked.clear()
    with contextlib.closing(send(server, prompt=[7] * 100, ignore_eos=True, max_tokens=3000)):
        wait_until(lambda: server.runner.plans)
        assert server.complete().json()["error"]["code"] == "queue_full"
        server.runner.unblocked.set()
        wait_until(lambda: server.complete().status_code == 200)
        assert server.engine.stats().num_running >= 1


@pytest.mark.parametrize("template", TEMPLATES)
def test_connection_outlives_ten_idle_seconds_and_takes_eight_megabytes(start_server, template):
    server = start_server(template)
    with contextlib.closing(send(server, prompt="a")) as connection:
        connection.getresponse().read()
        time.sleep(10)
        # Reasoning before the last user turn is sent, but not rendered.
        past = {"role": "assistant", "content": "a", "reasoning": "x" * 8_000_000}
        body = {"messages": [past, {"role": "user", "content": "hi"}]}
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        assert connection.getresponse().status == 200


def test_huge_prompts_being_tokenized_stall_neither_streams_nor_health(start_server, monkeypatch):
    server = start_server(max_model_len=2**20)
    served, encode_batch = threading.Event(), server.tokenizer._encode_batch

    def slow_when_long(texts, **options):
        assert sum(map(len, texts)) < 10**6 or served.wait(60)
        return encode_batch(texts, **options)

    monkeypatch.setattr(server.tokenizer, "_encode_batch", slow_when_long)
    with ThreadPoolExecutor(6) as pool:
        huge = [
            pool.submit(server.complete, "Question" * 140_000, max_tokens=10**6) for _ in range(6)
        ]
        wait_until(lambda: server.server.service.limiter.num_sequences == 6)
        assert server.http.get("/health").status_code == 200
        assert events_of(server.complete(stream=True))[-1]["choices"][0]["finish_reason"]
        served.set()
    assert all("140000 in the prompt" in reply.result().text for reply in huge)


def test_stalled_upload_is_given_up(server, monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0.05)
    with contextlib.closing(connect(server)) as connection:
        connection.request("POST", "/v1/completions", "{", {"Content-Length": "100"})
        assert connection.getresponse().status == 408


def test_nan_logits_fail_only_their_own_request(server):
    server.script("junk")
    response = server.complete([POISON])
    assert (response.status_code, response.json()["error"]["code"]) == (500, "generation_failed")
    [event] = events_of(server.complete([POISON], stream=True))
    assert "NaN" in event["error"]["message"]
    assert server.complete().status_code == server.http.get("/health").status_code == 200


@pytest.mark.parametrize("fault", ["did not end", "rank 2 died"])
def test_stuck_step_or_dead_rank_fails_requests_and_health(start_server, monkeypatch, fault):
    def check():
        if fault == "rank 2 died" and server.runner.plans:
            raise RankError(fault)

    server = start_server(step_timeout=0.3 if fault == "did not end" else 300)
    monkeypatch.setattr(server.engine.ranks, "check", check)
    server.runner.unblocked.clear()
    [event] = events_of(server.complete(stream=True))
    assert fault in event["error"]["message"]
    assert server.http.get("/health").status_code == server.complete().status_code == 503
    wait_until(lambda: server.server.should_exit)


@pytest.mark.parametrize(("seconds", "status"), [(60, 200), (0.1, 503)])
def test_drain_refuses_new_requests_and_gives_open_ones_their_time(start_server, seconds, status):
    server = start_server()
    server.runner.unblocked.clear()
    with contextlib.closing(send(server, prompt="a")) as open_request:
        wait_until(lambda: server.runner.plans)
        server.server.drain(60)
        assert server.complete().json()["error"]["code"] == "shutting_down"
        assert server.http.get("/health").status_code == 503
        server.server.drain(seconds)
        if status == 200:
            server.runner.unblocked.set()
        assert open_request.getresponse().status == status
    wait_until(lambda: server.server.should_exit)


def test_port_in_use_is_found_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = ServerConfig(port=taken.getsockname()[1])
        with pytest.raises(ConfigError, match=r"Cannot listen on 127\.0\.0\.1"):
            serve(EngineConfig("/no/such/model"), config, processes=False)
