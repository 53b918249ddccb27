"""Renders a conversation with the checkpoint's own template, in a sandbox."""

from __future__ import annotations

import dataclasses
import json
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from glm_jax._src.core.errors import CheckpointError, RequestError
from glm_jax._src.core.json_file import read_json_object
from glm_jax._src.text.messages import MAX_NESTING, normalize_messages, normalize_tools
from glm_jax._src.text.tags import THINK
from glm_jax._src.text.tokenizer import LITERAL_MARK, Tokenizer

_NON_ASCII = re.compile(f"[^\\x00-\\x7f{LITERAL_MARK}]")
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
# Marks the end of a message that is to be continued. Like LITERAL_MARK, no input can hold it.
_OPEN_END = "\udffe"


@dataclasses.dataclass(frozen=True)
class ChatPrompt:
    token_ids: list[int]
    # Read from the prompt, because some templates ignore `enable_thinking`.
    starts_in_reasoning: bool


class ChatTemplate:
    """Only the template can write control tokens. In a message they stay plain characters."""

    def __init__(
        self,
        folder: str | Path,
        tokenizer: Tokenizer,
        *,
        source: str | None = None,
        default_kwargs: Mapping[str, Any] | None = None,
        part_separator: str = "",
    ) -> None:
        """`source` takes the place of the folder's template."""
        self._tokenizer, self._default_kwargs = tokenizer, dict(default_kwargs or {})
        self._part_separator = part_separator
        where = f" in {folder}" if source is None else ""
        settings = read_json_object(Path(folder) / "tokenizer_config.json", optional=True)
        self.named_tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        self.source = source = _read_source(Path(folder), settings) if source is None else source
        try:
            self._template = None if source is None else _environment().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"The chat template{where} is not valid: line {error.lineno}: {error.message}"
            ) from error

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        context_length: int | None = None,
    ) -> ChatPrompt:
        if self._template is None:
            raise RequestError(
                "The model has no chat template, in chat_template.jinja or "
                "tokenizer_config.json. Send a raw prompt instead of messages."
            )
        for name in _RESERVED_VARIABLES:
            if name in (template_kwargs or {}):
                raise RequestError(f"`chat_template_kwargs` may not set `{name}`.")
        variables = {
            "documents": None,
            **self._default_kwargs,
            **(template_kwargs or {}),
            "messages": normalize_messages(messages, self._part_separator),
            "tools": normalize_tools(tools) or None,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
        }
        variables = self._mark_literal(variables, MAX_NESTING)
        if continue_final_message:
            _mark_open_end(variables["messages"][-1])
        try:
            text = self._template.render(self.named_tokens | variables)
        except Exception as error:  # The template is a program, and can fail in any way.
            reason = str(error).replace(LITERAL_MARK, "")
            raise RequestError(f"The chat template failed on these messages: {reason}") from error
        if continue_final_message:
            text = _cut_at_open_end(text)
        token_ids = self._tokenizer.encode_marked(text, context_length)
        return ChatPrompt(token_ids, text.rstrip().endswith(THINK))

    def _mark_literal(self, value: Any, depth_left: int) -> Any:
        if isinstance(value, str):
            return self._tokenizer.mark_literal(value)
        if depth_left == 0:
            raise RequestError(f"The messages or tools nest more than {MAX_NESTING} levels deep.")
        if isinstance(value, Mapping):
            return {
                self._mark_literal(key, depth_left - 1): self._mark_literal(item, depth_left - 1)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._mark_literal(item, depth_left - 1) for item in value]
        return value


def read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise CheckpointError(f"Cannot read {path} as UTF-8 text: {error}") from error


def _mark_open_end(message: dict[str, Any]) -> None:
    if message.get("tool_calls") or not isinstance(message["content"], str):
        raise RequestError("`continue_final_message` needs a final message that holds only text.")
    # The space shows whether the template strips the message.
    message["content"] += _OPEN_END + " "


def _cut_at_open_end(text: str) -> str:
    text, found, rest = text.rpartition(_OPEN_END)
    if not found or _OPEN_END in text:
        raise RequestError(
            "The final message cannot be continued: the template must write it once."
        )
    return text if rest.startswith(" ") else text.rstrip()


def _read_source(folder: Path, settings: dict[str, Any]) -> str | None:
    path = folder / "chat_template.jinja"
    if path.is_file():
        return read_template(path)
    source = settings.get("chat_template")
    if isinstance(source, list):
        return {entry.get("name"): entry.get("template") for entry in source}.get("default")
    return source


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _environment() -> jinja2.Environment:
    """The settings and helpers that templates on the Hugging Face Hub are written for."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols", _GenerationBlock],
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise, strftime_now=time.strftime)
    return environment


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    text = json.dumps(
        value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys
    )
    # Escaped by hand, so that the literal marks survive.
    return _NON_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text) if ensure_ascii else text


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
