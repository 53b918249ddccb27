"""Reads request bodies, within a bound on each and a bound on all together."""

import asyncio
import codecs
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request

from glm_jax._src.server import connections
from glm_jax._src.server.budget import Budget
from glm_jax._src.server.config import ServerConfig
from glm_jax._src.server.connections import Connection
from glm_jax._src.server.errors import ApiError

# Bodies above this size leave a quarter of the budget to those below it.
_LARGE_BYTES = 1 << 20
# After this much an upload pauses, and all of them share one pause.
_TURN_BYTES = 1 << 18
_TURN_SECONDS = 0.001
_COMPRESSIONS = ("br", "deflate", "gzip", "zstd")


class Uploads:
    def __init__(self, config: ServerConfig) -> None:
        self._max_body_mib = config.max_body_mib
        self._turn = asyncio.Lock()
        self.budget = Budget(max(config.max_upload_mib, 2 * config.max_body_mib) << 20)

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """The body. It counts against the budget, and keeps its bytes, until the block ends."""
        self._check_size(int(request.headers.get("content-length", 0)))
        if request.headers.get("content-encoding", "").lower() in _COMPRESSIONS:
            message = "The body has a Content-Encoding. Send it uncompressed."
            raise ApiError(415, "compressed_body", message)
        data, loop = bytearray(), asyncio.get_running_loop()
        connection, deadline = Connection.of(request.scope), asyncio.timeout(None)

        def wait_at_most(seconds: float) -> None:
            if not deadline.expired():
                deadline.reschedule(loop.time() + seconds)

        share = self.budget.open(on_drop=lambda: wait_at_most(0))
        try:
            with connection.uploading():
                try:
                    async with deadline:
                        wait_at_most(connections.PATIENCE_SECONDS)
                        async for chunk in request.stream():
                            self._check_size(len(data) + len(chunk))
                            share.add(len(chunk))
                            if share.closed:
                                break
                            data += chunk
                            if len(data) % _TURN_BYTES < len(chunk):
                                await self._take_turn()
                            wait_at_most(connections.PATIENCE_SECONDS)
                except (TimeoutError, ClientDisconnect):
                    if not share.closed:
                        raise ApiError(
                            408, "upload_stalled", "The body stopped arriving."
                        ) from None
            share.pin()
            is_large = len(data) > _LARGE_BYTES
            if share.closed or (is_large and self.budget.pinned > 0.75 * self.budget.limit):
                message = "The server holds too many uploads (--max-upload-mib). Try again shortly."
                raise ApiError(503, "too_many_uploads", message)
            connection.pool.require_room()
            if data.startswith(codecs.BOM_UTF8):  # As `curl -d @FILE` sends a file from Windows.
                del data[: len(codecs.BOM_UTF8)]
            yield data
        finally:
            share.close()
            data.clear()

    async def _take_turn(self) -> None:
        """Many fast uploads would otherwise keep the event loop and the GIL to themselves."""
        async with self._turn:
            await asyncio.sleep(_TURN_SECONDS)

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._max_body_mib << 20:
            message = (
                f"The body is larger than the limit of {self._max_body_mib} MiB (--max-body-mib)."
            )
            raise ApiError(413, "body_too_large", message)
