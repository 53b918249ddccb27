"""Request bodies. Names and defaults follow OpenAI's API and vLLM's additions to it."""

from typing import Annotated, Any, ClassVar, Literal, NotRequired, Self

import pydantic
import pydantic_core
from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from glm_jax._src.core.sampling_params import MAX_LOGPROBS, SamplingParams
from glm_jax._src.server.errors import ApiError

MAX_CHOICES = 128
MAX_PROMPTS = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_IDS = 256

TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
# Failing fast keeps a million wrong items from becoming a million errors.
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]

# Fields that would change the output and are not implemented, with the values that change nothing.
_UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "cache_salt": (),
    "chat_template": (),
    "continue_final_message": (False,),
    "custom_logit_processor": (),
    "documents": ([],),
    "ebnf": (),
    "enable_thinking": (True,),
    "function_call": ("none",),
    "functions": ([],),
    "grammar": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "lora_path": (),
    "modalities": (["text"],),
    "no_repeat_ngram_size": (0,),
    "prompt_embeds": (),
    "reasoning": ({},),
    "regex": (),
    "response_format": ({"type": "text"},),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": (),
    "structured_outputs": ({},),
    "suffix": ("",),
    "thinking_token_budget": (),
    "top_a": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "web_search_options": (),
}


def _unimplemented(name: str, detail: str = "") -> ApiError:
    message = f"`{name}` would change the output, and this server does not implement it."
    return ApiError(400, "unsupported_parameter", f"{message} {detail}".strip(), param=name)


class Body(pydantic.BaseModel):
    """Unknown fields and nulls are ignored."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False)
    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = _UNIMPLEMENTED

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            # This parser also refuses deep nesting and lone surrogates.
            fields = pydantic_core.from_json(data, allow_inf_nan=False, cache_strings="keys")
        except ValueError as error:
            raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "invalid_json", "The body must be a JSON object.")
        fields = {name: value for name, value in fields.items() if value is not None}
        for name, harmless in cls.unimplemented.items():
            if name in fields and fields[name] not in harmless:
                raise _unimplemented(name)
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)
            name = str(problems[0]["loc"][0])
            reasons = dict.fromkeys(p["msg"] for p in problems[:8] if p["loc"][0] == name)
            message = f"`{name}`: {'; or '.join(reasons)}."
            raise ApiError(400, "invalid_request", message, param=name) from None


class StreamOptions(pydantic.BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(Body):
    """`SamplingParams` checks the ranges of the sampling settings."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: int | None = None
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)] = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_STOP_IDS)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: NumLogprobs | None = None
    return_token_ids: bool = False

    def model_post_init(self, context: Any) -> None:
        if self.best_of not in (None, 1, self.n):
            raise _unimplemented("best_of", "Use `n`.")

    @property
    def stated_max_tokens(self) -> int | None:
        """The maximum that must fit in the context, unlike a default."""
        return self.max_tokens if "max_tokens" in self.model_fields_set else None

    def sampling_params(self, choice: int) -> SamplingParams:
        return SamplingParams(
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            seed=None if self.seed is None else (self.seed + choice) % 2**63,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            stop_token_ids=tuple(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            **self._route_params(),
        )

    def _route_params(self) -> dict[str, Any]:
        """The settings that the two routes spell differently."""
        raise NotImplementedError


class CompletionBody(GenerationBody):
    prompt: (
        str
        | TokenIds
        | Annotated[list[str | TokenIds], Field(max_length=MAX_PROMPTS, fail_fast=True)]
    )
    max_tokens: int | None = Field(16, ge=0)
    echo: bool = False
    logprobs: NumLogprobs | None = None

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.max_tokens == 0 and not self.echo:
            message = "`max_tokens` must be at least 1, unless `echo` is set."
            raise ApiError(400, "invalid_request", message, param="max_tokens")

    @property
    def prompts(self) -> list[Any]:
        """Each is a text or a list of token ids."""
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt

    def _route_params(self) -> dict[str, Any]:
        wanted = [self.prompt_logprobs, self.logprobs if self.echo else None]
        # The default must not undercut `min_tokens`. With 0, one token is made and dropped.
        default = max(self.max_tokens or 1, self.min_tokens)
        return {
            "max_tokens": self.stated_max_tokens or default,
            "logprobs": self.logprobs,
            "prompt_logprobs": max((n for n in wanted if n is not None), default=None),
        }


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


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
    content: NotRequired[str | list[TextPart] | None]
    reasoning: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    tool_calls: NotRequired[list[PastCall] | None]
    tool_call_id: NotRequired[str]


class Thinking(pydantic.BaseModel):
    """Z.ai's own spelling of the template's switches."""

    type: Literal["enabled", "disabled"] = "enabled"
    clear_thinking: bool | None = None


class Conversation(Body):
    # These types only describe the API. `text.messages` does the checking, for `LLM.chat` too.
    messages: SkipValidation[list[Message]] = []
    tools: SkipValidation[list[Tool] | None] = None
    tool_choice: str | dict[str, Any] = "auto"
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    thinking: Thinking | None = None

    def offered_tools(self) -> Any:
        if self.tool_choice not in ("auto", "none"):
            raise _unimplemented("tool_choice", "A call cannot be forced: use 'auto' or 'none'.")
        return self.tools if self.tool_choice == "auto" else None

    def template_kwargs(self) -> dict[str, Any]:
        implied: dict[str, Any] = {}
        if self.reasoning_effort is not None:
            implied["reasoning_effort"] = self.reasoning_effort
        if self.reasoning_effort == "none" or (self.thinking and self.thinking.type == "disabled"):
            implied["enable_thinking"] = False
        if self.thinking and self.thinking.clear_thinking is not None:
            implied["clear_thinking"] = self.thinking.clear_thinking
        return implied | {k: v for k, v in self.chat_template_kwargs.items() if v is not None}


class ChatBody(GenerationBody, Conversation):
    unimplemented = _UNIMPLEMENTED | {"echo": (False,)}

    messages: SkipValidation[list[Message]]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.top_logprobs and not self.logprobs:
            message = "`top_logprobs` needs `logprobs` to be true."
            raise ApiError(400, "invalid_request", message, param="top_logprobs")

    @property
    def stated_max_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def _route_params(self) -> dict[str, Any]:
        return {
            "max_tokens": self.stated_max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "prompt_logprobs": self.prompt_logprobs,
        }


class TokenizeBody(Conversation):
    """Holds either `prompt` or `messages`."""

    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: TokenIds
