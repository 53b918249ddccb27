"""Sends a generation to its client, whole or as server-sent events, until either side ends."""

import asyncio
import dataclasses
import time
import uuid
from collections.abc import Callable
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from glm_jax._src.engine.deltas import Delta
from glm_jax._src.server.choices import Choice
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.generation import Generation
from glm_jax._src.server.protocol import ChatBody

# Proxies cut a stream that stays silent, as it does through a long prefill.
KEEP_ALIVE_SECONDS = 15.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationResponse(Response):
    """Starlette's own responses notice a lost client only when they next write to it."""

    def __init__(self, generation: Generation, model: str, on_end: Callable[[], None]) -> None:
        super().__init__()
        self._generation, self._on_end = generation, on_end
        if isinstance(generation.body, ChatBody):
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if generation.body.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        self._envelope = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self._stream if self._generation.body.stream else self._send_whole
        responding = asyncio.create_task(respond(scope, receive, send))
        watching = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([responding, watching], return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                responding.result()
        finally:
            responding.cancel()
            watching.cancel()
            self._on_end()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        deltas: list[list[Delta]] = [[] for _ in generation.choices]
        response: Response
        try:
            while not generation.finished:
                for choice, delta in await generation.next_deltas():
                    deltas[choice.index].append(delta)
            content = await asyncio.to_thread(self._whole_reply, deltas)
            response = Response(content, media_type="application/json")
        except ApiError as error:
            response = error.response()
        await response(scope, receive, send)

    def _whole_reply(self, deltas: list[list[Delta]]) -> bytes:
        choices = [c.format(_join(deltas[c.index])) for c in self._generation.choices]
        reply = {**self._envelope, "choices": choices, "usage": self._generation.usage()}
        if isinstance(self._generation.body, ChatBody):
            # vLLM puts these beside the choices in chat, and inside them in completions.
            for name in ("prompt_logprobs", "prompt_token_ids"):
                if found := [choice.pop(name) for choice in choices if name in choice]:
                    reply[name] = found[0]
        return to_json(reply)

    async def _stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        generation, ending = self._generation, b""
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not generation.finished:
                try:
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                        deltas = await generation.next_deltas()
                except TimeoutError:
                    await write(b": keep-alive\n\n")
                    continue
                if any(delta.prompt_logprobs for _, delta in deltas):
                    await write(await asyncio.to_thread(self._events, deltas))
                elif deltas:
                    await write(self._events(deltas))
            if generation.body.stream_options.include_usage:
                ending = _event({**self._envelope, "choices": [], "usage": generation.usage()})
        except ApiError as error:
            ending = _event(error.body())
        await write(ending + b"data: [DONE]\n\n", more=False)

    def _events(self, deltas: list[tuple[Choice, Delta]]) -> bytes:
        events = []
        for choice, delta in deltas:
            chunk = {**self._envelope, "choices": [choice.format(delta)]}
            if self._generation.body.stream_options.continuous_usage_stats:
                chunk["usage"] = self._generation.usage()
            events.append(_event(chunk))
        return b"".join(events)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(payload: dict[str, Any]) -> bytes:
    data = to_json(payload)
    # JSON allows these raw, but clients that use `str.splitlines` would cut the event at them.
    for separator in ("\x85", "\u2028", "\u2029") if not data.isascii() else ():
        data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: " + data + b"\n\n"


def _join(deltas: list[Delta]) -> Delta:
    scored = [delta.logprobs for delta in deltas if delta.logprobs is not None]
    return dataclasses.replace(
        deltas[-1],
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        text="".join(delta.text for delta in deltas),
        logprobs=[entry for entries in scored for entry in entries] if scored else None,
        prompt_logprobs=deltas[0].prompt_logprobs,
    )
