"""Writes events as a response, an output item for each part of the reply."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from glm_jax._src.server.encoding import Encoder, Json, ReplyContext
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.events import Event
from glm_jax._src.server.responses.tools import Functions
from glm_jax._src.text.reply import Part

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
# What the events that carry each kind of text are named after.
_STREAMS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}


class _Item:
    """An output item that is being written."""

    def __init__(self, first: Part, output_index: int, functions: Functions) -> None:
        self.first, self.output_index = first, output_index
        self.id = f"{_ID_PREFIXES[first.kind]}_{uuid.uuid4().hex}"
        self.pieces: list[str] = []
        self._functions = functions

    def as_json(self, status: str, text: str | None) -> Json:
        item = {"id": self.id, "status": status}
        if self.first.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": self.id.replace("fc_", "call_"),
                **self._functions.address(self.first.name),
                "arguments": text or "",
            }
        content = [] if text is None else [self.content_part(text)]
        if self.first.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def content_part(self, text: str) -> Json:
        part: Json = {"type": _STREAMS[self.first.kind], "text": text}
        return part | {"annotations": []} if self.first.kind == "content" else part

    @property
    def place(self) -> Json:
        """The fields that say where an event's text belongs."""
        place = {"item_id": self.id, "output_index": self.output_index}
        return place if self.first.kind == "call" else place | {"content_index": 0}


class ResponseEncoder(Encoder):
    names_events = True

    def __init__(
        self, context: ReplyContext, echoed: Json, functions: Functions, *, include_reasoning: bool
    ) -> None:
        self._context, self._functions = context, functions
        self._include_reasoning = include_reasoning
        self._envelope = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model,
            "error": None,
            "incomplete_details": None,
            "store": False,
            **echoed,
        }
        self._output: list[Json] = []
        self._open: _Item | None = None
        self._sequence_numbers = itertools.count()

    def whole(self, choices: Iterable[Event]) -> Json:
        [event] = choices
        *_, last = self.step(event)
        return last["response"]

    def start(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def step(self, event: Event) -> Iterator[Json]:
        for part in event.parts:
            if part.kind == "reasoning" and not self._include_reasoning:
                continue
            if self._open is None or not part.continues(self._open.first):
                yield from self._close_item("completed")
                self._open = _Item(part, len(self._output), self._functions)
                yield from self._announce(self._open)
            if part.text:
                self._open.pieces.append(part.text)
                yield self._text_event(self._open, "delta", delta=part.text)
        if event.finish_reason:
            yield from self._finish(event)

    def failure(self, error: ApiError) -> Iterator[Json]:
        cause = {"code": "server_error", "message": error.message}
        yield self._event("failed", response=self._response("failed", error=cause))

    def _announce(self, item: _Item) -> Iterator[Json]:
        added = item.as_json("in_progress", None)
        yield self._event("output_item.added", output_index=item.output_index, item=added)
        if item.first.kind != "call":
            yield self._event("content_part.added", **item.place, part=item.content_part(""))

    def _close_item(self, status: str) -> Iterator[Json]:
        if (item := self._open) is None:
            return
        text = "".join(item.pieces)
        if item.first.kind == "call":
            yield self._text_event(item, "done", arguments=text)
        else:
            yield self._text_event(item, "done", text=text)
            yield self._event("content_part.done", **item.place, part=item.content_part(text))
        self._output.append(item.as_json(status, text))
        yield self._event("output_item.done", output_index=item.output_index, item=self._output[-1])

    def _finish(self, event: Event) -> Iterator[Json]:
        at_limit = event.finish_reason == "length"
        in_call = self._open is not None and self._open.first.kind == "call"
        was_cut = event.call_was_cut if in_call else at_limit
        yield from self._close_item("incomplete" if was_cut else "completed")
        status = "incomplete" if at_limit else "completed"
        details = {"reason": "max_output_tokens"} if at_limit else None
        response = self._response(status, incomplete_details=details, usage=self._usage())
        yield self._event(status, response=response)

    def _text_event(self, item: _Item, stage: str, **fields: Any) -> Json:
        if item.first.kind == "content":
            fields["logprobs"] = []
        return self._event(f"{_STREAMS[item.first.kind]}.{stage}", **item.place, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        number = next(self._sequence_numbers)
        return {"type": f"response.{name}", "sequence_number": number, **fields}

    def _response(self, status: str, **fields: Any) -> Json:
        return {**self._envelope, "status": status, "output": list(self._output), **fields}

    def _usage(self) -> Json:
        usage = self._context.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
