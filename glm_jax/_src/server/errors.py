"""Errors as OpenAI's clients expect them. They retry a 5xx, so bad input must be a 4xx."""

from typing import Any

from starlette.responses import JSONResponse

from glm_jax._src.core.errors import ContextLengthError, EngineError, GlmError, RequestError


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

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        # A message may quote text that UTF-8 cannot encode.
        message = str(self).encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
        return JSONResponse(self.body(), self.status, headers.get(self.status))
