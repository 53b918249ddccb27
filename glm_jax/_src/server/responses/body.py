"""The body of `/v1/responses`."""

import functools
from typing import Any, Literal

import pydantic
from pydantic import Field

from glm_jax._src.server.body import (
    UNIMPLEMENTED,
    ChatSettings,
    GenerationBody,
    json_format,
    unsupported,
)
from glm_jax._src.server.encoding import Encoder, Json, ReplyContext
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.request import Conversation, GenerationRequest
from glm_jax._src.server.responses.encoder import ResponseEncoder
from glm_jax._src.server.responses.history import Item, Items, to_chat_messages
from glm_jax._src.server.responses.tools import Functions, Tools, flat_name

_NEEDS_STORAGE = ("previous_response_id", "conversation", "prompt", "background")
# A response repeats these fields of its request.
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "reasoning", "text", "tools"),
    *("tool_choice", "parallel_tool_calls", "temperature", "top_p"),
}


class FunctionChoice(pydantic.BaseModel):
    type: Literal["function"]
    name: str
    namespace: str | None = None


class Reasoning(pydantic.BaseModel):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class TextFormat(pydantic.BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class Text(pydantic.BaseModel):
    format: TextFormat | None = None


class ResponsesBody(ChatSettings, GenerationBody):
    unimplemented = UNIMPLEMENTED | {
        "enable_response_messages": (False,),
        "top_logprobs": (0,),
        "previous_input_messages": ([],),
    }

    input: str | Items
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    include_reasoning: bool = True
    text: Text = Text()
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, Any] | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_storage(cls, fields: Json) -> Json:
        for name in filter(fields.get, _NEEDS_STORAGE):
            message = (
                f"`{name}` needs stored state, and this server stores nothing. "
                "Send the whole conversation in `input`."
            )
            raise ApiError(400, "unsupported_parameter", message, param=name)
        return fields

    def to_request(self) -> GenerationRequest:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "Log-probabilities come from /v1/chat/completions.")
        wanted = self.text.format
        return GenerationRequest(
            prompt=self._conversation(),
            params=self.sampling_params(max_tokens=self.max_output_tokens),
            structured_outputs=self.constraint(
                json_format(wanted.type, wanted.json_schema, "text") if wanted else None
            ),
            stream=self.stream,
            stated_max_tokens=self.max_output_tokens,
        )

    def encoder(self, context: ReplyContext) -> Encoder:
        required = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        echoed = required | self.model_dump(include=_ECHOED, exclude_unset=True, by_alias=True)
        return ResponseEncoder(
            context, echoed, self._functions, include_reasoning=self.include_reasoning
        )

    @functools.cached_property
    def _functions(self) -> Functions:
        return Functions(self.tools)

    def _conversation(self) -> Conversation:
        given, chosen = self.input, self.tool_choice
        items = (
            [Item(type="message", role="user", content=given)] if isinstance(given, str) else given
        )
        choice: Any = chosen
        if isinstance(chosen, FunctionChoice):
            name = flat_name(chosen.namespace, chosen.name)
            choice = {"type": "function", "function": {"name": name}}
        return Conversation(
            messages=to_chat_messages(self.instructions, items),
            tools=self._functions.in_chat_form,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=self.template_kwargs(
                effort=self.reasoning.effort,
                clear_thinking={"all_turns": False, "current_turn": True}.get(
                    self.reasoning.context or "auto"
                ),
            ),
        )
