"""The one stream of events that every API encodes: the engine's deltas, parsed and counted."""

import dataclasses
import math
from collections.abc import Sequence

from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.deltas import Delta
from glm_jax._src.text import reply
from glm_jax._src.text.chat_template import ChatPrompt
from glm_jax._src.text.declared_tools import DeclaredTools
from glm_jax._src.text.reply_parser import ReplyParser
from glm_jax._src.text.tag_tokens import TagTokens
from glm_jax._src.text.tokenizer import Tokenizer


@dataclasses.dataclass(slots=True)
class Event:
    """What one step added to one choice."""

    choice: "Choice"
    delta: Delta
    # The delta's text as the parser reads it. Empty for a raw prompt.
    parts: list[reply.Part]
    # The engine's, or "tool_calls" for a reply that ends with whole calls.
    finish_reason: str | None
    is_first: bool
    # In the last event: the reply ends in a call whose arguments are unterminated JSON.
    call_was_cut: bool = False

    @staticmethod
    def join(events: Sequence["Event"]) -> "Event":
        """All of one choice's events as one. It takes over the first one's delta."""
        delta = events[0].delta
        for event in events[1:]:
            delta.extend(event.delta)
        parts = reply.join(part for event in events for part in event.parts)
        return dataclasses.replace(events[-1], delta=delta, parts=parts, is_first=True)


class Choice:
    """One sequence of a request. Its counts cover the deltas read so far."""

    starts_in_reasoning = False

    def __init__(self, index: int, prompt_ids: Sequence[int], params: SamplingParams) -> None:
        self.index, self.prompt_ids, self.params = index, prompt_ids, params
        self.num_tokens = self.num_cached_tokens = self.num_reasoning_tokens = 0
        self._is_first = True

    def read(self, delta: Delta) -> Event:
        event = Event(self, delta, [], delta.finish_reason, self._is_first)
        self.num_tokens += len(delta.token_ids)
        self.num_cached_tokens = delta.num_cached_tokens
        self._is_first = False
        return event


class ChatChoice(Choice):
    def __init__(
        self,
        index: int,
        prompt: ChatPrompt,
        params: SamplingParams,
        tokenizer: Tokenizer,
        tools: DeclaredTools,
        *,
        parallel_tool_calls: bool,
    ) -> None:
        super().__init__(index, prompt.token_ids, params)
        self.starts_in_reasoning = prompt.starts_in_reasoning
        # A grammar sees to this too, but a load test runs without one.
        self._max_calls = math.inf if parallel_tool_calls else 1
        self._tag_tokens = TagTokens(tokenizer, skip_special_tokens=params.skip_special_tokens)
        self._parser = ReplyParser(
            starts_in_reasoning=prompt.starts_in_reasoning, tools=tools, tag_tokens=self._tag_tokens
        )

    def read(self, delta: Delta) -> Event:
        event, parser = super().read(delta), self._parser
        self._tag_tokens.extend(delta.token_ids)
        parts = parser.push(delta.text)
        if delta.finish_reason:
            parts = reply.join(parts + parser.finish(finished=delta.finish_reason == "stop"))
            event.call_was_cut = parser.inside_call and parser.num_calls <= self._max_calls
        if delta.finish_reason == "stop" and parser.num_calls and not event.call_was_cut:
            event.finish_reason = "tool_calls"
        event.parts = [part for part in parts if part.index < self._max_calls]
        self.num_reasoning_tokens = parser.num_reasoning_tokens
        return event


@dataclasses.dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int

    @staticmethod
    def of(choices: Sequence[Choice], n: int) -> "Usage":
        """A prompt counts once, though it has `n` choices."""
        return Usage(
            prompt_tokens=sum(len(choice.prompt_ids) for choice in choices[::n]),
            cached_tokens=sum(choice.num_cached_tokens for choice in choices[::n]),
            completion_tokens=sum(choice.num_tokens for choice in choices),
            reasoning_tokens=sum(choice.num_reasoning_tokens for choice in choices),
        )
