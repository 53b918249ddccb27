"""Whole results of `LLM`, under vLLM's names, joined from a request's deltas."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from glm_jax._src.core.errors import GlmError
from glm_jax._src.engine.deltas import Delta, FinishReason
from glm_jax._src.engine.logprobs import TokenLogprobs
from glm_jax._src.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Logprob:
    logprob: float
    # From 1 for the likeliest. None for a token outside those asked for.
    rank: int | None
    decoded_token: str


@dataclasses.dataclass
class CompletionOutput:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    # One entry a token, by token id: the token itself first, then the likeliest.
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    index: int = 0


@dataclasses.dataclass
class RequestOutput:
    # None unless the prompt was given as text.
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    num_cached_tokens: int
    # With `aux_hidden_state_layers`: [every token but the last generated, layers, hidden].
    aux_hidden_states: np.ndarray | None
    # Why the request failed, when its `finish_reason` is "error".
    error: GlmError | None


def join_deltas(
    prompt: str | None, prompt_token_ids: list[int], deltas: Sequence[Delta], tokenizer: Tokenizer
) -> RequestOutput:
    def by_token_id(entry: TokenLogprobs) -> dict[int, Logprob]:
        ranked = [(*pair, rank) for rank, pair in enumerate(entry.top, 1)]
        return {
            token_id: Logprob(logprob, rank, tokenizer.decode([token_id]))
            for token_id, logprob, rank in [(entry.token_id, entry.logprob, None), *ranked]
        }

    first, last = deltas[0], deltas[-1]
    scored = [entry for delta in deltas for entry in delta.logprobs or ()]
    completion = CompletionOutput(
        text="".join(delta.text for delta in deltas),
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        logprobs=[by_token_id(entry) for entry in scored] if scored else None,
        cumulative_logprob=sum(entry.logprob for entry in scored) if scored else None,
    )
    prompt_logprobs = None
    if first.prompt_logprobs is not None:
        prompt_logprobs = [by_token_id(entry) if entry else None for entry in first.prompt_logprobs]
    return RequestOutput(
        prompt=prompt,
        prompt_token_ids=prompt_token_ids,
        outputs=[completion],
        prompt_logprobs=prompt_logprobs,
        num_cached_tokens=last.num_cached_tokens,
        aux_hidden_states=last.aux_hidden_states,
        error=last.error,
    )
