"""The Responses API's tools. The model sees one flat list of functions."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import pydantic
from pydantic import Field

from glm_jax._src.server.encoding import Json
from glm_jax._src.server.errors import ApiError
from glm_jax._src.server.request import function_tool


class Function(pydantic.BaseModel):
    # A response repeats its tools, the hosted ones with their own fields.
    model_config = pydantic.ConfigDict(extra="allow")

    type: str = Field(examples=["function"])
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Function):
    """A function, a namespace of functions, or a hosted tool such as `web_search`."""

    type: str = Field(examples=["function", "namespace"])
    tools: list[Function] = Field(default_factory=list, fail_fast=True)


Tools = Annotated[list[Tool], Field(fail_fast=True)]


def flat_name(namespace: str | None, name: str | None) -> str | None:
    return f"{namespace}__{name}" if namespace and name else name


class Functions:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self.in_chat_form: list[Json] = []
        self._addresses: dict[str | None, Json] = {}
        for namespace, tool, description in _functions(tools):
            name = flat_name(namespace, tool.name)
            address = {"name": tool.name} | ({"namespace": namespace} if namespace else {})
            if self._addresses.setdefault(name, address) != address:
                raise _refusal(f"Two tools would both be called {name!r:.200}.")
            self.in_chat_form.append(function_tool(name, description, tool.parameters, tool.strict))

    def address(self, name: str | None) -> Json:
        """The `name` and `namespace` of a call to what the model knows as `name`."""
        return self._addresses.get(name, {"name": name})


def _functions(tools: Sequence[Tool]) -> Iterator[tuple[str | None, Function, str | None]]:
    """(namespace, function, description)."""
    for outer in tools:
        namespace = outer.name if outer.type == "namespace" else None
        for i, tool in enumerate(outer.tools if outer.type == "namespace" else [outer]):
            if tool.type == "custom":
                raise _refusal("Tools of type 'custom' are not supported. Declare a function.")
            description = tool.description
            if namespace and outer.description and i == 0:
                about = f"All tools named {namespace}__*: {outer.description}"
                description = f"{description}\n\n{about}" if description else about
            if tool.type == "function":
                yield namespace, tool, description


def _refusal(message: str) -> ApiError:
    return ApiError(400, "invalid_request", message, param="tools")
