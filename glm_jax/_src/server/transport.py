"""Sends a generation to its client, whole or as server-sent events, until either side ends."""

import asyncio
from collections.abc import Callable, Iterable, Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from glm_jax._src.server import access
from glm_jax._src.server.budget import Budget
from glm_jax._src.server.connections import Connection
from glm_jax._src.server.encoding import Encoder, Json, event_pieces, json_pieces
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.events import Event
from glm_jax._src.server.generation import Generation
from glm_jax._src.server.workers import Workers

# Proxies cut a stream that stays silent, as it does through a long prefill.
KEEP_ALIVE_SECONDS = 15.0

# A large reply is encoded and written this much at a time, as fast as its client takes it.
_WRITE_BYTES = 1 << 16
# The most tokens that the event loop encodes itself.
_FEW_TOKENS = 64
# A stream that is catching up lets others use the event loop after this many.
_EVENTS_PER_TURN = 8
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationResponse(Response):
    """Starlette's own responses notice a lost client only when they next write to it."""

    def __init__(
        self, generation: Generation, encoder: Encoder, workers: Workers, on_end: Callable[[], None]
    ) -> None:
        super().__init__()
        self._generation, self._encoder = generation, encoder
        self._workers, self._on_end = workers, on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self._stream if self._generation.stream else self._send_whole
        responding = asyncio.create_task(respond(scope, receive, send))
        watching = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([responding, watching], return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                responding.result()
        finally:
            responding.cancel()
            watching.cancel()
            access.note(scope, **self._generation.summary())
            self._on_end()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        events: list[list[Event]] = [[] for _ in generation.choices]
        try:
            while not generation.finished:
                await generation.wait()
                for event in generation.take_events():
                    events[event.choice.index].append(event)
                    await asyncio.sleep(0)
        except ApiError as error:
            events.clear()
            await error.response(scope["path"])(scope, receive, send)
            return

        def pieces() -> Iterator[bytes]:
            yield from json_pieces(self._encoder.whole(map(Event.join, events)))

        num_tokens = sum(self._cost(event) for own in events for event in own)
        writer = self._writer(scope, send, _JSON_HEADERS)
        await writer.write(pieces(), heavy=num_tokens > _FEW_TOKENS)
        await writer.close()

    async def _stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation, encoder = self._generation, self._encoder
        writer = self._writer(scope, send, _STREAM_HEADERS)

        async def write(payloads: Iterable[Json], heavy: bool = False) -> None:
            await writer.write(event_pieces(payloads, named=encoder.names_events), heavy=heavy)

        await write(encoder.start())
        try:
            while not generation.finished:
                await writer.flush()
                try:
                    # Steps may come and yield nothing to send, as hidden reasoning does.
                    async with asyncio.timeout_at(writer.last_sent + KEEP_ALIVE_SECONDS):
                        await generation.wait()
                except TimeoutError:
                    await writer.write([b": keep-alive\n\n"])
                for count, event in enumerate(generation.take_events(), 1):
                    await write(encoder.step(event), self._cost(event) > _FEW_TOKENS)
                    if count % _EVENTS_PER_TURN == 0:
                        await asyncio.sleep(0)
            await write(encoder.end())
        except ApiError as error:
            await write(encoder.failure(error))
        await writer.write([encoder.terminator])
        await writer.close()

    def _writer(self, scope: Scope, send: Send, headers: list[tuple[bytes, bytes]]) -> "_Writer":
        # A reply under way waits for its reader, and only a cut frees what it holds.
        self._generation.on_drop = lambda: Connection.of(scope).cut("backlog_full")
        return _Writer(send, headers, self._workers)

    def _cost(self, event: Event) -> int:
        """The tokens that encoding this event goes through."""
        with_prompt = event.is_first and self._encoder.repeats_prompt
        return len(event.delta.token_ids) + with_prompt * len(event.choice.prompt_ids)


class HeldResponse(Response):
    """JSON that is encoded already. It counts against the budget until its client has taken it."""

    media_type = "application/json"

    def __init__(self, content: bytes, budget: Budget) -> None:
        super().__init__(content)
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        share = self._budget.open(on_drop=lambda: Connection.of(scope).cut("backlog_full"))
        try:
            share.add(len(self.body))
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            for end in range(_WRITE_BYTES, len(self.body) + _WRITE_BYTES, _WRITE_BYTES):
                piece, more = self.body[end - _WRITE_BYTES : end], end < len(self.body)
                await send({"type": "http.response.body", "body": piece, "more_body": more})
                await asyncio.sleep(0)
        finally:
            share.close()


class _Writer:
    """Gathers small pieces into one write. Every byte of a 200 reply passes through `flush`."""

    def __init__(self, send: Send, headers: list[tuple[bytes, bytes]], workers: Workers) -> None:
        self._send, self._headers, self._workers = send, headers, workers
        self._buffer = bytearray()
        self._started = False
        self._clock = asyncio.get_running_loop().time
        self.last_sent = self._clock()

    async def write(self, pieces: Iterable[bytes], *, heavy: bool = False) -> None:
        """Pieces are made on a worker if they are `heavy`, or once they have filled a write."""
        remaining = iter(pieces)

        def fill() -> bool:
            for piece in remaining:
                self._buffer += piece
                if len(self._buffer) >= _WRITE_BYTES:
                    return True
            return False

        is_full = await self._workers.encode(fill) if heavy else fill()
        while is_full:
            await self.flush()
            is_full = await self._workers.encode(fill)

    async def flush(self, more: bool = True) -> None:
        """Waits while the client is behind."""
        data, self._buffer = bytes(self._buffer), bytearray()
        if not self._started:
            self._started = True
            headers = self._headers + ([] if more else [(b"content-length", b"%d" % len(data))])
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if data or not more:
            await self._send({"type": "http.response.body", "body": data, "more_body": more})
            self.last_sent = self._clock()

    async def close(self) -> None:
        await self.flush(more=False)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
