"""Sends a generation to its client, whole or as server-sent events, until either side ends."""

import asyncio
from collections.abc import Callable, Iterable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from glm_jax._src.server.encoding import Encoder, Json, event_pieces, json_pieces
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.events import Event
from glm_jax._src.server.generation import Generation

# Proxies cut a stream that stays silent, as it does through a long prefill.
KEEP_ALIVE_SECONDS = 15.0

# Other requests get a turn on the event loop after this much has been encoded.
_WRITE_BYTES = 1 << 16
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationResponse(Response):
    """Starlette's own responses notice a lost client only when they next write to it."""

    def __init__(
        self, generation: Generation, encoder: Encoder, on_end: Callable[[], None]
    ) -> None:
        super().__init__()
        self._generation, self._encoder, self._on_end = generation, encoder, on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self._stream if self._generation.request.stream else self._send_whole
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
        events: list[list[Event]] = [[] for _ in generation.choices]
        try:
            while not generation.finished:
                await generation.wait()
                for event in generation.take_events():
                    events[event.choice.index].append(event)
        except ApiError as error:
            await error.response(scope["path"])(scope, receive, send)
            return
        writer = _Writer(send, [(b"content-type", b"application/json")])
        await writer.write(json_pieces(self._encoder.whole(map(Event.join, events))))
        await writer.close()

    async def _stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation, encoder = self._generation, self._encoder
        writer = _Writer(send, _STREAM_HEADERS)

        async def write(payloads: Iterable[Json]) -> None:
            await writer.write(event_pieces(payloads, named=encoder.names_events))

        await write(encoder.start())
        try:
            while not generation.finished:
                await writer.flush()
                try:
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                        await generation.wait()
                except TimeoutError:
                    await writer.write([b": keep-alive\n\n"])
                for event in generation.take_events():
                    await write(encoder.step(event))
            await write(encoder.end())
        except ApiError as error:
            await write(encoder.failure(error))
        await writer.write([encoder.terminator])
        await writer.close()


class _Writer:
    """Gathers small pieces into one write. Every byte of a 200 reply passes through `flush`."""

    def __init__(self, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        self._send, self._headers = send, headers
        self._buffer = bytearray()
        self._started = False

    async def write(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self._buffer += piece
            if len(self._buffer) >= _WRITE_BYTES:
                await self.flush()
                await asyncio.sleep(0)

    async def flush(self, more: bool = True) -> None:
        """Waits while the client is behind."""
        data, self._buffer = bytes(self._buffer), bytearray()
        if not self._started:
            self._started = True
            headers = self._headers + ([] if more else [(b"content-length", b"%d" % len(data))])
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if data or not more:
            await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def close(self) -> None:
        await self.flush(more=False)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
