"""The server's life: bind, start the engine, serve, drain, and close every rank."""

import asyncio
import contextlib
import gc
import logging
import math
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

import uvicorn

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError, EngineError
from glm_jax._src.engine.engine import Engine
from glm_jax._src.server.app import build_app
from glm_jax._src.server.config import ServerConfig
from glm_jax._src.server.guards import guard
from glm_jax._src.server.heap import return_large_blocks
from glm_jax._src.server.service import Service

logger = logging.getLogger(__name__)

# Clients pool connections for minutes, and lose a request if the server closes one first.
_IDLE_CONNECTION_SECONDS = 900
_POLL_SECONDS = 0.05
# How long /health reports a failed engine before the process ends.
_FAILURE_LINGER_SECONDS = 1.0
# Python's default of 5 ms would let one busy thread cost the engine a whole step.
_SWITCH_INTERVAL_SECONDS = 0.0005


def serve(config: EngineConfig, server: ServerConfig, *, processes: bool) -> None:
    """Returns once a signal has drained the server. Raises if the engine fails."""
    return_large_blocks()
    # Bound first: a port in use should not be found out after minutes of loading.
    with _bind(server) as listener, Engine.start(config, processes=processes) as engine:
        HttpServer(engine, server, listener).run([listener])
        if engine.failure is not None:
            raise engine.failure


@contextlib.contextmanager
def serve_in_background(engine: Engine, config: ServerConfig) -> Iterator["HttpServer"]:
    """Serves a live engine from a thread, and leaves the engine open afterwards."""
    with _bind(config) as listener:
        server = HttpServer(engine, config, listener)
        thread = threading.Thread(target=server.run, args=([listener],), name="http")
        thread.start()
        try:
            yield server
        finally:
            server.drain(0)
            thread.join()


class HttpServer(uvicorn.Server):
    def __init__(self, engine: Engine, config: ServerConfig, listener: socket.socket) -> None:
        self.service = Service(engine, config)
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._shutdown_timeout = config.shutdown_timeout
        self._deadline = math.inf
        super().__init__(
            uvicorn.Config(
                guard(build_app(self.service, config), config),
                http="h11",  # Unlike httptools, it bounds the size of the headers.
                ws="none",
                lifespan="off",
                log_config=None,
                log_level=logging.WARNING,
                access_log=False,
                timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
                timeout_graceful_shutdown=2,
            )
        )
        listener.listen(self.config.backlog)

    def drain(self, seconds: float) -> None:
        """Refuses new requests, and stops once the open ones end or their time is up."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self.service.limiter.draining = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.drain(0 if self.service.limiter.draining else self._shutdown_timeout)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        supervisor = asyncio.create_task(self._supervise())
        try:
            with _short_pauses():
                await super().serve(sockets)
        finally:
            supervisor.cancel()
            self.service.close()

    async def _supervise(self) -> None:
        engine, limiter = self.service.engine, self.service.limiter

        async def wait_while_healthy(condition: Callable[[], bool]) -> None:
            while engine.failure is None and condition():
                await asyncio.sleep(_POLL_SECONDS)

        await wait_while_healthy(lambda: not self.started)
        logger.info("Serving %s at %s", self.service.model_name, self.url)
        await wait_while_healthy(lambda: not limiter.draining)
        if engine.failure is None and limiter.num_sequences:
            logger.info("Draining, with %d open. Signal again to stop now.", limiter.num_sequences)
        await wait_while_healthy(
            lambda: limiter.num_sequences > 0 and time.monotonic() < self._deadline
        )
        self.service.fail_open_requests(engine.failure or EngineError("The server has shut down."))
        if engine.failure is not None:
            await asyncio.sleep(_FAILURE_LINGER_SECONDS)
        self.should_exit = True


@contextlib.contextmanager
def _short_pauses() -> Iterator[None]:
    """Keeps this interpreter's other threads and its collector out of the engine's way."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    gc.freeze()  # A full collection would otherwise walk all that JAX has built.
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval)


@contextlib.contextmanager
def _bind(config: ServerConfig) -> Iterator[socket.socket]:
    with contextlib.ExitStack() as stack:
        try:
            # With the protocol named, asyncio turns off Nagle's delay on each connection.
            family, kind, protocol, _, address = socket.getaddrinfo(
                config.host, config.port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
            )[0]
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError as error:
            raise ConfigError(f"Cannot listen on {config.host}:{config.port}: {error}") from error
        yield listener
