"""The one stream of events that every API encodes: the engine's deltas, parsed and counted."""

import dataclasses
from collections.abc import Sequence

from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.deltas import Delta
from glm_jax._src.server.request import Conversation
from glm_jax._src.text.chat_template import ChatPrompt
from glm_jax._src.text.reply_parser import Reply, ReplyParser
from glm_jax._src.text.tag_tokens import TagTokens
from glm_jax._src.text.tokenizer import Tokenizer


@dataclasses.dataclass(slots=True)
class Event:
    """What one step added to one choice."""

    choice: "Choice"
    delta: Delta
    # The delta's text as the parser reads it. Empty for a raw prompt.
    reply: Reply
    # The engine's, or "tool_calls" for a reply that ends with whole calls.
    finish_reason: str | None
    is_first: bool

    @staticmethod
    def join(events: Sequence["Event"]) -> "Event":
        """All of one choice's events as one. It takes over the first one's delta."""
        delta = events[0].delta
        for event in events[1:]:
            delta.extend(event.delta)
        reply = Reply.join(event.reply for event in events)
        return dataclasses.replace(events[-1], delta=delta, reply=reply, is_first=True)


class Choice:
    """One sequence of a request. Its counts cover the deltas read so far."""

    starts_in_reasoning = False

    def __init__(self, index: int, prompt_ids: Sequence[int], params: SamplingParams) -> None:
        self.index, self.prompt_ids, self.params = index, prompt_ids, params
        self.num_tokens = self.num_cached_tokens = 0
        self._is_first = True

    def read(self, delta: Delta) -> Event:
        event = Event(self, delta, Reply(), delta.finish_reason, self._is_first)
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
        conversation: Conversation,
        tokenizer: Tokenizer,
    ) -> None:
        super().__init__(index, prompt.token_ids, params)
        self.starts_in_reasoning = prompt.starts_in_reasoning
        self._parallel_tool_calls = conversation.parallel_tool_calls
        self._tag_tokens = TagTokens(tokenizer, skip_special_tokens=params.skip_special_tokens)
        self._parser = ReplyParser(
            starts_in_reasoning=prompt.starts_in_reasoning,
            tools=conversation.tools,
            tag_tokens=self._tag_tokens,
        )

    def read(self, delta: Delta) -> Event:
        event = super().read(delta)
        self._tag_tokens.extend(delta.token_ids)
        pieces = [self._parser.push(delta.text)]
        if delta.finish_reason:
            pieces.append(self._parser.finish(finished=delta.finish_reason == "stop"))
        event.reply = reply = Reply.join(pieces)
        reply.tool_calls = [c for c in reply.tool_calls if self._parallel_tool_calls or not c.index]
        if delta.finish_reason == "stop" and self._parser.made_whole_calls:
            event.finish_reason = "tool_calls"
        return event


@dataclasses.dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int

    @staticmethod
    def of(choices: Sequence[Choice], n: int) -> "Usage":
        """A prompt counts once, though it has `n` choices."""
        return Usage(
            prompt_tokens=sum(len(choice.prompt_ids) for choice in choices[::n]),
            cached_tokens=sum(choice.num_cached_tokens for choice in choices[::n]),
            completion_tokens=sum(choice.num_tokens for choice in choices),
        )
