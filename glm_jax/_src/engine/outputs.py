"""Whole results of `LLM`, under vLLM's names, joined from a request's deltas."""

import dataclasses
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from glm_jax._src.core.errors import GlmError
from glm_jax._src.engine.deltas import Delta, FinishReason
from glm_jax._src.engine.jobs import Job
from glm_jax._src.engine.logprobs import TokenLogprobs
from glm_jax._src.text import reply
from glm_jax._src.text.declared_tools import DeclaredTools
from glm_jax._src.text.reply_parser import ReplyParser
from glm_jax._src.text.tag_tokens import TagTokens
from glm_jax._src.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Logprob:
    logprob: float
    # From 1 for the likeliest.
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
    # With `aux_hidden_state_layers`: [every token but the last generated, layers, hidden].
    aux_hidden_states: np.ndarray | None = None
    # With `enable_return_routed_experts`: [the same tokens, layers, top_k]; -1 for a dense layer.
    routed_experts: np.ndarray | None = None
    # From `chat`: `text` taken apart. Calls have OpenAI's form, ready for the next turn's messages.
    reasoning: str | None = None
    content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


@dataclasses.dataclass
class RequestOutput:
    # None unless the prompt was given as text.
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    num_cached_tokens: int
    aux_hidden_states: np.ndarray | None  # Those of the first choice.
    # Why the request failed, when a choice's `finish_reason` is "error".
    error: GlmError | None


def join_deltas(
    job: Job, choices: Sequence[Sequence[Delta]], tokenizer: Tokenizer
) -> RequestOutput:
    def by_token_id(entry: TokenLogprobs) -> dict[int, Logprob]:
        ranked = [(*pair, rank) for rank, pair in enumerate(entry.top, 1)]
        return {
            token_id: Logprob(logprob, rank, tokenizer.decode([token_id]))
            for token_id, logprob, rank in [(entry.token_id, entry.logprob, entry.rank), *ranked]
        }

    def completion(deltas: Sequence[Delta]) -> CompletionOutput:
        scored, last = [entry for delta in deltas for entry in delta.logprobs or ()], deltas[-1]
        return CompletionOutput(
            text="".join(delta.text for delta in deltas),
            token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
            finish_reason=last.finish_reason,
            stop_reason=last.stop_reason,
            logprobs=[by_token_id(entry) for entry in scored] if scored else None,
            cumulative_logprob=sum(entry.logprob for entry in scored) if scored else None,
            index=last.index,
            routed_experts=last.routed_experts,
            aux_hidden_states=last.aux_hidden_states,
        )

    first, last = choices[0][0], choices[0][-1]
    prompt_logprobs = None
    if first.prompt_logprobs is not None:
        prompt_logprobs = [by_token_id(entry) if entry else None for entry in first.prompt_logprobs]
    return RequestOutput(
        prompt=job.text,
        prompt_token_ids=job.tokens.prompt.tolist(),
        outputs=[completion(deltas) for deltas in choices],
        prompt_logprobs=prompt_logprobs,
        num_cached_tokens=last.num_cached_tokens,
        aux_hidden_states=last.aux_hidden_states,
        error=next((deltas[-1].error for deltas in choices if deltas[-1].error), None),
    )


def parse_chat(
    output: CompletionOutput, job: Job, tokenizer: Tokenizer, tools: DeclaredTools
) -> None:
    """Fills in the reasoning, content and calls, as the server would send them."""
    tag_tokens = TagTokens(tokenizer, skip_special_tokens=job.params.skip_special_tokens)
    tag_tokens.extend(output.token_ids)
    parser = ReplyParser(
        starts_in_reasoning=job.starts_in_reasoning, tools=tools, tag_tokens=tag_tokens
    )
    pieces = parser.push(output.text) + parser.finish(finished=output.finish_reason == "stop")
    parts = reply.join(pieces)
    output.reasoning = reply.text_of(parts, "reasoning")
    output.content = reply.text_of(parts, "content")
    output.tool_calls = [
        {
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": part.name, "arguments": part.text},
        }
        for part in parts
        if part.kind == "call"
    ]
