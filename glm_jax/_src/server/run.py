"""The server's life: listen, start the engine, serve, drain, and close every rank."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import math
import os
import signal
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvicorn
from starlette.types import ASGIApp

from glm_jax._src import distributed
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError, EngineError
from glm_jax._src.server import connections
from glm_jax._src.server.config import ServerConfig
from glm_jax._src.server.gate import Gate
from glm_jax._src.server.heap import return_large_blocks

# The engine and the routes take a while to import, and the port answers before that.
if TYPE_CHECKING:
    from glm_jax._src.engine.engine import Engine
    from glm_jax._src.server.service import Service

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_BACKLOG = 4096
# How long /health reports a failed engine before the process ends.
_FAILURE_LINGER_SECONDS = 1.0
# Python's default of 5 ms would let one busy thread cost the engine a whole step.
_SWITCH_INTERVAL_SECONDS = 0.0005


def serve(
    config: EngineConfig,
    server: ServerConfig,
    *,
    processes: bool | None = None,
    check_folder: Callable[[Path], None] = lambda folder: None,
) -> None:
    """Returns once a signal has drained the server. Raises if the engine fails.

    Whatever can be found wrong without the weights is found before they load. `check_folder` is
    the caller's part of that.
    """
    return_large_blocks()
    if os.getpid() == 1:  # A container's first process ignores a signal that has no handler.
        signal.signal(signal.SIGTERM, lambda number, frame: os._exit(128 + number))
    with listening(server) as http:
        logger.info("Listening on %s. Requests wait until the model has loaded.", http.url)
        from glm_jax._src.engine.engine import Engine
        from glm_jax._src.engine.input_processor import InputProcessor
        from glm_jax._src.server.service import load_template

        inputs = InputProcessor(config)
        check_folder(inputs.folder)
        load_template(inputs, server)
        processes = distributed.gpu_count() > 0 if processes is None else processes
        with Engine.start(config, processes=processes, input_processor=inputs) as engine:
            with _handling_signals(http.handle_exit), http.serving(engine):
                http.join()
            if engine.failure is not None:
                raise engine.failure


@contextlib.contextmanager
def serve_in_background(engine: Engine, config: ServerConfig) -> Iterator[HttpServer]:
    """Serves a live engine from a thread, and leaves the engine open afterwards."""
    with listening(config) as server, server.serving(engine):
        yield server


@contextlib.contextmanager
def listening(config: ServerConfig) -> Iterator[HttpServer]:
    """A server on a thread of its own. It answers probes, and holds requests until `serving`."""
    tls = _tls_context(config)
    with _listen(config) as listener:
        server = HttpServer(config, listener, tls)
        try:
            server.start()
            yield server
        finally:
            server.drain(0)
            server.join()


class HttpServer(uvicorn.Server):
    service: Service

    def __init__(
        self, config: ServerConfig, listener: socket.socket, tls: ssl.SSLContext | None
    ) -> None:
        host, port = listener.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        self.url = f"{'https' if tls else 'http'}://{host}:{port}"
        self.connections = connections.Connections(
            connections.fit_to_file_limit(config.connection_limit)
        )
        self.gate = Gate(config, self.connections)
        self._settings, self._listener, self._tls = config, listener, tls
        self._routes: ASGIApp | None = None
        self._deadline: float | None = None
        self._thread = threading.Thread(target=self.run, args=([],), name="http", daemon=True)
        super().__init__(
            uvicorn.Config(
                self.gate,
                http="h11",
                ws="none",
                lifespan="off",
                log_config=None,
                log_level=logging.WARNING,
                access_log=False,
                timeout_keep_alive=connections.IDLE_SECONDS,
                timeout_graceful_shutdown=2,
            )
        )

    def start(self) -> None:
        self._thread.start()
        while self._thread.is_alive() and not self.started:
            time.sleep(0.001)

    def join(self) -> None:
        # In short waits, since only this thread can run a signal's handler.
        while self._thread.is_alive():
            self._thread.join(_POLL_SECONDS)

    @contextlib.contextmanager
    def serving(self, engine: Engine) -> Iterator[None]:
        from glm_jax._src.server.app import build_app
        from glm_jax._src.server.service import Service

        self.service = Service(engine, self._settings)
        try:
            with _short_pauses():
                self._routes = build_app(self.service, self.gate)
                while self._thread.is_alive() and not self.gate.is_settled:
                    time.sleep(0.001)
                logger.info("Serving %s at %s", self.service.model_name, self.url)
                yield
        finally:
            self.drain(0)
            self.join()
            self.service.close()

    def drain(self, seconds: float) -> None:
        """Refuses new requests, and stops once the open ones end or their time is up."""
        self._deadline = min(self._deadline or math.inf, time.monotonic() + seconds)
        if self._routes is not None:
            self.service.limiter.draining = True

    def handle_exit(self, sig: int, frame: Any) -> None:
        self.drain(self._settings.shutdown_timeout if self._deadline is None else 0)

    async def main_loop(self) -> None:
        arguments = {"config": self.config, "server_state": self.server_state}
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self.connections.accept(self._listener, self._tls, arguments)),
                group.create_task(self.connections.open_queued()),
                group.create_task(self.connections.watch()),
                group.create_task(self._supervise()),
            ]
            await super().main_loop()
            for task in tasks:
                task.cancel()
        self._listener.close()
        # Just before uvicorn would cancel their handlers, with a traceback for each.
        asyncio.get_running_loop().call_later(1.5, self.connections.cut_all)

    async def _supervise(self) -> None:
        while self._routes is None and self._deadline is None:
            await asyncio.sleep(_POLL_SECONDS / 5)
        self.gate.settle(self._routes)
        if self._routes is not None:
            await self._serve_until_drained(self.service)
        self.should_exit = True

    async def _serve_until_drained(self, service: Service) -> None:
        engine = service.engine

        async def wait_while_healthy(condition: Callable[[], bool]) -> None:
            while engine.failure is None and condition():
                await asyncio.sleep(_POLL_SECONDS)

        await wait_while_healthy(lambda: self._deadline is None)
        service.limiter.draining = engine.failure is None
        if engine.failure is None and service.num_open:
            logger.info("Draining, with %d open. Signal again to stop now.", service.num_open)
        await wait_while_healthy(
            lambda: service.num_open > 0 and time.monotonic() < (self._deadline or 0)
        )
        service.fail_open_requests(engine.failure or EngineError("The server has shut down."))
        if engine.failure is not None:
            await asyncio.sleep(_FAILURE_LINGER_SECONDS)


@contextlib.contextmanager
def _handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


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
def _listen(config: ServerConfig) -> Iterator[socket.socket]:
    with contextlib.ExitStack() as stack:
        try:
            # With the protocol named, asyncio turns off Nagle's delay on each connection.
            family, kind, protocol, _, address = socket.getaddrinfo(
                config.host, config.port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
            )[0]
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            # Until it listens, another program could still bind the same port.
            listener.listen(_BACKLOG)
            listener.setblocking(False)
        except OSError as error:
            raise ConfigError(f"Cannot listen on {config.host}:{config.port}: {error}") from error
        yield listener


def _tls_context(config: ServerConfig) -> ssl.SSLContext | None:
    if config.ssl_certfile is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
    files = f"--ssl-certfile {config.ssl_certfile}"
    files += f" and --ssl-keyfile {config.ssl_keyfile}" if config.ssl_keyfile else ""
    try:
        # Without a password, OpenSSL would ask the terminal for one.
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password="")
        if config.ssl_ca_certs:
            files = f"--ssl-ca-certs {config.ssl_ca_certs}"
            context.load_verify_locations(config.ssl_ca_certs)
    except OSError as error:
        raise ConfigError(
            f"Cannot use {files} ({error}). TLS needs PEM files, and an unencrypted key that "
            "matches the certificate."
        ) from None
    return context
