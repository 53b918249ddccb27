"""Gives each request an id, a line in the log and a count in the metrics."""

import logging
import string
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from glm_jax._src.server.config import ServerConfig
from glm_jax._src.server.connections import Connection

logger = logging.getLogger(__name__)

# nginx's status for a client that left before its reply began.
_CLIENT_LEFT = 499
_SAFE = string.punctuation.translate(str.maketrans("", "", "\"'\\"))
# A write to a busy disk can take seconds, which the event loop must not wait for.
_LOG_THREAD = ThreadPoolExecutor(1, "access-log")


def note(scope: Scope, **fields: object) -> None:
    """Adds to the request's access line. Never pass a client's text."""
    scope["access"].update(fields)


def log_access(
    app: ASGIApp, config: ServerConfig, count: Callable[[Scope, int, float], None]
) -> ASGIApp:
    unlogged = {path.strip() for path in (config.disable_access_log_for_endpoints or "").split(",")}

    async def logged(scope: Scope, receive: Receive, send: Send) -> None:
        start, status, connection = time.perf_counter(), None, Connection.of(scope)
        given = dict(scope["headers"]).get(b"x-request-id")
        request_id = _harmless(given) if given else uuid.uuid4().hex
        fields: dict[str, object] = {}
        scope["access"] = fields

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start" and not connection.lost.is_set():
                status = message["status"]
                headers = [*message["headers"], (b"x-request-id", request_id.encode())]
                if connection.pool.crowded:
                    headers.append((b"connection", b"close"))
                message = {**message, "headers": headers}
            await send(message)

        try:
            with connection.serving():
                await app(scope, receive, send_with_id)
        finally:
            seconds = time.perf_counter() - start
            status = status or (_CLIENT_LEFT if connection.lost.is_set() else 500)
            count(scope, status, seconds)
            if not config.disable_uvicorn_access_log and scope["path"] not in unlogged:
                fields |= {"error": connection.cut_reason} if connection.cut_reason else {}
                _LOG_THREAD.submit(
                    logger.info,
                    "%s %s %d id=%s client=%s%s total=%.3fs",
                    _harmless(scope["method"]),
                    _harmless(scope["path"]),
                    status,
                    request_id,
                    # A proxy's X-Forwarded-For can put anything here.
                    _harmless((scope.get("client") or "-")[0]),
                    "".join(f" {name}={value}" for name, value in fields.items()),
                    seconds,
                )

    return logged


def _harmless(text: str | bytes) -> str:
    """One word of printable ASCII, whatever the client sent."""
    return quote(text[:128], _SAFE)
