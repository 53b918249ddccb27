"""Writes events as one of Anthropic's messages, a content block for each part of the reply."""

import uuid
from collections.abc import Iterable, Iterator

from glm_jax._src.server.encoding import Encoder, Json, RawJson, ReplyContext
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.events import Event
from glm_jax._src.text.reply import Part

# Clients keep a thinking block only if it is signed. Nothing checks the signature.
_SIGNATURE = "Z2xtLWpheA=="
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageEncoder(Encoder):
    names_events = True

    def __init__(self, context: ReplyContext) -> None:
        self._context = context
        self._open: Part | None = None
        self._index = -1

    def whole(self, choices: Iterable[Event]) -> Json:
        [event] = choices
        blocks = [_whole_block(part) for part in event.parts]
        if event.call_was_cut:
            blocks[-1]["input"] = {}  # It must be an object, and half an edit must not run.
        return self._message() | {"content": blocks, **_ending(event)}

    def step(self, event: Event) -> Iterator[Json]:
        if event.is_first:  # Not sooner: only now is it known how much of the prompt was cached.
            yield {"type": "message_start", "message": self._message()}
        for part in event.parts:
            if not part.continues(self._open):
                yield from self._close_block()
                self._open, self._index = part, self._index + 1
                yield self._block_event("start", content_block=_empty_block(part))
            if part.text:
                kind, field = _DELTAS[part.kind]
                yield self._block_event("delta", delta={"type": kind, field: part.text})
        if event.finish_reason:
            yield from self._close_block()
            yield {"type": "message_delta", "delta": _ending(event), "usage": self._usage()}
            yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic_body()

    def _close_block(self) -> Iterator[Json]:
        if self._open is None:
            return
        if self._open.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield self._block_event("delta", delta=signature)
        yield self._block_event("stop")

    def _block_event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": self._index, **fields}

    def _message(self) -> Json:
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self._context.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        usage = self._context.usage()
        return {
            # Unlike OpenAI's count, this one leaves out the cached tokens.
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _empty_block(part: Part) -> Json:
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    if part.kind == "content":
        return {"type": "text", "text": ""}
    return {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": part.name, "input": {}}


def _whole_block(part: Part) -> Json:
    contents: dict[str, Json] = {
        "reasoning": {"thinking": part.text, "signature": _SIGNATURE},
        "content": {"text": part.text},
        "call": {"input": RawJson(part.text)},
    }
    return _empty_block(part) | contents[part.kind]


def _ending(event: Event) -> Json:
    if event.finish_reason == "stop" and isinstance(event.delta.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": event.delta.stop_reason}
    return {"stop_reason": _STOP_REASONS[str(event.finish_reason)], "stop_sequence": None}
