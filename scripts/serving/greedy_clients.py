"""Clients that ask a server for as much as they can, each inside its limits or just past one.

Each raises `Fault` if the server's answer is wrong, and returns what it got in a few words.
"""

import asyncio
import collections
import contextlib
import dataclasses
import json
import random
import socket
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

COMPLETIONS = "/v1/completions"
_UNREAD = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}


class Fault(Exception):
    """The server did something wrong."""


@dataclasses.dataclass
class Target:
    url: str
    session: aiohttp.ClientSession
    rng: random.Random
    # 1 is the full size.
    scale: float
    # The longest that a client holds its connections without a word.
    hold_seconds: float

    def size(self, full: int) -> int:
        return max(1, round(full * self.scale))

    async def fit(self, num_tokens: int) -> int:
        async with self.session.get("/v1/models", raise_for_status=True) as response:
            return min(num_tokens, (await response.json())["data"][0]["max_model_len"] - 16)

    async def tokenize(self, text: str) -> list[int]:
        async with self.session.post("/tokenize", json={"prompt": text}) as response:
            response.raise_for_status()
            return (await response.json())["tokens"]

    async def prompt(self, num_tokens: int) -> list[int]:
        words = await self.tokenize(" ".join(str(self.rng.random()) for _ in range(300)))
        return self.rng.choices(words, k=await self.fit(num_tokens))


async def read_metrics(session: aiohttp.ClientSession) -> dict[str, float]:
    async with session.get("/metrics", raise_for_status=True) as response:
        lines = [line for line in (await response.text()).splitlines() if "_bucket{" not in line]
    families = text_string_to_metric_families("\n".join(lines))
    return {sample.name: sample.value for family in families for sample in family.samples}


async def unread_batches(target: Target) -> str:
    """Two streams of 1,056 sequences in all, which are not read until they have ended."""
    bodies = [
        {"prompt": ["a"] * 32, "max_tokens": await target.fit(target.size(2000))},
        {"prompt": ["a"] * target.size(1024), "max_tokens": 64},
    ]
    return await _read_late(target, bodies)


async def unread_logprobs(target: Target) -> str:
    """A stream of 32 choices with 20 log-probabilities a token, not read until it has ended."""
    length = await target.fit(target.size(3000))
    return await _read_late(
        target, [{"prompt": ["a"], "n": 32, "logprobs": 20, "max_tokens": length}]
    )


async def prompt_logprobs(target: Target) -> str:
    """A prompt of 199,000 tokens, with 20 log-probabilities each."""
    prompt, mark = await target.prompt(target.size(199_000)), b'"rank":20,'
    body = {"prompt": prompt, "max_tokens": 1, "prompt_logprobs": 20}
    count, num_bytes, tail = 0, 0, b""
    async with target.session.post(COMPLETIONS, json=body, raise_for_status=True) as response:
        async for chunk in response.content.iter_any():
            count, num_bytes = count + (tail + chunk).count(mark), num_bytes + len(chunk)
            tail = (tail + chunk)[1 - len(mark) :]
    if count < len(prompt) - 1:
        raise Fault(f"{count} of {len(prompt) - 1} prompt tokens came back with their top 20.")
    return f"a reply of {num_bytes / 2**20:.0f} MiB"


async def many_choices(target: Target) -> str:
    """Four prompts of 140,000 tokens, with 128 choices each."""
    prompts = [await target.prompt(target.size(140_000)) for _ in range(4)]
    bodies = ({"prompt": prompt, "n": 128, "max_tokens": 1} for prompt in prompts)
    return _tally(await asyncio.gather(*(_complete(target, body, 128) for body in bodies)))


async def request_flood(target: Target) -> str:
    """1,100 requests at once, each on a connection of its own."""
    body = {"prompt": "a", "max_tokens": 48}
    requests = (_complete(target, body, 48) for _ in range(target.size(1100)))
    return _tally(await asyncio.gather(*requests))


async def silent_connections(target: Target) -> str:
    """2,000 connections that send nothing, or half a header."""
    url = URL(target.url)

    async def hold(text: bytes) -> str:
        reader, writer = await asyncio.open_connection(url.host, url.port)
        with contextlib.closing(writer):
            writer.write(text)
            try:
                await asyncio.wait_for(reader.read(), target.hold_seconds)
            except TimeoutError:
                if target.hold_seconds > 70:
                    raise Fault("A silent connection was never closed.") from None
                return "held"
            except ConnectionError:
                pass
            return "closed"

    texts = [b"", b"GET /health HTTP/1.1\r\nHost: "] * target.size(1000)
    return _tally(await asyncio.gather(*map(hold, texts)))


async def unfinished_uploads(target: Target) -> str:
    """40 uploads that stop after 31 of their 32 MiB."""

    async def pieces() -> AsyncIterator[bytes]:
        for _ in range(31):
            yield b" " * 2**20
        await asyncio.sleep(3600)

    async def upload() -> str:
        headers = {"Content-Length": str(32 << 20)}
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(target.hold_seconds),
                target.session.post(COMPLETIONS, data=pieces(), headers=headers) as response,
            ):
                if response.status not in (408, 503):
                    raise Fault(f"An unfinished upload got {response.status}.")
                return str(response.status)
        return "held"

    return _tally(await asyncio.gather(*(upload() for _ in range(target.size(40)))))


async def empty_lists(target: Target) -> str:
    """An ignored field that holds ten million `[]`."""
    data = b'{"prompt": "a", "max_tokens": 1, "x": [' + b"[]," * target.size(10**7) + b"0]}"

    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(data), 2**20):
            yield data[start : start + 2**20]

    async with target.session.post(COMPLETIONS, data=pieces()) as response:
        await response.read()
    if response.status not in (200, 400):
        raise Fault(f"A body of empty lists got {response.status}.")
    return str(response.status)


async def near_stops(target: Target) -> str:
    """Eight replies of one repeated letter, under 64 stop strings that it nearly matches."""
    [letter], length = await target.tokenize("a"), await target.fit(target.size(3000))
    half = "a" * target.size(510)
    stops = [f"{half}{i:02}{half}" if i % 2 else f"{half}{half}{i:02}" for i in range(64)]
    body = {"prompt": "a", "n": 8, "max_tokens": length, "stop": stops, "logit_bias": {letter: 100}}
    return await _complete(target, body, 8 * length)


CLIENTS = [
    unread_batches,
    unread_logprobs,
    prompt_logprobs,
    many_choices,
    request_flood,
    silent_connections,
    unfinished_uploads,
    empty_lists,
    near_stops,
]


async def _complete(target: Target, body: dict[str, Any], num_tokens: int) -> str:
    async with target.session.post(COMPLETIONS, json=body | {"ignore_eos": True}) as response:
        data = await response.read()
    if response.status == 503 and "Retry-After" in response.headers:
        return "503"
    if response.status != 200 or json.loads(data)["usage"]["completion_tokens"] != num_tokens:
        raise Fault(f"Asked for {num_tokens} tokens; got {response.status}: {data[-200:]!r}")
    return "200"


def _narrow_socket(address: Any) -> socket.socket:
    """Loopback's usual buffers take megabytes: most of a small reply, and little of a large one."""
    link = socket.socket(*address[:3])
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    return link


async def _read_late(target: Target, bodies: list[dict[str, Any]]) -> str:
    """Reads once the sequences have left the queue, or after 50 s, which the server waits for."""
    before = (await read_metrics(target.session))["glm_jax:open_sequences"]
    async with contextlib.AsyncExitStack() as stack:
        connector = aiohttp.TCPConnector(socket_factory=_narrow_socket)
        narrow = await stack.enter_async_context(
            aiohttp.ClientSession(
                target.url,
                connector=connector,
                headers=target.session.headers,
                timeout=target.session.timeout,
            )
        )
        responses = [
            await stack.enter_async_context(
                narrow.post(COMPLETIONS, json=body | _UNREAD, raise_for_status=True)
            )
            for body in bodies
        ]
        deadline = time.monotonic() + 50
        while (await read_metrics(target.session))["glm_jax:open_sequences"] > before:
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.5)
        await _complete(target, {"prompt": "a", "max_tokens": 1}, 1)
        for body, response in zip(bodies, responses):
            tail = b""
            async for chunk in response.content.iter_any():
                tail = (tail + chunk)[-500:]
            expected = len(body["prompt"]) * body.get("n", 1) * body["max_tokens"]
            if b'"completion_tokens":%d,' % expected not in tail:
                raise Fault(f"A stream that was read late lost tokens: {tail!r}")
    return "every token"


def _tally(outcomes: list[str]) -> str:
    return ", ".join(f"{n} x {what}" for what, n in sorted(collections.Counter(outcomes).items()))
