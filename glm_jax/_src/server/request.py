"""The one request type that every API translates to."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.core.structured_outputs import StructuredOutputsParams


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conversation:
    """Messages and tools in the form of chat completions, which is what templates read."""

    messages: Sequence[Any]
    tools: Sequence[Any] | None = None
    template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True


def function_tool(
    name: str | None,
    description: str | None,
    parameters: Mapping[str, Any] | None,
    strict: bool | None,
    defer_loading: bool | None = None,
) -> dict[str, Any]:
    """Templates print the keys in this order, and leave out those that are None."""
    function = {"name": name, "description": description, "parameters": parameters}
    flags = {"strict": strict or None, "defer_loading": defer_loading or None}
    return {"type": "function", "function": function | flags}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    # A conversation, or raw prompts as text or token ids.
    prompt: Conversation | Sequence[str | list[int]]
    params: SamplingParams
    structured_outputs: StructuredOutputsParams | None = None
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
