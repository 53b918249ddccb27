"""What the APIs' request bodies share: parsing, limits, and the sampling settings."""

import abc
import re
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import Field

from glm_jax._src.core.errors import RequestError
from glm_jax._src.core.sampling_params import MAX_LOGPROBS, SamplingParams
from glm_jax._src.core.structured_outputs import StructuredOutputsParams
from glm_jax._src.server.encoding import Encoder, ReplyContext
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.request import GenerationRequest
from glm_jax._src.text import large_json

MAX_CHOICES = 128
MAX_PROMPTS = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_IDS = 256

TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
# Failing fast keeps a million wrong items from becoming a million errors.
# A call into Python after each list lets other threads run between the prompts of a batch.
TokenIds = Annotated[list[TokenId], Field(fail_fast=True), pydantic.AfterValidator(lambda ids: ids)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)]

# In the place of an error: a field or an index, as opposed to the name of a union's branch.
_PATH_STEP = re.compile(r"(?!str$)[a-z0-9_]{1,64}")

# Fields that would change the output and are not implemented, with the values that change nothing.
# A body that declares one of them implements it.
_UNIMPLEMENTED_IN_PROMPTS: dict[str, tuple[Any, ...]] = {
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "enable_thinking": (True,),
    "function_call": ("none",),
    "functions": ([],),
    "reasoning": ({},),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
}
UNIMPLEMENTED = _UNIMPLEMENTED_IN_PROMPTS | {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "cache_salt": (),
    "custom_logit_processor": (),
    "ebnf": (),
    "ec_transfer_params": ({},),
    "echo": (False,),
    "grammar": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "json_schema": (),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "lora_path": (),
    "modalities": (["text"],),
    "no_repeat_ngram_size": (0,),
    "prompt_embeds": (),
    "regex": (),
    "repetition_detection": ({},),
    "response_format": ({"type": "text"},),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_weight_versions": (False,),
    "structural_tag": (),
    "thinking_token_budget": (-1,),
    "top_a": (0,),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    "web_search_options": (),
}


def unsupported(name: str, detail: str = "") -> ApiError:
    message = f"`{name}` would change the output, and this server does not implement it."
    return ApiError(400, "unsupported_parameter", f"{message} {detail}".strip(), param=name)


class Body(pydantic.BaseModel):
    """Unknown fields and nulls are ignored."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False)
    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = _UNIMPLEMENTED_IN_PROMPTS

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        try:
            fields = large_json.parse(data, "The body")
        except RequestError:
            raise
        except ValueError as error:
            raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "invalid_json", "The body must be a JSON object.")
        fields = {name: value for name, value in fields.items() if value is not None}
        for name, harmless in cls.unimplemented.items():
            if name in fields and name not in cls.model_fields and fields[name] not in harmless:
                raise unsupported(name)
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            raise _invalid(error) from None


def _invalid(error: pydantic.ValidationError) -> ApiError:
    """Names the deepest place in the first bad field. Each branch of a union has its own error."""
    problems = error.errors(include_input=False, include_url=False)[:8]
    name = str(problems[0]["loc"][0])
    reasons: dict[str, dict[str, None]] = {}
    for problem in (problem for problem in problems if problem["loc"][0] == name):
        steps = (str(step) for step in problem["loc"] if _PATH_STEP.fullmatch(str(step)))
        reasons.setdefault(".".join(steps), {})[problem["msg"]] = None
    path = max(reasons, key=lambda path: path.count("."))
    return ApiError(400, "invalid_request", f"`{path}`: {'; or '.join(reasons[path])}.", param=name)


class ChatSettings(Body):
    """Of a body that holds a conversation."""

    chat_template_kwargs: dict[str, Any] = {}

    def template_kwargs(
        self, *, effort: str | None, thinking: bool | None = None, clear_thinking: bool | None
    ) -> dict[str, Any]:
        """The arguments are the API's own switches. None leaves the template's default."""
        switches = {
            "reasoning_effort": effort,
            "enable_thinking": False if effort == "none" else thinking,
            "clear_thinking": clear_thinking,
        }
        pairs = [*switches.items(), *self.chat_template_kwargs.items()]
        return {name: value for name, value in pairs if value is not None}


class StructuredOutputs(pydantic.BaseModel):
    """vLLM's. `StructuredOutputsParams` checks that they fit together."""

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    whitespace_pattern: str | None = None
    disable_additional_properties: bool | None = None
    structural_tag: str | None = None

    def to_params(self) -> StructuredOutputsParams | None:
        given = self.model_dump(by_alias=True, exclude_none=True)
        for name in ("disable_additional_properties", "structural_tag"):
            if given.pop(name, None):
                raise unsupported(f"structured_outputs.{name}")
        return StructuredOutputsParams(**given) if given else None


def json_format(
    kind: str, schema: dict[str, Any] | None, param: str
) -> StructuredOutputsParams | None:
    """What one of OpenAI's formats asks for. `param` is the field that held it."""
    if kind == "json_schema" and schema is None:
        message = f"`{param}`: a format of type 'json_schema' needs a `schema`."
        raise ApiError(400, "invalid_request", message, param=param)
    if kind == "json_schema":
        return StructuredOutputsParams(json=schema)
    return StructuredOutputsParams(json_object=True) if kind == "json_object" else None


class GenerationBody(Body):
    """Every API takes vLLM's sampling settings. `SamplingParams` checks their ranges."""

    unimplemented = UNIMPLEMENTED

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
    structured_outputs: StructuredOutputs = StructuredOutputs()

    @abc.abstractmethod
    def to_request(self) -> GenerationRequest: ...

    @abc.abstractmethod
    def encoder(self, context: ReplyContext) -> Encoder: ...

    def sampling_params(self, **settings: Any) -> SamplingParams:
        """`settings` are those that each API spells its own way."""
        shared = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        shared["stop"] = tuple(filter(None, [*stop, *settings.pop("stop", ())]))
        return SamplingParams(**shared | settings)

    def constraint(self, wanted: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        """`wanted` is what the API's own field for the format asks for."""
        given = self.structured_outputs.to_params()
        if given and wanted:
            message = "Ask for a format or send `structured_outputs`, not both."
            raise ApiError(400, "invalid_request", message, param="structured_outputs")
        return given or wanted


_SAMPLING_FIELDS = GenerationBody.model_fields.keys() - {"model", "stream", "structured_outputs"}
