"""Turns the engine's deltas for one sequence into an entry of a response's `choices`."""

import abc
import uuid
from collections.abc import Sequence
from typing import Any

from glm_jax._src.engine.deltas import Delta, TokenLogprobs
from glm_jax._src.server.protocol import ChatBody, CompletionBody, GenerationBody
from glm_jax._src.text.chat_template import ChatPrompt
from glm_jax._src.text.reply_parser import Reply, ReplyParser, ToolCall
from glm_jax._src.text.tag_tokens import TagTokens
from glm_jax._src.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Choice(abc.ABC):
    """Fed every delta in turn for a stream, or all of them joined into one for a whole reply."""

    starts_in_reasoning = False

    def __init__(
        self, body: GenerationBody, index: int, prompt_ids: Sequence[int], tokenizer: Tokenizer
    ) -> None:
        self.index, self.prompt_ids = index, prompt_ids
        self.params = body.sampling_params(index % body.n)
        # Of the deltas formatted so far.
        self.num_tokens = self.num_cached_tokens = 0
        self._return_token_ids = body.return_token_ids
        self._return_prompt_logprobs = body.prompt_logprobs is not None
        self._tokenizer = tokenizer
        self._is_first = True

    def format(self, delta: Delta) -> Json:
        self.num_tokens += len(delta.token_ids)
        self.num_cached_tokens = delta.num_cached_tokens
        entry = {
            "index": self.index,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            **self._fields(delta),
        }
        if delta.finish_reason:
            entry["stop_reason"] = delta.stop_reason
        if self._return_token_ids:
            entry["token_ids"] = delta.token_ids
            if self._is_first:
                entry["prompt_token_ids"] = list(self.prompt_ids)
        if self._return_prompt_logprobs and delta.prompt_logprobs:
            entry["prompt_logprobs"] = [e and self._by_token_id(e) for e in delta.prompt_logprobs]
        self._is_first = False
        return entry

    @abc.abstractmethod
    def _fields(self, delta: Delta) -> Json: ...

    def _token_name(self, token_id: int) -> str:
        """Part of a character is written as its bytes, so that no two tokens share a name."""
        data = self._tokenizer.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _by_token_id(self, entry: TokenLogprobs) -> Json:
        ranks = {token_id: rank for rank, (token_id, _) in enumerate(entry.top, 1)}
        return {
            str(token_id): {
                "logprob": _finite(logprob),
                "rank": ranks.get(token_id),
                "decoded_token": self._token_name(token_id),
            }
            for token_id, logprob in [(entry.token_id, entry.logprob), *entry.top]
        }


class CompletionChoice(Choice):
    def __init__(
        self, body: CompletionBody, index: int, prompt_ids: Sequence[int], tokenizer: Tokenizer
    ) -> None:
        super().__init__(body, index, prompt_ids, tokenizer)
        self._body = body
        self._text_offset = 0

    def _fields(self, delta: Delta) -> Json:
        text, token_ids = delta.text, delta.token_ids
        entries: list[TokenLogprobs | None] = list(delta.logprobs or ())
        if self._body.echo and self._is_first:
            text = self._tokenizer.decode(self.prompt_ids) + text
            token_ids = [*self.prompt_ids, *token_ids]
            entries = [*(delta.prompt_logprobs or ()), *entries]
        if self._body.logprobs is None:
            return {"text": text}
        return {"text": text, "logprobs": self._logprobs(token_ids, entries)}

    def _logprobs(self, token_ids: list[int], entries: list[TokenLogprobs | None]) -> Json:
        offsets = []
        for token_id in token_ids:
            offsets.append(self._text_offset)
            # Counts the characters that begin in this token.
            data = self._tokenizer.token_bytes(token_id)
            self._text_offset += sum(byte & 0xC0 != 0x80 for byte in data)
        return {
            "tokens": [self._token_name(token_id) for token_id in token_ids],
            "token_logprobs": [entry and _finite(entry.logprob) for entry in entries],
            "top_logprobs": [entry and self._by_name(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _by_name(self, entry: TokenLogprobs) -> dict[str, float]:
        pairs = [*entry.top[: self._body.logprobs], (entry.token_id, entry.logprob)]
        return {self._token_name(token_id): _finite(logprob) for token_id, logprob in pairs}


class ChatChoice(Choice):
    def __init__(
        self, body: ChatBody, index: int, prompt: ChatPrompt, tokenizer: Tokenizer
    ) -> None:
        super().__init__(body, index, prompt.token_ids, tokenizer)
        self.starts_in_reasoning = prompt.starts_in_reasoning
        self._body = body
        self._tag_tokens = TagTokens(tokenizer, skip_special_tokens=body.skip_special_tokens)
        self._parser = ReplyParser(
            starts_in_reasoning=prompt.starts_in_reasoning,
            tools=body.offered_tools(),
            tag_tokens=self._tag_tokens,
        )

    def _fields(self, delta: Delta) -> Json:
        self._tag_tokens.extend(delta.token_ids)
        pieces = [self._parser.push(delta.text)]
        if delta.finish_reason:
            pieces.append(self._parser.finish(finished=delta.finish_reason == "stop"))
        fields: Json = {"delta" if self._body.stream else "message": self._message(pieces)}
        if delta.finish_reason == "stop" and self._parser.made_whole_calls:
            fields["finish_reason"] = "tool_calls"
        if delta.logprobs is not None:
            fields["logprobs"] = {"content": [self._logprobs(entry) for entry in delta.logprobs]}
        return fields

    def _message(self, pieces: list[Reply]) -> Json:
        reply = Reply.join(pieces)
        calls = [c for c in reply.tool_calls if self._body.parallel_tool_calls or c.index == 0]
        message: Json = {"role": "assistant"} if self._is_first else {}
        if reply.content or self._is_first:
            message["content"] = reply.content or (None if calls else "")
        if reply.reasoning and self._body.include_reasoning:
            # Clients are split between the two names.
            message["reasoning"] = message["reasoning_content"] = reply.reasoning
        if calls:
            message["tool_calls"] = [self._tool_call(call) for call in calls]
        return message

    def _tool_call(self, call: ToolCall) -> Json:
        entry: Json = {"index": call.index} if self._body.stream else {}
        if call.name is None:
            return entry | {"function": {"arguments": call.arguments}}
        return entry | {
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }

    def _logprobs(self, entry: TokenLogprobs) -> Json:
        top = [self._token_logprob(token_id, logprob) for token_id, logprob in entry.top]
        return self._token_logprob(entry.token_id, entry.logprob) | {"top_logprobs": top}

    def _token_logprob(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self._token_name(token_id),
            "logprob": _finite(logprob),
            "bytes": list(self._tokenizer.token_bytes(token_id)),
        }


def _finite(logprob: float) -> float:
    """JSON has no infinity."""
    return max(logprob, -9999.0)
