"""The metrics of HTTP itself, which start before the engine. Their names are vLLM's."""

import http

import prometheus_client
from starlette.types import Scope

from glm_jax._src.server.budget import Budget
from glm_jax._src.server.connections import Connections

_SECONDS = (0.01, 0.1, 0.5, 1, 5, 10, 30, 60, 300, 1800)


class HttpMetrics:
    def __init__(self, connections: Connections, uploads: Budget) -> None:
        # Labels never hold a client's own text, or their number would have no bound.
        self.known_paths: frozenset[str] = frozenset()
        self._registry = registry = prometheus_client.CollectorRegistry()
        self._requests = prometheus_client.Counter(
            "http_requests", "Replies.", ["handler", "method", "status"], registry=registry
        )
        self._durations = prometheus_client.Histogram(
            "http_request_duration_seconds",
            "From the headers to the end of the reply.",
            ["handler", "method"],
            buckets=_SECONDS,
            registry=registry,
        )
        for name, description, read in [
            ("glm_jax:open_connections", "Connections, idle ones too.", lambda: len(connections)),
            ("glm_jax:upload_bytes", "Bodies arriving or being parsed.", lambda: uploads.used),
        ]:
            prometheus_client.Gauge(name, description, registry=registry).set_function(read)

    def count(self, scope: Scope, status: int, seconds: float) -> None:
        handler = scope["path"] if scope["path"] in self.known_paths else "none"
        method = scope["method"] if scope["method"] in http.HTTPMethod.__members__ else "other"
        self._requests.labels(handler, method, f"{status // 100}xx").inc()
        self._durations.labels(handler, method).observe(seconds)

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)
