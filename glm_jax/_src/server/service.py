"""What the routes do: admit a request, prepare it off the event loop, hand it to the engine."""

import asyncio
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from pydantic_core import to_json
from starlette.responses import Response

from glm_jax._src.core.errors import ContextLengthError, GlmError, RequestError
from glm_jax._src.engine.engine import Engine
from glm_jax._src.server.body import MAX_PROMPTS, Body, GenerationBody
from glm_jax._src.server.config import ServerConfig
from glm_jax._src.server.encoding import Encoder, ReplyContext
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.events import ChatChoice, Choice
from glm_jax._src.server.generation import Generation
from glm_jax._src.server.limiter import Limiter
from glm_jax._src.server.metrics import Metrics
from glm_jax._src.server.request import Conversation, GenerationRequest
from glm_jax._src.server.transport import GenerationResponse
from glm_jax._src.text.chat_template import ChatPrompt, ChatTemplate
from glm_jax._src.text.declared_tools import DeclaredTools

_LARGE_BODY_BYTES = 1 << 20
# In all the sequences of one request. Each is a Python object on the engine's thread.
_MAX_BIASES = 1 << 20
_MAX_PROMPT_LOGPROBS = 1 << 22

_Body = TypeVar("_Body", bound=Body)
_Result = TypeVar("_Result")


class Service:
    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self.engine = engine
        self.model_name = config.served_model_name or str(engine.config.model or "demo")
        self.template = ChatTemplate(engine.folder, engine.tokenizer)
        self.limiter = Limiter(
            engine.sizes.max_num_seqs + config.max_num_queued_reqs, config.max_num_queued_tokens
        )
        self.metrics = Metrics(self.model_name, engine.stats, self.limiter)
        self._open: set[Generation] = set()
        # Large prompts queue among themselves, so that they never hold up a small one.
        self._small_work = ThreadPoolExecutor(4, "prepare")
        self._large_work = ThreadPoolExecutor(2, "prepare-large")

    async def generate(self, kind: type[GenerationBody], data: bytes) -> Response:
        generation = Generation(self.engine, self.limiter.enter(), self.metrics)
        self._open.add(generation)

        def end() -> None:
            self._open.discard(generation)
            generation.close()

        def submit() -> Encoder:
            body = self._parse(kind, data)
            request = body.to_request()
            generation.submit(request, self._choices(request))
            return body.encoder(
                ReplyContext(self.model_name, self.engine.tokenizer, generation.usage)
            )

        try:
            encoder = await self._off_loop(submit, len(data))
        except BaseException:
            end()
            raise
        return GenerationResponse(generation, encoder, end)

    async def answer(
        self, kind: type[_Body], compute: Callable[["Service", _Body], dict[str, Any]], data: bytes
    ) -> Response:
        """For the routes that need no engine step."""
        ticket = self.limiter.enter()
        try:
            content = await self._off_loop(
                lambda: to_json(compute(self, self._parse(kind, data))), len(data)
            )
        finally:
            ticket.release()
        return Response(content, media_type="application/json")

    def fail_open_requests(self, error: GlmError) -> None:
        for generation in self._open:
            generation.fail(error)

    def close(self) -> None:
        for pool in (self._small_work, self._large_work):
            pool.shutdown(wait=False, cancel_futures=True)

    def encode(self, text: str, context_length: int) -> list[int]:
        self.engine.input_processor.require_tokenizer("a text prompt")
        return self.engine.tokenizer.encode(text, context_length)

    def render(self, conversation: Conversation, context_length: int) -> ChatPrompt:
        return self.template.encode(
            conversation.messages,
            conversation.tools,
            conversation.template_kwargs,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            context_length=context_length,
        )

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            message = f"The model {name[:200]!r} does not exist. This is {self.model_name!r}."
            raise ApiError(404, "model_not_found", message, param="model")

    async def _off_loop(self, work: Callable[[], _Result], num_bytes: int) -> _Result:
        pool = self._large_work if num_bytes > _LARGE_BODY_BYTES else self._small_work
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    def _parse(self, kind: type[_Body], data: bytes) -> _Body:
        body = kind.parse(data)
        self.check_model(body.model)
        return body

    def _choices(self, request: GenerationRequest) -> list[Choice]:
        limit, tokenizer = self.engine.max_model_len, self.engine.tokenizer
        params = [request.params_of(i) for i in range(request.n)]
        if isinstance(conversation := request.prompt, Conversation):
            prompt = self.render(conversation, limit)
            self._check_size(request, [prompt.token_ids])
            tools, parallel = DeclaredTools(conversation.tools), conversation.parallel_tool_calls
            return [
                ChatChoice(i, prompt, p, tokenizer, tools, parallel_tool_calls=parallel)
                for i, p in enumerate(params)
            ]
        prompts = [self.encode(p, limit) if isinstance(p, str) else p for p in conversation]
        self._check_size(request, prompts)
        return [Choice(i, *pair) for i, pair in enumerate(itertools.product(prompts, params))]

    def _check_size(self, request: GenerationRequest, prompts: list[list[int]]) -> None:
        """Runs before any prompt of a batch is submitted."""
        limit, longest = self.engine.max_model_len, max(map(len, prompts))
        reply = request.stated_max_tokens or 1
        if longest + reply > limit:
            raise ContextLengthError(
                f"This model's maximum context length is {limit} tokens. However, you requested "
                f"{longest + reply} tokens ({longest} in the prompt, {reply} in the completion). "
                "Shorten the prompt or lower the maximum number of tokens."
            )
        num_sequences, num_tokens = request.n * len(prompts), request.n * sum(map(len, prompts))
        num_top = request.params.prompt_logprobs
        num_scores = 0 if num_top is None else num_tokens * (1 + num_top)
        for what, count, most in [
            ("sequences", num_sequences, MAX_PROMPTS),
            ("prompt tokens", num_tokens, max(self.limiter.max_queued_tokens, longest)),
            (
                "`logit_bias` entries",
                num_sequences * len(request.params.logit_bias or ()),
                _MAX_BIASES,
            ),
            ("prompt log-probabilities", num_scores, _MAX_PROMPT_LOGPROBS),
        ]:
            if count > most:
                raise RequestError(f"The request comes to {count} {what}; the limit is {most}.")
