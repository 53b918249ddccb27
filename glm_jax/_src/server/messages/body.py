"""The bodies of Anthropic's routes."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from glm_jax._src.core.structured_outputs import StructuredOutputsParams
from glm_jax._src.server.body import ChatSettings, GenerationBody, Stops
from glm_jax._src.server.encoding import Encoder, Json, ReplyContext
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.messages.encoder import MessageEncoder
from glm_jax._src.server.messages.history import Messages, Texts, to_chat_messages
from glm_jax._src.server.request import Conversation, GenerationRequest, function_tool


class Tool(pydantic.BaseModel):
    # Any other type is one of Anthropic's own tools, which come with no schema.
    type: str | None = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChoice(pydantic.BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def in_chat_form(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            message = "A `tool_choice` of type 'tool' needs a `name`."
            raise ApiError(400, "invalid_request", message, param="tool_choice")
        return {"type": "function", "function": {"name": self.name}}


class Thinking(pydantic.BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(pydantic.BaseModel):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(pydantic.BaseModel):
    effort: str | None = None
    format: OutputFormat | None = None


class ContextEdit(pydantic.BaseModel):
    type: str
    keep: str | dict[str, Any] | None = None

    @property
    def keeps_all_thinking(self) -> bool:
        return self.type.startswith("clear_thinking") and self.keep in ("all", {"type": "all"})


class ContextManagement(pydantic.BaseModel):
    edits: Annotated[list[ContextEdit], Field(fail_fast=True)] = []


class CountTokensBody(ChatSettings):
    messages: Messages
    system: Texts = ""
    tools: Annotated[list[Tool], Field(fail_fast=True)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()

    def conversation(self) -> Conversation:
        messages = to_chat_messages(self.system, self.messages)
        last = messages[-1] if messages else {}
        keeps_thinking = any(edit.keeps_all_thinking for edit in self.context_management.edits)
        return Conversation(
            messages=messages,
            tools=[
                function_tool(t.name, t.description, t.input_schema, t.strict, t.defer_loading)
                for t in self.tools
                if t.type in (None, "custom")
            ],
            tool_choice=self.tool_choice.in_chat_form(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            template_kwargs=self.template_kwargs(
                effort=self.output_config.effort,
                thinking=self.thinking.type != "disabled" if self.thinking else None,
                clear_thinking=False if keeps_thinking else None,
            ),
            # In this API, a final message from the assistant is the start of the reply.
            continue_final_message=last.get("role") == "assistant" and not last["tool_calls"],
        )


class MessagesBody(CountTokensBody, GenerationBody):
    max_tokens: int = Field(ge=1)
    stop_sequences: Stops = []
    # The name that `output_config.format` had in beta.
    output_format: OutputFormat | None = None

    def to_request(self) -> GenerationRequest:
        wanted = self.output_config.format or self.output_format
        return GenerationRequest(
            prompt=self.conversation(),
            params=self.sampling_params(max_tokens=self.max_tokens, stop=self.stop_sequences),
            structured_outputs=self.constraint(
                StructuredOutputsParams(json=wanted.json_schema) if wanted else None
            ),
            stream=self.stream,
            stated_max_tokens=self.max_tokens,
        )

    def encoder(self, context: ReplyContext) -> Encoder:
        return MessageEncoder(context)
