"""How one request samples and when it stops."""

import dataclasses
from collections.abc import Mapping, Sequence

MAX_LOGPROBS = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Names follow vLLM's. None takes the value in the model's `generation_config.json`."""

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
    # None reports nothing, 0 the token's own log-probability, n the n likeliest beside it.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
