"""What stands before the routes: the API key and the bounds on a request's body."""

import asyncio
import hmac

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from glm_jax._src.server.config import ServerConfig
from glm_jax._src.server.errors import ApiError

STALLED_UPLOAD_SECONDS = 60.0

_OPEN_PATHS = ("/health", "/metrics")


def guard(app: ASGIApp, config: ServerConfig) -> ASGIApp:
    inner = app if config.api_key is None else _require_key(app, config.api_key)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        scope["max_body_mib"] = config.max_body_mib
        await inner(scope, receive, send)

    return guarded


def _require_key(app: ASGIApp, key: str) -> ASGIApp:
    """Wraps the whole app, so that a new route is guarded unless it is listed as open."""
    refusal = ApiError(401, "invalid_api_key", "Send the API key as `Authorization: Bearer KEY`.")

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
        has_key = any(hmac.compare_digest(given, key.encode()) for given in offered)
        handler = (
            app if has_key or scope["path"] in _OPEN_PATHS else refusal.response(scope["path"])
        )
        await handler(scope, receive, send)

    return guarded


async def read_body(request: Request) -> bytes:
    max_mib = request.scope["max_body_mib"]

    def check(num_bytes: int) -> None:
        if num_bytes > max_mib << 20:
            message = f"The body is larger than the limit of {max_mib} MiB (--max-body-mib)."
            raise ApiError(413, "body_too_large", message)

    check(int(request.headers.get("content-length", 0)))
    data, loop = bytearray(), asyncio.get_running_loop()
    try:
        async with asyncio.timeout(STALLED_UPLOAD_SECONDS) as deadline:
            async for chunk in request.stream():
                data += chunk
                check(len(data))
                deadline.reschedule(loop.time() + STALLED_UPLOAD_SECONDS)
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, "upload_stalled", "The body stopped arriving.") from None
    return bytes(data)
