"""The routes."""

import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from glm_jax._src.core.errors import GlmError
from glm_jax._src.server import admin
from glm_jax._src.server.body import Body, GenerationBody
from glm_jax._src.server.completions.body import ChatBody, CompletionBody
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.gate import Gate
from glm_jax._src.server.messages.body import CountTokensBody, MessagesBody
from glm_jax._src.server.responses.body import ResponsesBody
from glm_jax._src.server.service import Service
from glm_jax._src.server.tokenization import (
    DetokenizeBody,
    TokenizeBody,
    count_tokens,
    detokenize,
    tokenize,
)

_SCHEMA_PATH = "#/components/schemas/{model}"
_GENERATING: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/messages": MessagesBody,
    "/v1/responses": ResponsesBody,
}
# These need no engine step.
_ANSWERING: dict[str, tuple[type[Body], Callable[..., dict[str, Any]]]] = {
    "/v1/messages/count_tokens": (CountTokensBody, count_tokens),
    "/tokenize": (TokenizeBody, tokenize),
    "/detokenize": (DetokenizeBody, detokenize),
}


def build_app(service: Service, gate: Gate) -> ASGIApp:
    app = FastAPI(title="glm-jax", docs_url=None, redoc_url=None)
    engine, started, upload = service.engine, int(time.time()), gate.uploads.read

    def add_post(path: str, body: type[Body], respond: Callable[..., Awaitable[Response]]) -> None:
        async def route(request: Request) -> Response:
            return await respond(upload(request))

        app.post(path, name=body.__name__.removesuffix("Body"), openapi_extra=_takes(body))(route)

    for path, body in _GENERATING.items():
        add_post(path, body, functools.partial(service.generate, body))
    for path, (query, compute) in _ANSWERING.items():
        add_post(path, query, functools.partial(service.answer, query, compute))

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        template = service.template
        return {"eos_token": None, **template.named_tokens, "chat_template": template.source}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.check_model(name)
        return {
            "id": name or service.model_name,
            "object": "model",
            "created": started,
            "owned_by": "glm-jax",
            "root": engine.config.model or str(engine.folder),
            "max_model_len": engine.max_model_len,
            # When set, the text is wrong. Evaluations check it.
            "synthetic_acceptance_length": engine.config.synthetic_acceptance_length,
        }

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in service.model_names]}

    admin.add_routes(app, service, gate.metrics)

    @app.exception_handler(GlmError)
    async def refuse(request: Request, error: GlmError) -> Response:
        return ApiError.from_refusal(error).response(request.scope["path"])

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        response = ApiError(error.status_code, "unknown_route", message).response(
            request.scope["path"]
        )
        response.headers.update(error.headers or {})
        return response

    # Bodies are parsed off the event loop, so FastAPI does not learn of their types by itself.
    bodies = [*_GENERATING.values(), *(body for body, _ in _ANSWERING.values())]
    _, schemas = models_json_schema([(b, "validation") for b in bodies], ref_template=_SCHEMA_PATH)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    gate.metrics.known_paths = frozenset(app.openapi()["paths"])
    return app


def _takes(body: type[Body]) -> dict[str, Any]:
    schema = {"$ref": _SCHEMA_PATH.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
