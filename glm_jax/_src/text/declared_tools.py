"""What the parser asks about a request's tools, above all where a tag beside a name is missing."""

from __future__ import annotations

import bisect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from glm_jax._src.text.messages import normalize_tools

# Of an undeclared name, and of a name that is looked for without its tags.
MAX_NAME_LENGTH = 128

_NAME = re.compile(rf"[\w.:/-]{{1,{MAX_NAME_LENGTH}}}")


class DeclaredTools:
    """Read-only, so one serves every choice of a request."""

    def __init__(self, tools: Sequence[Mapping[str, Any]] | None = None) -> None:
        functions = [tool["function"] for tool in normalize_tools(tools)]
        self.schemas = {f["name"]: f.get("parameters") or {} for f in functions}
        self.longest_name = max([MAX_NAME_LENGTH, *map(len, self.schemas)])
        self._names = sorted(self.schemas)

    def is_name(self, text: str) -> bool:
        """An undeclared name counts too, so that the client can tell the model of its mistake."""
        return text in self.schemas or bool(_NAME.fullmatch(text))

    def begins_name(self, text: str) -> bool:
        at = bisect.bisect_left(self._names, text)
        return at < len(self._names) and self._names[at].startswith(text)

    def possible_name(self, text: str) -> str:
        """The longest end of `text` that is a declared name, or may become one."""
        return next(filter(self.begins_name, _endings(text)), "")

    def name_at_end(self, text: str) -> str:
        return next((ending for ending in _endings(text) if ending in self.schemas), "")

    def name_before_key(self, text: str) -> str:
        """The declared name that opens `text`, by preference one that takes the rest as a key."""
        starts = (text[:end] for end in range(min(len(text), MAX_NAME_LENGTH), 0, -1))
        names = [start for start in starts if start in self.schemas]
        return max(names, key=lambda name: self._takes(name, text[len(name) :].strip()), default="")

    def _takes(self, name: str, key: str) -> bool:
        properties = self.schemas[name].get("properties")
        return isinstance(properties, Mapping) and key in properties


def _endings(text: str) -> list[str]:
    return [text[-length:] for length in range(min(len(text), MAX_NAME_LENGTH), 0, -1)]
