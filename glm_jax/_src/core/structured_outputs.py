"""What a reply must look like."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from glm_jax._src.core.errors import RequestError

_KINDS = ("json", "regex", "choice", "grammar", "json_object")


@dataclasses.dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one of the first five. Names follow vLLM's."""

    # A JSON Schema, or its text.
    json: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    # In Lark or GBNF syntax.
    grammar: str | None = None
    json_object: bool | None = None
    # For JSON: no whitespace at all, or a regex for what may stand between two JSON tokens.
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        self._require("json", Mapping | str, "a JSON Schema, as an object or as text")
        self._require("choice", list | tuple, "a list of strings")
        for name in ("regex", "grammar", "whitespace_pattern"):
            self._require(name, str, "a string")
        for name in ("json_object", "disable_any_whitespace"):
            self._require(name, bool, "true or false")
        given = [name for name in _KINDS if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            raise RequestError(
                f"structured_outputs needs exactly one of {', '.join(_KINDS)}, "
                f"and has {' and '.join(given) or 'none'}"
            )
        if self.choice is not None:
            if not self.choice or not all(isinstance(text, str) for text in self.choice):
                raise RequestError("structured_outputs.choice must list one or more strings")
            object.__setattr__(self, "choice", tuple(self.choice))

    def _require(self, name: str, kind: Any, expected: str) -> None:
        value = getattr(self, name)
        if value is not None and not isinstance(value, kind):
            raise RequestError(f"structured_outputs.{name} must be {expected}, not {value!r:.80}")
