"""The bodies of both routes. Names and defaults follow OpenAI's API and vLLM's additions to it."""

from typing import Annotated, Any, Literal, NotRequired

import pydantic
from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from glm_jax._src.core.structured_outputs import StructuredOutputsParams
from glm_jax._src.server.body import (
    MAX_CHOICES,
    MAX_PROMPTS,
    ChatSettings,
    GenerationBody,
    NumLogprobs,
    TokenIds,
    json_format,
    unsupported,
)
from glm_jax._src.server.completions.encoder import ChatEncoder, CompletionEncoder, Options
from glm_jax._src.server.encoding import Encoder, ReplyContext
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.request import Conversation, GenerationRequest


class StreamOptions(pydantic.BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(pydantic.BaseModel):
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(pydantic.BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class _ChoicesBody(GenerationBody):
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: int | None = None
    prompt_logprobs: NumLogprobs | None = None
    return_token_ids: bool = False

    def model_post_init(self, context: Any) -> None:
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", "Use `n`.")

    def _constraint(self) -> StructuredOutputsParams | None:
        kind, named = self.response_format.type, self.response_format.json_schema
        return self.constraint(
            json_format(kind, named.json_schema if named else None, "response_format")
        )

    def _options(self) -> Options:
        return Options(
            stream=self.stream,
            include_usage=bool(self.stream_options.include_usage),
            continuous_usage=bool(self.stream_options.continuous_usage_stats),
            return_token_ids=self.return_token_ids,
            return_prompt_logprobs=self.prompt_logprobs is not None,
        )


class CompletionBody(_ChoicesBody):
    prompt: (
        str
        | TokenIds
        | Annotated[list[str | TokenIds], Field(max_length=MAX_PROMPTS, fail_fast=True)]
    )
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: NumLogprobs | None = None

    def to_request(self) -> GenerationRequest:
        if self.max_tokens == 0 and not self.echo:
            message = "`max_tokens` must be at least 1, unless `echo` is set."
            raise ApiError(400, "invalid_request", message, param="max_tokens")
        stated = self.max_tokens if "max_tokens" in self.model_fields_set else None
        wanted = [self.prompt_logprobs, self.logprobs if self.echo else None]
        params = self.sampling_params(
            # The default must not undercut `min_tokens`.
            max_tokens=max(self.max_tokens, self.min_tokens) if stated is None else stated,
            # A request that only scores its prompt has no use for it.
            min_tokens=min(self.min_tokens, 0) if stated == 0 else self.min_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=max((n for n in wanted if n is not None), default=None),
        )
        prompts: Any = self.prompt
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        return GenerationRequest(
            prompt=prompts,
            params=params,
            structured_outputs=self._constraint(),
            n=self.n,
            stream=self.stream,
            stated_max_tokens=stated,
        )

    def encoder(self, context: ReplyContext) -> Encoder:
        return CompletionEncoder(context, self._options(), echo=self.echo, num_top=self.logprobs)


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class MediaPart(TypedDict):
    type: Literal["image_url", "video_url", "audio_url", "input_audio", "file"]


class Function(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[dict[str, Any]]


class Tool(TypedDict):
    type: Literal["function"]
    function: Function


class CalledFunction(TypedDict):
    name: str
    arguments: str


class PastCall(TypedDict):
    id: NotRequired[str]
    function: CalledFunction


class Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | list[TextPart | MediaPart] | None]
    reasoning: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    tool_calls: NotRequired[list[PastCall] | None]
    tool_call_id: NotRequired[str]


class Thinking(pydantic.BaseModel):
    """Z.ai's own spelling of the template's switches."""

    type: Literal["enabled", "disabled"] | None = None
    clear_thinking: bool | None = None


class Reasoning(pydantic.BaseModel):
    """As the Responses API and OpenRouter spell it."""

    effort: str | None = None
    enabled: bool | None = None
    exclude: bool | None = None
    max_tokens: int | None = None


class ConversationBody(ChatSettings):
    # These types only describe the API. `text.messages` does the checking, for `LLM.chat` too.
    messages: SkipValidation[list[Message]] = []
    tools: SkipValidation[list[Tool] | None] = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    documents: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    thinking: Thinking = Thinking()

    def conversation(self) -> Conversation:
        if self.reasoning.max_tokens is not None:
            raise unsupported("reasoning", "Reasoning has no budget: set `effort` instead.")
        stated = "add_generation_prompt" in self.model_fields_set
        if self.continue_final_message and self.add_generation_prompt and stated:
            message = "`continue_final_message` and `add_generation_prompt` cannot both be true."
            raise ApiError(400, "invalid_request", message, param="continue_final_message")
        return Conversation(
            messages=self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            template_kwargs=self._template_kwargs(),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            parallel_tool_calls=self.parallel_tool_calls,
        )

    def _template_kwargs(self) -> dict[str, Any]:
        switch = self.thinking.type
        kwargs = self.template_kwargs(
            effort=self.reasoning_effort or self.reasoning.effort,
            thinking=self.reasoning.enabled if switch is None else switch == "enabled",
            clear_thinking=self.thinking.clear_thinking,
        )
        return kwargs | {"documents": self.documents} if self.documents else kwargs


class ChatBody(_ChoicesBody, ConversationBody):
    messages: SkipValidation[list[Message]]
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    include_reasoning: bool = True

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            message = "`top_logprobs` needs `logprobs` to be true."
            raise ApiError(400, "invalid_request", message, param="top_logprobs")
        stated = self.max_completion_tokens or self.max_tokens
        params = self.sampling_params(
            max_tokens=stated,
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
        )
        return GenerationRequest(
            prompt=self.conversation(),
            params=params,
            structured_outputs=self._constraint(),
            n=self.n,
            stream=self.stream,
            stated_max_tokens=stated,
        )

    def encoder(self, context: ReplyContext) -> Encoder:
        include_reasoning = self.include_reasoning and not self.reasoning.exclude
        return ChatEncoder(context, self._options(), include_reasoning=include_reasoning)
