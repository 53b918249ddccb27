"""No client harms another. These check bounds and outcomes; scripts/bench_greedy.py has times."""

import asyncio
import contextlib
import gc
import http.client
import json
import random
import socket
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pydantic_core
import pytest
from serving import greedy_clients
from serving.process import running_server

from glm_jax._src.engine import scheduler
from glm_jax._src.engine.input_processor import InputProcessor
from glm_jax._src.server import connections, generation, tokenization
from glm_jax._src.server.completions import logprobs
from glm_jax._src.text import large_json
from tests.support.chat_files import REPOSITORY
from tests.support.scripted_server import HELLO, wait_until

COMPLETIONS = "/v1/completions"
ENDLESS = {"ignore_eos": True, "stream": True}
# A request of each API for `n` tokens.
BODIES = {
    "/v1/chat/completions": lambda n: {"messages": HELLO, "max_tokens": n},
    "/v1/messages": lambda n: {"messages": HELLO, "max_tokens": n},
    "/v1/responses": lambda n: {"input": HELLO, "max_output_tokens": n},
}


@pytest.fixture
def dial():
    """Opens sockets that take next to nothing unless they are read."""
    with contextlib.ExitStack() as stack:

        def connect(server, data=b""):
            # Accepted sockets inherit this, so the kernel hides little of a backlog.
            server.server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
            link = stack.enter_context(socket.socket())
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            link.settimeout(30)
            link.connect(server.server._listener.getsockname())
            link.sendall(data)
            return link

        yield connect


def post(path, body=b"", length=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: h\r\nContent-Length: {length or len(data)}\r\n\r\n"
    return head.encode() + data


def reply_on(link):
    response = http.client.HTTPResponse(link)
    response.begin()
    return response


def was_cut(link):
    try:
        reply_on(link).read()
    except (http.client.IncompleteRead, ConnectionError):
        return True
    return False


@pytest.mark.parametrize("path", BODIES)
def test_unread_stream_frees_its_place_when_it_ends_and_loses_nothing(start_server, dial, path):
    server = start_server(max_num_seqs=1, max_num_queued_reqs=0)
    server.script("qz" * 2000, tokens_per_step=2)
    link = dial(server, post(path, BODIES[path](4000) | ENDLESS))
    wait_until(lambda: server.engine.stats().generation_tokens == 4000 and server.is_idle())
    assert server.http.get("/load").json() == {"server_load": 1}
    assert server.complete().status_code == 200

    events = [json.loads(line[6:]) for line in reply_on(link) if line.startswith(b"data: {")]
    deltas = (
        json.dumps(e["choices"][0]["delta"] if "choices" in e else e.get("delta")) for e in events
    )
    # Chat completions carry reasoning under two names.
    assert sum(delta.count("z") for delta in deltas) in (2000, 4000)
    wait_until(lambda: not server.server.service.backlog.used)


def test_stream_that_falls_too_far_behind_is_cut(start_server, dial, monkeypatch):
    monkeypatch.setattr(generation, "MAX_STREAM_BACKLOG_BYTES", 1 << 20)
    server = start_server(max_num_seqs=32)
    body = {"prompt": "a", "n": 32, "logprobs": 20, "max_tokens": 4000}
    link = dial(server, post(COMPLETIONS, body | ENDLESS))
    wait_until(lambda: server.server.service.backlog.num_dropped and server.is_idle())
    assert server.engine.stats().generation_tokens < 32 * 4000 / 2
    assert was_cut(link)
    assert server.metrics()["glm_jax:backlog_bytes"] == 0


def test_request_that_holds_the_most_output_is_the_one_to_fail(start_server):
    server = start_server(max_num_seqs=33, max_backlog_mib=2, max_body_mib=1)
    with ThreadPoolExecutor() as pool:
        modest = pool.submit(server.complete, max_tokens=4000, ignore_eos=True)
        greedy = server.complete(n=32, logprobs=20, max_tokens=4000, ignore_eos=True)
    assert (greedy.status_code, greedy.json()["error"]["code"]) == (503, "backlog_full")
    assert modest.result().json()["usage"]["completion_tokens"] == 4000
    # Scores of a prompt are counted before the engine makes them.
    launched = len(server.runner.plans)
    assert server.complete([7] * 4000, n=2, prompt_logprobs=20).status_code == 503
    assert len(server.runner.plans) == launched


@pytest.mark.parametrize("path", [*BODIES, "/tokenize"])
def test_reader_that_takes_nothing_is_cut_off(start_server, dial, monkeypatch, path):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0.3)
    server = start_server()
    server.script("q" * 4000, tokens_per_step=2)
    body = BODIES[path](4000) | ENDLESS if path in BODIES else {"prompt": "q" * 100_000}
    link, service = dial(server, post(path, body)), server.server.service
    wait_until(lambda: service.backlog.used)
    wait_until(lambda: not len(server.server.connections) and not service.backlog.used)
    assert was_cut(link)
    wait_until(server.is_idle)


def test_prompt_logprobs_are_encoded_off_the_loop_in_less_memory_than_their_text(
    server, dial, monkeypatch
):
    threads, finite = set(), logprobs.finite
    monkeypatch.setattr(
        logprobs, "finite", lambda x: threads.add(threading.current_thread().name) or finite(x)
    )
    request = post(COMPLETIONS, {"prompt": [77] * 3000, "prompt_logprobs": 20, "max_tokens": 1})
    gc.collect()
    tracemalloc.start()
    try:
        response = reply_on(dial(server, request))
        size = sum(map(len, iter(lambda: response.read(1 << 14), b"")))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size > 3000 * 21 * 50 and peak < 1.25 * size
    assert threads == {"encode_0"}


def test_prompt_is_checked_and_hashed_once_for_all_its_choices(server, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_MATCHED_PAGES", 80)
    first_step = len(server.runner.plans)
    calls, prepare = [], InputProcessor.prepare_prompt
    monkeypatch.setattr(InputProcessor, "prepare_prompt", lambda *a: calls.append(a) or prepare(*a))
    reply = server.complete([[7] * 3000, [8] * 3000], n=128, max_tokens=1).json()
    assert len(reply["choices"]) == 256 and len(calls) == 2
    # Each finds 46 pages, so the host's work on them is spread over the steps.
    steps = server.runner.plans[first_step:]
    assert max(sum(a.token_ids[0] == 7 for a in plan.admissions) for plan in steps) <= 2


def test_small_bodies_that_ask_for_much_do_not_hold_up_a_small_request(server, monkeypatch):
    entered, served, prepare = [], threading.Event(), InputProcessor.prepare_prompt

    def slow(*arguments):
        entered.append(None)
        assert served.wait(60)
        return prepare(*arguments)

    monkeypatch.setattr(InputProcessor, "prepare_prompt", slow)
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(server.complete, [7] * 99, n=128, max_tokens=1) for _ in range(6)]
        wait_until(lambda: len(entered) >= 2)
        assert server.http.post("/tokenize", json={"prompt": "hi"}, timeout=30).status_code == 200
        served.set()
    assert {reply.result().status_code for reply in replies} == {200}


def test_more_requests_than_file_descriptors_get_a_503_and_health_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    serve = [sys.executable, "-m", "tests.support.scripted_runner", "serve"]

    async def flood(url):
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
            body = {"prompt": "a", "max_tokens": 4000} | ENDLESS
            replies = await asyncio.gather(
                *(session.post(COMPLETIONS, json=body) for _ in range(550))
            )
            assert (await session.get("/health")).status == 200
            for reply in replies:
                reply.close()
            return [(reply.status, reply.headers.get("Retry-After")) for reply in replies]

    limited = ["sh", "-c", 'ulimit -n 512 && exec "$@"', "sh", *serve]
    with running_server(limited, tmp_path / "log") as server:
        outcomes = asyncio.run(flood(server.url))
    assert set(outcomes) == {(200, None), (503, "1")}
    assert 100 < outcomes.count((200, None)) <= 512 - 320
    assert "room for 192 connections" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("sent", [b"", b"GET /hea", b"GET /live HTTP/1.1\r\nHost: h\r\n\r\n"])
def test_connection_without_whole_headers_is_closed(start_server, dial, monkeypatch, sent):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0.2)
    link = dial(start_server(), sent)
    if sent.endswith(b"\n"):
        assert reply_on(link).status == 200
        link.sendall(b"GET /hea")
    with contextlib.suppress(ConnectionResetError):
        assert link.recv(1) == b""


def test_connections_that_only_wait_give_way_to_a_request(start_server, dial):
    server = start_server(max_connections=2)
    pool = server.server.connections
    uploading = [dial(server, post(COMPLETIONS, b"{", 100)) for _ in range(40)]
    wait_until(lambda: server.server.gate.uploads.budget.used == 40)
    for _ in range(40):
        dial(server)
    assert server.complete().status_code == 200
    assert len(pool) <= 2 + connections.SPARE_CONNECTIONS
    assert reply_on(uploading[0]).status == 503


@pytest.mark.parametrize("path", BODIES)
def test_unfinished_uploads_are_bounded_in_all_and_the_largest_give_way(start_server, dial, path):
    server = start_server(max_body_mib=1, max_upload_mib=2)
    budget = server.server.gate.uploads.budget
    links = [dial(server, post(path, b" " * 1_040_000, 1 << 20)) for _ in range(5)]
    wait_until(lambda: budget.num_dropped == 3 and budget.used == 2 * 1_040_000)
    assert server.complete(padding="x" * 50_000).status_code == 200
    wait_until(lambda: budget.used == 1_040_000)
    for link in links:
        link.sendall(b" " * ((1 << 20) - 1_040_000))
    assert sorted(reply_on(link).status for link in links) == [400, 503, 503, 503, 503]
    assert budget.used == 0


@pytest.mark.parametrize("path", [*BODIES, COMPLETIONS, "/tokenize", "/v1/messages/count_tokens"])
def test_ten_million_empty_lists_are_refused_unparsed(server, monkeypatch, path):
    monkeypatch.delattr(pydantic_core, "from_json")
    response = server.http.post(path, content=b'{"x": [' + b"[]," * 10**7 + b"0]}")
    assert response.status_code == 400
    assert f"limit of {large_json.MAX_NODES}" in response.json()["error"]["message"]


def test_json_inside_past_calls_is_counted_over_all_of_them(server, monkeypatch):
    monkeypatch.setattr(large_json, "MAX_NODES", 1000)
    call = {"function": {"name": "f", "arguments": json.dumps({"k": [[]] * 600})}}
    for count, status in ((1, 200), (2, 400)):
        history = [{"role": "assistant", "tool_calls": [call] * count}, *HELLO]
        response = server.http.post("/tokenize", json={"messages": history})
        assert response.status_code == status


def test_detokenized_text_is_bounded(server, monkeypatch):
    monkeypatch.setattr(tokenization, "MAX_TEXT_BYTES", 80)
    ids = server.tokenizer.encode("Question")
    statuses = [
        server.http.post("/detokenize", json={"tokens": ids * n}).status_code for n in (10, 11)
    ]
    assert statuses == [200, 400]


def test_the_benchmarks_clients_accept_a_sound_server(server):
    async def run_all():
        async with aiohttp.ClientSession(server.url) as session:
            target = greedy_clients.Target(server.url, session, random.Random(0), 0.002, 0.05)
            return [await client(target) for client in greedy_clients.CLIENTS]

    assert {"every token", "4 x 200", "1 x held"} < set(asyncio.run(run_all()))
    wait_until(server.is_idle)
