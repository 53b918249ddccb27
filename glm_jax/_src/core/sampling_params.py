"""How one request samples and when it stops."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from glm_jax._src.core.errors import RequestError

MAX_LOGPROBS = 20

# The outer bounds keep the sampler's float32 arithmetic finite.
_REAL_RANGES = {
    "temperature": (0, 1000),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 1000),
}
_WHOLE_RANGES = {
    "max_tokens": (1, math.inf),
    "min_tokens": (0, math.inf),
    "top_k": (-1, math.inf),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
_MAX_BIAS = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Names follow vLLM's. None takes the value in the model's `generation_config.json`."""

    # A ceiling: a sequence also ends at the engine's `max_model_len`.
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    # None reports nothing, 0 the token's own log-probability, n the n likeliest beside it.
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if getattr(self, field.name) is None:
                object.__setattr__(self, field.name, field.default)
        self._check_numbers(_REAL_RANGES, numbers.Real, float, "a number")
        self._check_numbers(_WHOLE_RANGES, numbers.Integral, int, "a whole number")
        if self.top_p == 0:
            _refuse("top_p", "above 0 and at most 1", self.top_p)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            _refuse("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        object.__setattr__(self, "stop_token_ids", _ids("stop_token_ids", self.stop_token_ids))
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _logit_bias(self.logit_bias))

    def _check_numbers(
        self, ranges: Mapping[str, tuple[float, float]], kind: Any, plain: type, noun: str
    ) -> None:
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if value is None:
                continue
            if not _is_within(value, kind, low, high):
                span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
                _refuse(name, f"{noun} {span}", value)
            object.__setattr__(self, name, plain(value))


def _is_within(value: Any, kind: Any, low: float, high: float) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and low <= value <= high


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(string, str) and string for string in strings):
        _refuse("stop", "a string or a list of strings, none of them empty", stop)
    return strings


def _ids(name: str, values: Any) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        _refuse(name, "a list of token ids", values)
    ids = tuple(values)
    for value in ids:
        if not _is_within(value, numbers.Integral, 0, math.inf):
            _refuse(f"a token id in {name}", "a whole number of at least 0", value)
    return tuple(map(int, ids))


def _logit_bias(biases: Any) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        _refuse("logit_bias", "a mapping from token id to bias", biases)
    for bias in biases.values():
        if not _is_within(bias, numbers.Real, -_MAX_BIAS, _MAX_BIAS):
            _refuse("a bias in logit_bias", f"a number from -{_MAX_BIAS} to {_MAX_BIAS}", bias)
    return dict(zip(_ids("logit_bias", biases), map(float, biases.values())))


def _refuse(name: str, expected: str, value: Any) -> NoReturn:
    raise RequestError(f"{name} must be {expected}, not {value!r:.80}")
