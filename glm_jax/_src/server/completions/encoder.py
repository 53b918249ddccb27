"""Writes events as the `choices` of a chat completion or a text completion."""

import abc
import collections
import dataclasses
import itertools
import time
import uuid
from collections.abc import Iterable, Iterator

from glm_jax._src.server.completions import logprobs
from glm_jax._src.server.encoding import Encoder, Json, LazyList, ReplyContext
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.events import Event
from glm_jax._src.text.reply import Part, text_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    stream: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool
    return_prompt_logprobs: bool


class _ChoicesEncoder(Encoder):
    terminator = b"data: [DONE]\n\n"

    def __init__(self, context: ReplyContext, options: Options, id_prefix: str, kind: str) -> None:
        self._context, self._options, self._tokenizer = context, options, context.tokenizer
        self.repeats_prompt = options.return_token_ids or options.return_prompt_logprobs
        self._envelope = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": context.model,
        }

    def whole(self, choices: Iterable[Event]) -> Json:
        return self._whole(map(self._choice, choices))

    def step(self, event: Event) -> Iterator[Json]:
        chunk: Json = {**self._envelope, "choices": [self._choice(event)]}
        if self._options.continuous_usage:
            chunk["usage"] = self._usage()
        yield chunk

    def end(self) -> Iterator[Json]:
        if self._options.include_usage:
            yield {**self._envelope, "choices": [], "usage": self._usage()}

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error.openai_body()

    @abc.abstractmethod
    def _fields(self, event: Event) -> Json: ...

    def _whole(self, entries: Iterable[Json]) -> Json:
        return {**self._envelope, "choices": LazyList(entries, 1), "usage": self._usage()}

    def _choice(self, event: Event) -> Json:
        delta = event.delta
        entry = {
            "index": event.choice.index,
            "logprobs": None,
            "finish_reason": event.finish_reason,
            **self._fields(event),
        }
        if event.finish_reason:
            entry["stop_reason"] = delta.stop_reason
        if self._options.return_token_ids:
            entry["token_ids"] = delta.token_ids
            if event.is_first:
                entry["prompt_token_ids"] = event.choice.prompt_ids
        if self._options.return_prompt_logprobs and delta.prompt_logprobs:
            entries = logprobs.by_token_id(self._tokenizer, delta.prompt_logprobs)
            entry["prompt_logprobs"] = LazyList(entries)
        return entry

    def _usage(self) -> Json:
        usage = self._context.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


class CompletionEncoder(_ChoicesEncoder):
    def __init__(
        self, context: ReplyContext, options: Options, *, echo: bool, num_top: int | None
    ) -> None:
        super().__init__(context, options, "cmpl", "text_completion")
        self._echo, self._num_top = echo, num_top
        self.repeats_prompt |= echo
        self._text_lengths: collections.Counter[int] = collections.Counter()

    def _fields(self, event: Event) -> Json:
        delta, tokenizer, num_top = event.delta, self._tokenizer, self._num_top
        text, token_ids = delta.text, delta.token_ids
        prompt_entries = None
        if self._echo and event.is_first:
            text = tokenizer.decode(event.choice.prompt_ids) + text
            token_ids = [*event.choice.prompt_ids, *token_ids]
            prompt_entries = delta.prompt_logprobs
        if num_top is None:
            return {"text": text}
        own, top = (itertools.chain(prompt_entries or (), delta.logprobs or ()) for _ in range(2))
        columns = {
            "tokens": (logprobs.token_name(tokenizer, token_id) for token_id in token_ids),
            "token_logprobs": (entry and logprobs.finite(entry.logprob) for entry in own),
            "top_logprobs": (e and logprobs.by_name(tokenizer, e, num_top) for e in top),
            "text_offset": self._text_offsets(event.choice.index, token_ids),
        }
        return {"text": text, "logprobs": {name: LazyList(c) for name, c in columns.items()}}

    def _text_offsets(self, choice: int, token_ids: list[int]) -> Iterator[int]:
        for token_id in token_ids:
            yield self._text_lengths[choice]
            # Counts the characters that begin in this token.
            data = self._tokenizer.token_bytes(token_id)
            self._text_lengths[choice] += sum(byte & 0xC0 != 0x80 for byte in data)


class ChatEncoder(_ChoicesEncoder):
    def __init__(self, context: ReplyContext, options: Options, *, include_reasoning: bool) -> None:
        kind = "chat.completion.chunk" if options.stream else "chat.completion"
        super().__init__(context, options, "chatcmpl", kind)
        self._include_reasoning = include_reasoning

    def whole(self, choices: Iterable[Event]) -> Json:
        # vLLM puts these beside the choices in chat, and inside them in completions.
        shared: Json = {}

        def without_prompt(event: Event) -> Json:
            entry = self._choice(event)
            for name in ("prompt_logprobs", "prompt_token_ids"):
                if name in entry:
                    shared[name] = entry.pop(name)
            return entry

        entries = map(without_prompt, choices)
        return self._whole(itertools.chain([next(entries)], entries)) | shared

    def _fields(self, event: Event) -> Json:
        fields: Json = {"delta" if self._options.stream else "message": self._message(event)}
        if event.delta.logprobs is not None:
            entries = (logprobs.with_bytes(self._tokenizer, e) for e in event.delta.logprobs)
            fields["logprobs"] = {"content": LazyList(entries)}
        return fields

    def _usage(self) -> Json:
        details = {"reasoning_tokens": self._context.usage().reasoning_tokens}
        return super()._usage() | {"completion_tokens_details": details}

    def _message(self, event: Event) -> Json:
        content, reasoning = text_of(event.parts, "content"), text_of(event.parts, "reasoning")
        calls = [self._tool_call(part) for part in event.parts if part.kind == "call"]
        message: Json = {"role": "assistant"} if event.is_first else {}
        if content or event.is_first:
            message["content"] = content or (None if calls else "")
        if reasoning and self._include_reasoning:
            # Clients are split between the two names.
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return message

    def _tool_call(self, call: Part) -> Json:
        entry: Json = {"index": call.index} if self._options.stream else {}
        if call.name is None:
            return entry | {"function": {"arguments": call.text}}
        return entry | {
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.text},
        }
