"""What stands before the routes. It is up from the first second, long before the model."""

import asyncio
import contextlib
import hmac

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from glm_jax._src.core import progress
from glm_jax._src.server.access import log_access
from glm_jax._src.server.config import ServerConfig
from glm_jax._src.server.connections import Connection, Connections
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.http_metrics import HttpMetrics
from glm_jax._src.server.uploads import Uploads

# Every other path needs the key, so that a new route is guarded unless it is listed here.
OPEN_PATHS = frozenset({"/health", "/ping", "/live", "/metrics", "/version", "/load"})


class Gate:
    def __init__(self, config: ServerConfig, connections: Connections) -> None:
        self.uploads = Uploads(config)
        self.metrics = HttpMetrics(connections, self.uploads.budget)
        self._keys = [key.encode() for key in config.api_key]
        self._root_path = (config.root_path or "").rstrip("/")
        self._routes: ASGIApp | None = None
        self._settled = asyncio.Event()

        app: ASGIApp = self._guard
        if config.allowed_origins:
            # Outside the key's check, since a browser sends no key with its preflight.
            app = CORSMiddleware(
                app,
                allow_origins=config.allowed_origins,
                allow_methods=config.allowed_methods,
                allow_headers=config.allowed_headers,
                allow_credentials=config.allow_credentials,
                expose_headers=["X-Request-Id", "Retry-After"],
            )
        self._app = log_access(app, config, self._count)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A proxy may or may not have removed its prefix.
        if scope["path"].startswith(self._root_path + "/"):
            scope["path"] = scope["path"].removeprefix(self._root_path)
        await self._app(scope, receive, send)

    @property
    def is_settled(self) -> bool:
        return self._settled.is_set()

    def settle(self, routes: ASGIApp | None) -> None:
        """Lets the waiting requests through, or with None refuses them: loading has failed."""
        self._routes = routes
        self._settled.set()

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        try:
            if path not in OPEN_PATHS:
                self._require_key(dict(scope["headers"]))
            handler = self._routes or await self._while_loading(scope, receive)
        except ApiError as error:
            handler = error.response(path)
        await handler(scope, receive, send)

    def _require_key(self, headers: dict[bytes, bytes]) -> None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
        matches = [hmac.compare_digest(given, key) for given in offered for key in self._keys]
        if self._keys and not any(matches):
            message = "Send the API key as `Authorization: Bearer KEY`, or as `x-api-key: KEY`."
            raise ApiError(401, "invalid_api_key", message)

    async def _while_loading(self, scope: Scope, receive: Receive) -> ASGIApp:
        if scope["path"] == "/live":
            return Response()
        if scope["path"] in ("/health", "/ping"):
            raise ApiError(503, "loading", f"Not ready yet. {progress.current() or 'Starting'}.")
        connection = Connection.of(scope)
        try:
            connection.pool.require_room()
        except ApiError:
            # Closing on an unread body would reset the connection, and lose the refusal.
            with contextlib.suppress(ApiError):
                async with self.uploads.read(Request(scope, receive)):
                    pass
            raise
        waits = [asyncio.create_task(event.wait()) for event in (self._settled, connection.lost)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        if self._routes is None:
            raise ApiError(503, "engine_unavailable", "The model has not loaded. See the log.")
        return self._routes

    def _count(self, scope: Scope, status: int, seconds: float) -> None:
        if scope["path"] not in OPEN_PATHS:
            self.metrics.count(scope, status, seconds)
