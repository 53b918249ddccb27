"""What the engine hands to its callers: deltas of a request, and statistics."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from glm_jax._src.core.errors import GlmError
from glm_jax._src.engine.logprobs import Logprobs, PromptLogprobs

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(slots=True)
class Delta:
    """What one step added to a request. The last delta, and no other, has a `finish_reason`.

    The token that stops a request is in `token_ids` but not in `text`. Text can trail its tokens,
    while a character is incomplete or may be the start of a stop string.
    """

    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    # One per token, if the request asked for them.
    logprobs: Logprobs | None = None
    # Whole, with the first token, if asked for. The first entry is None.
    prompt_logprobs: PromptLogprobs | None = None
    # Whole, in the last delta: [every token but the last, layers, hidden].
    aux_hidden_states: np.ndarray | None = None
    # Prompt tokens that came from the prefix cache, on the device or the host.
    num_cached_tokens: int = 0
    # When the request first left the queue, by `time.perf_counter`.
    admission_time: float = field(default=0.0, compare=False)
    finish_reason: FinishReason | None = None
    # The stop string or the caller's stop token id that ended it; None for an end-of-text token.
    stop_reason: str | int | None = None
    # Set when `finish_reason` is "error".
    error: GlmError | None = None
    # Which of a prompt's `n` choices this belongs to. Only `LLM` sets it.
    index: int = 0
    # Whole, in the last delta: [every token but the last, layers, top_k].
    routed_experts: np.ndarray | None = None

    def unpacked(self) -> "Delta":
        """With its log-probabilities as plain lists, as `LLM.stream` hands them out."""
        packed = {"logprobs": self.logprobs, "prompt_logprobs": self.prompt_logprobs}
        lists: dict[str, Any] = {name: list(v) for name, v in packed.items() if v is not None}
        return replace(self, **lists) if lists else self

    def extend(self, later: "Delta") -> None:
        """Takes in the next delta of the same request."""
        self.token_ids += later.token_ids
        self.text += later.text
        if self.logprobs is not None and later.logprobs is not None:
            self.logprobs.extend(later.logprobs)
        self.aux_hidden_states, self.error = later.aux_hidden_states, later.error
        self.routed_experts = later.routed_experts
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason


@dataclass(slots=True)
class EngineStats:
    """Gauges, then counters since start-up."""

    num_running: int = 0
    num_waiting: int = 0
    # Pages that requests hold. Cached pages that nobody holds count as free.
    pages_used: int = 0
    pages_total: int = 0
    host_pages_used: int = 0
    host_pages_total: int = 0

    steps: int = 0
    # Prompt tokens computed and tokens generated: in all, and the steps of up to 2**i of them.
    step_tokens: int = 0
    steps_by_size: list[int] = field(default_factory=lambda: [0] * 32)
    preemptions: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    # In tokens. `prefix_cache_hits` counts the device's alone.
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    host_cache_hits: int = 0
    # One draft is one request's verify step; the list has one count per draft position.
    num_drafts: int = 0
    accepted_per_position: list[int] = field(default_factory=list)

    @property
    def kv_cache_usage(self) -> float:
        return self.pages_used / max(self.pages_total, 1)

    @property
    def num_draft_tokens(self) -> int:
        return self.num_drafts * len(self.accepted_per_position)

    @property
    def num_accepted_tokens(self) -> int:
        return sum(self.accepted_per_position)

    @property
    def acceptance_length(self) -> float:
        """Mean tokens per verify step, the target's own token included."""
        return 1 + self.num_accepted_tokens / max(self.num_drafts, 1)

    @property
    def acceptance_rates(self) -> list[float]:
        return [count / max(self.num_drafts, 1) for count in self.accepted_per_position]
