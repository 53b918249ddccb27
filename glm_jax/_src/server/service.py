"""What the routes do: admit a request, prepare it off the event loop, hand it to the engine."""

import itertools
import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import to_json
from starlette.responses import Response

from glm_jax._src.core.errors import ContextLengthError, GlmError, RequestError
from glm_jax._src.engine.engine import Engine
from glm_jax._src.engine.input_processor import InputProcessor
from glm_jax._src.server.body import MAX_PROMPTS, Body, GenerationBody
from glm_jax._src.server.budget import Budget
from glm_jax._src.server.config import ServerConfig
from glm_jax._src.server.constraints import compile_constraint, is_constrained
from glm_jax._src.server.encoding import Encoder, ReplyContext
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.events import ChatChoice, Choice
from glm_jax._src.server.generation import Generation
from glm_jax._src.server.limiter import Limiter
from glm_jax._src.server.metrics import Metrics
from glm_jax._src.server.request import Conversation, GenerationRequest
from glm_jax._src.server.transport import GenerationResponse, HeldResponse
from glm_jax._src.server.workers import Workers
from glm_jax._src.text.chat_template import ChatPrompt, ChatTemplate, read_template
from glm_jax._src.text.declared_tools import DeclaredTools

# The work of preparing one, as the bytes of body that would take as long.
_SEQUENCE_COST, _BIAS_COST = 1024, 16
# In all the sequences of one request. Each is a Python object on the engine's thread.
_MAX_BIASES = 1 << 20
_MAX_PROMPT_LOGPROBS = 1 << 22

_Body = TypeVar("_Body", bound=Body)
Upload = AbstractAsyncContextManager[bytearray]


def load_template(inputs: InputProcessor, config: ServerConfig) -> ChatTemplate:
    source = config.chat_template
    # As in vLLM, the flag takes the template itself too.
    if source is not None and (os.path.isfile(source) or "{" not in source):
        source = read_template(Path(source))
    return ChatTemplate(
        inputs.folder,
        inputs.tokenizer,
        source=source,
        default_kwargs=config.default_chat_template_kwargs,
        part_separator="\n" if config.chat_template_content_format == "string" else "",
    )


class Service:
    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self.engine = engine
        self.model_names = [*filter(None, config.served_model_name)] or [
            str(engine.config.model or "demo")
        ]
        # As in vLLM, replies and metrics carry the first.
        self.model_name = self.model_names[0]
        self.template = load_template(engine.input_processor, config)
        self.limiter = Limiter(
            engine.sizes.max_num_seqs + config.max_num_queued_reqs, config.max_num_queued_tokens
        )
        self.backlog = Budget(max(config.max_backlog_mib, 2 * config.max_body_mib) << 20)
        self.metrics = Metrics(self.model_name, engine, self.limiter, self.backlog)
        self._open: set[Generation] = set()
        self._workers = Workers()

    @property
    def num_open(self) -> int:
        """Generation requests, from their arrival until their reply has been sent."""
        return len(self._open)

    async def generate(self, kind: type[GenerationBody], upload: Upload) -> Response:
        async with upload as data:
            generation = Generation(self.engine, self.limiter.enter(), self.metrics, self.backlog)
            self._open.add(generation)

            def end() -> None:
                self._open.discard(generation)
                generation.close()

            try:
                encoder = await self._start(generation, kind, data)
            except BaseException:
                end()
                raise
        return GenerationResponse(generation, encoder, self._workers, end)

    async def answer(
        self,
        kind: type[_Body],
        compute: Callable[["Service", _Body], dict[str, Any]],
        upload: Upload,
    ) -> Response:
        """For the routes that need no engine step."""
        async with upload as data:
            ticket = self.limiter.enter()
            try:
                content = await self._workers.prepare(
                    lambda: to_json(compute(self, self._parse(kind, data))), len(data)
                )
            finally:
                ticket.release()
        return HeldResponse(content, self.backlog)

    def fail_open_requests(self, error: GlmError) -> None:
        for generation in self._open:
            generation.fail(error)

    def close(self) -> None:
        self._workers.close()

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
        if name and name not in self.model_names:
            message = f"The model {name[:200]!r} does not exist. This is {self.model_name!r}."
            raise ApiError(404, "model_not_found", message, param="model")

    async def _start(
        self, generation: Generation, kind: type[GenerationBody], data: bytearray
    ) -> Encoder:
        def parse() -> tuple[GenerationRequest, Encoder, bool]:
            body = self._parse(kind, data)
            context = ReplyContext(self.model_name, self.engine.tokenizer, generation.usage)
            request = body.to_request()
            return request, body.encoder(context), is_constrained(request)

        # Parts of the body, such as its tools, stay with the request to its end.
        generation.reserve(len(data))
        request, encoder, constrained = await self._workers.prepare(parse, len(data))
        # A small body can still ask for much: each choice has a parser and settings of its own.
        num_prompts = 1 if isinstance(request.prompt, Conversation) else len(request.prompt)
        per_sequence = _SEQUENCE_COST + _BIAS_COST * len(request.params.logit_bias or ())
        cost = request.n * (len(data) + num_prompts * per_sequence)
        generation.plan(request, await self._workers.prepare(lambda: self._choices(request), cost))
        grammar, compiler = None, self.engine.input_processor.grammars
        if constrained:
            grammar = await self._workers.compile(lambda: compile_constraint(compiler, request))
        await self._workers.prepare(lambda: generation.submit(grammar), cost)
        return encoder

    def _parse(self, kind: type[_Body], data: bytearray) -> _Body:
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
