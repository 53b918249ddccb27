"""Accepts connections within a bound, and closes those whose client has gone quiet.

uvicorn accepts until no file descriptor is left, and then even /health is reset.
"""

import asyncio
import collections
import contextlib
import fcntl
import functools
import itertools
import logging
import resource
import socket
import ssl
import sys
import termios
import time
from collections.abc import Iterator
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from glm_jax._src.server.errors import ApiError

logger = logging.getLogger(__name__)

# For the whole of a request's headers, for a pause in its body, and for a pause in reading a reply.
PATIENCE_SECONDS = 60.0
# Clients pool connections for minutes, and lose a request if the server closes one first.
IDLE_SECONDS = 900

# Accepted beyond the bound, to answer probes and to refuse the rest politely.
SPARE_CONNECTIONS = 64
# Left to the ranks' sockets, the devices and the checkpoint.
_RESERVED_FILES = 256
# A connection that is younger than this is never closed to make room.
_GRACE_SECONDS = 0.1
_ACCEPTS_PER_TURN = 64
# Between two openings in a burst. It leaves the event loop and the GIL to the running requests.
_OPENING_PAUSE_SECONDS = 0.001
_PROBES = tuple(
    method + path for method in (b"GET ", b"HEAD ") for path in (b"/health", b"/live", b"/ping")
)
_NO_ROOM = (
    b"HTTP/1.1 503 Service Unavailable\r\n"
    b"retry-after: 1\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
)


def fit_to_file_limit(wanted: int) -> int:
    """Raises the soft limit on open files if need be, and returns the connections that fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    others = SPARE_CONNECTIONS + _RESERVED_FILES
    limit = max(soft, min(wanted + others + 1024, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    fitting = max(limit - others, limit // 8)
    if fitting < wanted:
        logger.warning("`ulimit -n` is %d, which leaves room for %d connections", limit, fitting)
    return min(wanted, fitting)


class Connections:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        # Refused before their request was read, and so with no access line.
        self.num_turned_away = 0
        self._all: set[Connection] = set()
        # Those that wait for their client to send something, and since when. Oldest first.
        self._waiting: dict[Connection, float] = {}
        self._busy: set[Connection] = set()
        # Those that have sent something, and are yet to be opened.
        self._queued: collections.deque[Connection] = collections.deque()
        self._has_queued = asyncio.Event()

    def __len__(self) -> int:
        return len(self._all)

    @property
    def crowded(self) -> bool:
        return len(self._all) > self.limit

    def require_room(self) -> None:
        if len(self._busy) > self.limit:
            message = f"The server has its limit of {self.limit} open requests. Try again shortly."
            raise ApiError(503, "too_many_connections", message)

    async def accept(
        self, listener: socket.socket, tls: ssl.SSLContext | None, uvicorn_arguments: dict[str, Any]
    ) -> None:
        """Runs until cancelled. Connections that find no room wait in the kernel's backlog.

        Accepting is cheap and opening is not. So a burst is accepted at once, and opened a few
        connections at a time, once they have sent something. Probes skip that queue.
        """
        self._tls, self._uvicorn_arguments = tls, uvicorn_arguments
        loop = asyncio.get_running_loop()
        for count in itertools.count(1):
            if len(self._all) >= self.limit + SPARE_CONNECTIONS:
                self._make_room()
                await asyncio.sleep(0.002)
                continue
            try:
                try:
                    link, _ = listener.accept()
                except BlockingIOError:
                    link, _ = await loop.sock_accept(listener)
            except OSError:  # The peer has given up, or other code has used up the files.
                await asyncio.sleep(0.01)
                continue
            Connection(self, link)
            if count % _ACCEPTS_PER_TURN == 0:
                await asyncio.sleep(0)

    async def open_queued(self) -> None:
        """Runs until cancelled."""
        while await self._has_queued.wait():
            if self._queued:
                self._queued.popleft().open()
                await asyncio.sleep(_OPENING_PAUSE_SECONDS)
            else:
                self._has_queued.clear()

    async def watch(self) -> None:
        """Runs until cancelled."""
        while True:
            await asyncio.sleep(PATIENCE_SECONDS / 60)
            for connection in list(self._all):
                connection.check_progress()
            if self.num_turned_away:
                count, self.num_turned_away = self.num_turned_away, 0
                logger.warning("Turned %d connections away with a 503 (--max-connections)", count)

    def cut_all(self) -> None:
        for connection in list(self._all):
            connection.cut("shutting_down")

    def _make_room(self) -> None:
        # A probe may be waiting in the kernel's backlog, behind requests that would get a 503.
        excess = min(len(self._busy) + len(self._queued) - self.limit, len(self._queued))
        if excess > 0 and self._tls is None:
            for _ in range(excess):
                self._queued.pop().dismiss()
            return
        cutoff = time.monotonic() - _GRACE_SECONDS
        old = (c for c, since in self._waiting.items() if since < cutoff and not c.is_sending)
        for connection in list(itertools.islice(old, SPARE_CONNECTIONS // 2)):
            connection.dismiss()


class Connection:
    """One client's socket, from before any TLS handshake. A request finds it with `of`."""

    def __init__(self, pool: Connections, link: socket.socket) -> None:
        self.pool, self.lost = pool, asyncio.Event()
        # Why the server cut it, if it did.
        self.cut_reason: str | None = None
        self._link, self._loop = link, asyncio.get_running_loop()
        self._opening: asyncio.Task[None] | None = None
        self._transport: asyncio.Transport | None = None
        # Pipelined requests can overlap for a moment.
        self._num_requests = 0
        self._headers_since: float | None = time.monotonic()
        self._unsent, self._unsent_since = 0, 0.0
        pool._all.add(self)
        self._set_waiting(True)
        link.setblocking(False)
        self._loop.add_reader(link, self._first_bytes)

    @staticmethod
    def of(scope: Scope) -> "Connection":
        return scope["state"]["connection"]

    @property
    def is_sending(self) -> bool:
        return self._transport is not None and self._transport.get_write_buffer_size() > 0

    def open(self) -> None:
        async def connect() -> None:
            make_protocol = functools.partial(_Protocol, self, self.pool._uvicorn_arguments)
            try:
                await self._loop.connect_accepted_socket(
                    make_protocol, self._link, ssl=self.pool._tls
                )
            except (OSError, asyncio.CancelledError) as error:
                logger.debug("A connection failed to open: %r", error)
                self._forget()

        if not self.lost.is_set():
            self._set_waiting(True)
            self._opening = self._loop.create_task(connect())

    def _first_bytes(self) -> None:
        self._loop.remove_reader(self._link)
        self.pool._waiting.pop(self, None)
        try:
            start = self._link.recv(16, socket.MSG_PEEK)
        except OSError:
            start = b""
        if not start or start.startswith(_PROBES):
            self.open()
        else:
            self.pool._queued.append(self)
            self.pool._has_queued.set()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        self._num_requests += 1
        self._headers_since = None
        self._set_waiting(False)
        try:
            yield
        finally:
            self._num_requests -= 1
            self._set_waiting(not self._num_requests)

    @contextlib.contextmanager
    def uploading(self) -> Iterator[None]:
        """A body that trickles in keeps no other request out."""
        self._set_waiting(True)
        try:
            yield
        finally:
            self._set_waiting(False)

    def cut(self, reason: str) -> None:
        """Closes at once, and drops whatever is unsent."""
        self.cut_reason = reason
        if self._transport is not None:
            self._transport.abort()
        elif self._opening is not None:
            self._opening.cancel()
        elif not self.lost.is_set():
            self._loop.remove_reader(self._link)
            self._link.close()
            self._forget()

    def dismiss(self) -> None:
        """Gives its place to a newer connection."""
        self.pool._waiting.pop(self, None)
        if self._opening is None:
            self.pool.num_turned_away += 1
            with contextlib.suppress(OSError):
                if self.pool._tls is None:
                    self._link.send(_NO_ROOM)
                # Closing on unread bytes would reset the connection.
                self._link.recv(1 << 18)
            self.cut("too_many_connections")
            return
        owes_reply = self._headers_since is not None or self._num_requests
        if self._transport is not None and owes_reply and not self._transport.is_closing():
            self._transport.write(_NO_ROOM)
        self._loop.call_later(0.001, self.cut, "too_many_connections")

    def check_progress(self) -> None:
        now = time.monotonic()
        if self._headers_since is not None and now - self._headers_since > PATIENCE_SECONDS:
            self.cut("headers_stalled")
        unsent = self._count_unsent()
        if not unsent or unsent != self._unsent:
            self._unsent, self._unsent_since = unsent, now
        elif now - self._unsent_since > PATIENCE_SECONDS:
            self.cut("reader_stalled")

    def _count_unsent(self) -> int:
        if self._transport is None or not self.is_sending:
            return 0
        count = self._transport.get_write_buffer_size()
        # The kernel's queue is megabytes deep. A slow reader's progress shows there first.
        with contextlib.suppress(OSError, ValueError):
            queued = fcntl.ioctl(self._link.fileno(), termios.TIOCOUTQ, bytes(4))
            count += int.from_bytes(queued, sys.byteorder)
        return count

    def _set_waiting(self, waiting: bool) -> None:
        pool = self.pool
        pool._waiting.pop(self, None)
        pool._busy.discard(self)
        if self.lost.is_set():
            return
        if waiting:
            pool._waiting[self] = time.monotonic()
        else:
            pool._busy.add(self)

    def _forget(self) -> None:
        self.lost.set()
        self._set_waiting(False)
        self.pool._all.discard(self)


class _Protocol(H11Protocol):
    """h11, unlike httptools, bounds the size of the headers."""

    def __init__(self, connection: Connection, uvicorn_arguments: dict[str, Any]) -> None:
        super().__init__(**uvicorn_arguments, app_state={"connection": connection})
        self._connection = connection

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._connection._transport = transport
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        connection = self._connection
        if not connection._num_requests and connection._headers_since is None:
            connection._headers_since = time.monotonic()
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection._forget()
        super().connection_lost(exc)
