"""What the APIs' request bodies share: parsing, limits, and the sampling settings."""

import abc
from typing import Annotated, Any, ClassVar, Self

import pydantic
import pydantic_core
from pydantic import Field

from glm_jax._src.core.sampling_params import MAX_LOGPROBS, SamplingParams
from glm_jax._src.server.encoding import Encoder, ReplyContext
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.request import GenerationRequest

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
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)]

# Fields that would change the output and are not implemented, with the values that change nothing.
UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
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


def unsupported(name: str, detail: str = "") -> ApiError:
    message = f"`{name}` would change the output, and this server does not implement it."
    return ApiError(400, "unsupported_parameter", f"{message} {detail}".strip(), param=name)


class Body(pydantic.BaseModel):
    """Unknown fields and nulls are ignored."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False)
    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = UNIMPLEMENTED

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
                raise unsupported(name)
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)
            name = str(problems[0]["loc"][0])
            reasons = dict.fromkeys(p["msg"] for p in problems[:8] if p["loc"][0] == name)
            message = f"`{name}`: {'; or '.join(reasons)}."
            raise ApiError(400, "invalid_request", message, param=name) from None


class GenerationBody(Body):
    """Every API takes vLLM's sampling settings. `SamplingParams` checks their ranges."""

    stream: bool = False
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
    stop: Stop | Stops = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_STOP_IDS)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    @abc.abstractmethod
    def to_request(self) -> GenerationRequest: ...

    @abc.abstractmethod
    def encoder(self, context: ReplyContext) -> Encoder: ...

    def sampling_params(self, **settings: Any) -> SamplingParams:
        """`settings` are those that each API spells its own way."""
        shared = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return SamplingParams(**shared | {"stop": tuple(filter(None, stop))} | settings)


_SAMPLING_FIELDS = GenerationBody.model_fields.keys() - {"model", "stream"}
