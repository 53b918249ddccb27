"""How one request samples and when it stops."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, NoReturn

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf, SkipValidation, Strict
from pydantic_core import PydanticKnownError

from glm_jax._src.core.errors import RequestError
from glm_jax._src.core.structured_outputs import StructuredOutputsParams

MAX_LOGPROBS = 20
MAX_CHOICES = 16384


def _python_number(value: Any) -> Any:
    """Unwraps a numpy or JAX scalar, which pydantic's strict mode would refuse."""
    if getattr(value, "shape", None) == ():
        return value.item()
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return int(value) if is_whole else value


def _as_tuple(value: Any) -> Any:
    """Any iterable will do for a list: a set, a generator, an array."""
    is_scalar = getattr(value, "shape", None) == ()
    return tuple(value) if isinstance(value, Iterable) and not is_scalar else value


def _as_strings(value: Any) -> Any:
    return (value,) if isinstance(value, str) else _as_tuple(value)


def _not_empty(text: str) -> str:
    if not text:
        raise PydanticKnownError("string_too_short", {"min_length": 1})
    return text


_Int = Annotated[int, Strict(), BeforeValidator(_python_number)]
_Float = Annotated[float, Strict(), BeforeValidator(_python_number)]
_Flag = SkipValidation[bool]
_TokenId = Annotated[_Int, Field(ge=0)]
_Penalty = Annotated[_Float, Field(ge=-2, le=2)]
_NumLogprobs = Annotated[_Int, Field(ge=0, le=MAX_LOGPROBS)]
_Stop = Annotated[InstanceOf[str], AfterValidator(_not_empty)]
_Biases = Mapping[_TokenId, Annotated[_Float, Field(ge=-100, le=100)]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Names follow vLLM's. None takes the value in the model's `generation_config.json`."""

    # Choices for each prompt. With a seed, choice i has `seed + i`.
    n: Annotated[_Int, Field(ge=1, le=MAX_CHOICES)] = 1
    # A ceiling: a sequence also ends at the engine's `max_model_len`. 0 only scores the prompt.
    max_tokens: Annotated[_Int, Field(ge=0)] | None = None
    min_tokens: Annotated[_Int, Field(ge=0)] = 0
    # The outer bounds of the floats keep the sampler's float32 arithmetic finite.
    temperature: Annotated[_Float, Field(ge=0, le=1000)] | None = None
    top_p: Annotated[_Float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[_Int, Field(ge=-1)] | None = None
    min_p: Annotated[_Float, Field(ge=0, le=1)] | None = None
    seed: Annotated[_Int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[_Float, Field(ge=0.001, le=1000)] | None = None
    logit_bias: Annotated[_Biases, AfterValidator(dict)] | None = None
    stop: Annotated[Sequence[_Stop], BeforeValidator(_as_strings)] = ()
    stop_token_ids: Annotated[Sequence[_TokenId], BeforeValidator(_as_tuple)] = ()
    ignore_eos: _Flag = False
    include_stop_str_in_output: _Flag = False
    skip_special_tokens: _Flag = True
    # None reports nothing, 0 the token's own log-probability, n the n likeliest beside it.
    logprobs: _NumLogprobs | None = None
    prompt_logprobs: _NumLogprobs | None = None
    structured_outputs: InstanceOf[StructuredOutputsParams] | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            unset = value is None or value is field.default
            value = field.default if unset else _validate(field.name, value)
            object.__setattr__(self, field.name, value)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            reason = f"should be at most max_tokens ({self.max_tokens})"
            _refuse("min_tokens", reason, self.min_tokens)


# A pydantic dataclass would raise its own error type, also for a misspelt argument.
_VALIDATORS: dict[str, pydantic.TypeAdapter[Any]] = {
    name: pydantic.TypeAdapter(hint) for name, hint in SamplingParams.__annotations__.items()
}


def _validate(name: str, value: Any) -> Any:
    try:
        return _VALIDATORS[name].validate_python(value)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
    where = f"an entry of {name}" if problem["loc"] else name
    reason = problem["msg"].removeprefix("Input ").removeprefix("String ")
    _refuse(where, reason, problem["input"])


def _refuse(name: str, reason: str, value: Any) -> NoReturn:
    raise RequestError(f"{name} {reason}, not {value!r:.80}")
