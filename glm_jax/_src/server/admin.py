"""The routes for operators and their tools."""

import asyncio
import importlib.metadata

import prometheus_client
from fastapi import FastAPI, Response

from glm_jax._src.core.errors import EngineError, GlmError
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.http_metrics import HttpMetrics
from glm_jax._src.server.service import Service


def add_routes(app: FastAPI, service: Service, http_metrics: HttpMetrics) -> None:
    engine = service.engine
    try:
        own_version = importlib.metadata.version("glm-jax")
    except importlib.metadata.PackageNotFoundError:
        own_version = "source"

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    @app.api_route("/ping", methods=["GET", "HEAD", "POST"], include_in_schema=False)
    async def health() -> Response:
        if engine.failure is not None:
            raise ApiError(503, "engine_unavailable", "The engine has failed. See the log.")
        if service.limiter.draining:
            raise ApiError(503, "shutting_down", "The server is shutting down.")
        return Response()

    @app.get("/live")
    @app.head("/live", include_in_schema=False)
    async def live() -> Response:
        return Response()

    @app.get("/version")
    async def version() -> dict[str, str]:
        return {"version": own_version}

    @app.get("/load")
    async def load() -> dict[str, int]:
        return {"server_load": service.num_open}

    @app.get("/metrics")
    async def metrics() -> Response:
        text = await asyncio.to_thread(lambda: service.metrics.render() + http_metrics.render())
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> dict[str, bool]:
        """As in vLLM, it does not succeed while a request holds pages."""
        try:
            await asyncio.to_thread(engine.reset_prefix_cache)
        except EngineError:
            raise
        except GlmError:
            return {"success": False}
        return {"success": True}
