"""Errors as each API's clients expect them. They retry a 5xx, so bad input must be a 4xx."""

from typing import Any

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from glm_jax._src.core.errors import ContextLengthError, EngineError, GlmError, RequestError

_ANTHROPIC_PATHS = "/v1/messages"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(GlmError):
    def __init__(self, status: int, code: str, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @staticmethod
    def from_refusal(error: GlmError) -> "ApiError":
        """For an error raised before the engine took the request."""
        if isinstance(error, ContextLengthError):
            return ApiError(400, "context_length_exceeded", str(error))
        if isinstance(error, RequestError):
            return ApiError(400, "invalid_request", str(error))
        return ApiError.from_failure(error)

    @staticmethod
    def from_failure(error: GlmError) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, EngineError):
            return ApiError(503, "engine_unavailable", str(error))
        return ApiError(500, "generation_failed", str(error))

    @property
    def message(self) -> str:
        # It may quote text that UTF-8 cannot encode.
        return str(self).encode(errors="replace").decode()

    def openai_body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> JSONResponse:
        """In the shape of the API that `path` belongs to."""
        body = self.anthropic_body() if _ANTHROPIC_PATHS in path else self.openai_body()
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
        return _Refusal(self.code, body, self.status, headers.get(self.status))


class _Refusal(JSONResponse):
    def __init__(self, code: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._code = code

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # For the access line. The message stays out of it, since it may quote the prompt.
        scope["access"]["error"] = self._code
        await super().__call__(scope, receive, send)
