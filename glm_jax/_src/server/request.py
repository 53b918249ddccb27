"""The one request type that every API translates to."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from glm_jax._src.core.sampling_params import SamplingParams


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conversation:
    """Messages and tools in the form of chat completions, which is what templates read."""

    messages: Sequence[Any]
    tools: Sequence[Any] | None = None
    template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    parallel_tool_calls: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    # A conversation, or raw prompts as text or token ids.
    prompt: Conversation | Sequence[str | list[int]]
    params: SamplingParams
    # Choices for each prompt.
    n: int = 1
    stream: bool = False
    # The maximum that the client stated, which must fit in the context, unlike a default.
    # With 0 the prompt is only scored: one token is made and dropped.
    stated_max_tokens: int | None = None

    def params_of(self, choice: int) -> SamplingParams:
        if self.params.seed is None:
            return self.params
        return dataclasses.replace(self.params, seed=(self.params.seed + choice) % 2**63)
