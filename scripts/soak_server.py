"""Loads a running server with good, bad, abandoned and greedy requests, and checks for losses.

    python scripts/soak_server.py http://127.0.0.1:8000 --minutes 30 --clients 64

It fails if a reply is cut short, a bad request gets anything but a 4xx, a page or a place in the
queue is still held at the end, or the memory of the serving process grows.
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import os
import random
import statistics
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

import aiohttp
from serving import greedy_clients
from serving.greedy_clients import Fault, read_metrics

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
MUST_END_AT_ZERO = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "glm_jax:open_sequences",
    "glm_jax:upload_bytes",
    "glm_jax:backlog_bytes",
)
MAX_MEMORY_GROWTH = 0.03
# The last aborts take a step or two.
SETTLE_SECONDS = 30.0
BAD_REQUESTS = [
    (COMPLETIONS, b'{"prompt": [2000000000]}'),
    (COMPLETIONS, b'{"prompt": ""}'),
    (COMPLETIONS, b'{"prompt": [[1, 2], []]}'),
    (COMPLETIONS, b'{"prompt": "a", "temperature": NaN}'),
    (COMPLETIONS, b'{"prompt": "a", "top_p": -1e300}'),
    (COMPLETIONS, b'{"prompt": "a", "max_tokens": 99999999999999999999}'),
    (COMPLETIONS, b'{"prompt": "a", "logit_bias": {"-1": 5}}'),
    (COMPLETIONS, b'{"prompt": "\\ud800"}'),
    (CHAT, b'{"messages": [{"role": "robot"}]}'),
    (CHAT, b'{"messages": ' + b"[" * 10_000),
    (CHAT, b"\xff\x00"),
    (MESSAGES, b'{"messages": [{"role": "user", "content": "a"}]}'),
    (MESSAGES, b'{"max_tokens": 1, "messages": [{"role": "user", "content": [{"type": 5}]}]}'),
    (f"{MESSAGES}/count_tokens", b'{"messages": []}'),
    (RESPONSES, b'{"input": "a", "previous_response_id": "resp_1"}'),
    (RESPONSES, b'{"input": [{"type": "function_call", "arguments": "{"}]}'),
]


def good_request(rng: random.Random, max_tokens: int) -> tuple[str, dict[str, Any]]:
    # A few shared openings hit the prefix cache; the rest churns it.
    text = f"Notes, part {rng.randrange(8)}. " * rng.randrange(12)
    text += " ".join(str(rng.randrange(1000)) for _ in range(rng.randrange(1, 20)))
    messages = [{"role": "user", "content": text}]
    choices = {
        "max_tokens": max_tokens,
        "return_token_ids": True,
        "n": rng.choice([1, 1, 1, 2]),
        "stream_options": {"include_usage": True},
    }
    bodies = {
        CHAT: choices | {"messages": messages},
        COMPLETIONS: choices | {"prompt": text, "logprobs": rng.choice([None, 2])},
        MESSAGES: {"messages": messages, "max_tokens": max_tokens},
        RESPONSES: {"input": messages, "max_output_tokens": max_tokens},
    }
    path, temperature = rng.choice(list(bodies)), rng.choice([0, 0.7, 1])
    common = {"ignore_eos": True, "temperature": temperature, "stream": rng.random() < 0.5}
    return path, bodies[path] | common


def events_of(path: str, data: bytes) -> list[dict[str, Any]]:
    """A stream's events, up to the one that holds the usage."""
    events = [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: {")]
    last = events[-1] if events else {}
    if error := last.get("response", last).get("error"):
        raise Fault(f"A stream failed: {error['message']}")
    if path == MESSAGES and last.get("type") == "message_stop":
        return events[:-1]
    if path == RESPONSES and last.get("type") == "response.incomplete":
        return [last["response"]]
    if path in (CHAT, COMPLETIONS) and data.endswith(b"data: [DONE]\n\n"):
        return events
    raise Fault(f"A stream from {path} lacks its last event.")


async def send_good(session: aiohttp.ClientSession, rng: random.Random) -> None:
    max_tokens = rng.randrange(1, 24)
    path, body = good_request(rng, max_tokens)
    async with session.post(path, json=body) as response:
        data = await response.read()
    if response.status != 200:
        raise Fault(f"A good request got {response.status}: {data[:200]!r}")
    events = events_of(path, data) if body["stream"] else [json.loads(data)]
    if path in (MESSAGES, RESPONSES):  # These give no token ids.
        counted = events[-1]["usage"]["output_tokens"]
        lengths = [counted]
    else:
        counted, lengths = events[-1]["usage"]["completion_tokens"], [0] * body["n"]
        for choice in (choice for event in events for choice in event["choices"]):
            lengths[choice["index"]] += len(choice["token_ids"])
    if set(lengths) != {max_tokens} or counted != sum(lengths):
        raise Fault(f"Asked for {max_tokens} tokens; got {lengths}, counted as {counted}.")


async def send_bad(session: aiohttp.ClientSession, rng: random.Random) -> None:
    path, data = rng.choice(BAD_REQUESTS)
    async with session.post(path, data=data) as response:
        await response.read()
    if not 400 <= response.status < 500:
        raise Fault(f"{data[:60]!r} got {response.status}.")


async def abandon(session: aiohttp.ClientSession, rng: random.Random) -> None:
    """Hangs up after 1 ms to 10 s, or some way into the stream."""
    path, body = good_request(rng, 500)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None if body["stream"] else 10 ** rng.uniform(-3, 1)):
            async with session.post(path, json=body) as response:
                for _ in range(rng.randrange(4)):
                    await response.content.readany()
                response.close()


async def attempt(name: str, action: Awaitable[Any], tally: dict[str, Any]) -> None:
    try:
        await action
        tally["requests"][name] += 1
    except (Fault, aiohttp.ClientError, OSError) as error:
        tally["faults"][f"{name}: {type(error).__name__}: {error}"] += 1
        await asyncio.sleep(0.5)


async def run_client(
    session: aiohttp.ClientSession, seed: int, deadline: float, pause: float, tally: dict[str, Any]
) -> None:
    rng = random.Random(seed)
    while time.monotonic() < deadline:
        [action] = rng.choices([send_good, abandon, send_bad], [6, 2, 2])
        await attempt(action.__name__, action(session, rng), tally)
        await asyncio.sleep(rng.uniform(0, 2 * pause))


async def run_greedy(
    target: greedy_clients.Target,
    clients: list[Any],
    deadline: float,
    pause: float,
    tally: dict[str, Any],
) -> None:
    for client in itertools.cycle(clients):
        if time.monotonic() >= deadline:
            return
        await attempt(client.__name__, client(target), tally)
        await asyncio.sleep(pause)


async def soak(
    url: str, seconds: float, num_clients: int, *, pause: float = 0, greedy_scale: float = 0
) -> dict[str, Any]:
    tally: dict[str, Any] = {"requests": collections.Counter(), "faults": collections.Counter()}
    async with aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=600),
        headers={"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', '')}"},
    ) as session:
        deadline, memory = time.monotonic() + seconds, []
        jobs = [run_client(session, i, deadline, pause, tally) for i in range(num_clients)]
        if greedy_scale:
            # Held for longer than the server's patience. The quiet ones take turns of their own.
            target = greedy_clients.Target(url, session, random.Random(0), greedy_scale, 90)
            quiet = [greedy_clients.silent_connections, greedy_clients.unfinished_uploads]
            loud = [client for client in greedy_clients.CLIENTS if client not in quiet]
            for group in (loud, quiet[:1], quiet[1:]):
                jobs.append(run_greedy(target, group, deadline, pause, tally))
        clients = asyncio.gather(*jobs)
        while time.monotonic() < deadline:
            metrics = await read_metrics(session)
            # Uploads come and go by the tens of MiB, and are checked apart.
            resident = metrics["process_resident_memory_bytes"] - metrics["glm_jax:upload_bytes"]
            memory.append(resident / 2**20)
            await asyncio.sleep(seconds / 60)
        await clients
        deadline = time.monotonic() + SETTLE_SECONDS
        while True:
            metrics = await read_metrics(session)
            held = [name for name in MUST_END_AT_ZERO if metrics[name]]
            if not held or time.monotonic() > deadline:
                break
            await asyncio.sleep(SETTLE_SECONDS / 100)

    tally["faults"].update(f"{name} ends at {metrics[name]}." for name in held)
    # The first quarter is left out: allocators and caches are still filling.
    quarter = max(1, len(memory) // 4)
    early = statistics.median(memory[quarter : 2 * quarter] or memory)
    late = statistics.median(memory[-quarter:])
    if late > early * (1 + MAX_MEMORY_GROWTH):
        tally["faults"][f"Memory grew from {early:.0f} to {late:.0f} MiB."] += 1
    if not tally["requests"]["send_good"]:
        tally["faults"]["No reply finished."] += 1
    return tally | {
        "seconds": seconds,
        "clients": num_clients,
        "preemptions": metrics["vllm:num_preemptions_total"],
        "memory_mib": {"second_quarter": round(early, 1), "last_quarter": round(late, 1)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--pause", type=float, default=0, help="mean seconds between requests")
    parser.add_argument(
        "--greedy-scale", type=float, default=0, help="mix in the greedy clients; 1 is full size"
    )
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    try:
        result = asyncio.run(
            soak(
                args.url,
                args.minutes * 60,
                args.clients,
                pause=args.pause,
                greedy_scale=args.greedy_scale,
            )
        )
    except aiohttp.ClientError as error:
        raise SystemExit(f"The server at {args.url} does not answer: {error}") from None
    print(json.dumps(result, indent=2))
    if args.json:
        report = {
            "device": args.url,
            "versions": {"aiohttp": aiohttp.__version__},
            "rows": [result],
        }
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    raise SystemExit(1 if result["faults"] else 0)


if __name__ == "__main__":
    main()
