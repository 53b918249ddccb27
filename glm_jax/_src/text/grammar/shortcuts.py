"""Spares llguidance its walk over the whole vocabulary, where a wide character class allows it.

A slice is the set of tokens that match a regex. Where llguidance can prove that the lexeme at hand
allows all of that regex, it takes the slice unread. It finds no proof across lexemes or through an
intersection, so two common forms are respelled as one plain lexeme. None of this changes a mask.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import llguidance
from llguidance import gbnf_to_lark as gbnf

# Bounded, since a counted repeat contains no `+`. An uncounted one stays in one state of the
# lexer, whose mask llguidance keeps. Each slice lengthens the vocabulary's build, so they are few.
SLICES = [
    "[a-zA-Z]{1,30}",
    "[a-z ]{1,30}",
    "[a-zA-Z ]{1,30}",
    r"[a-zA-Z \x80-\x{10FFFF}]{1,30}",
    *llguidance.LLTokenizer.json_slices(),
]

_REPEATED_CLASS = re.compile(r"\^(\[\^?(?:\\.|[^][\\])+\]|\\[wS])([+*])\$")
_ONE_CHARACTER = re.compile(r"\\?.")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf")
_NAMED_SUBSCHEMAS = ("properties", "$defs", "definitions")


def fold_lengths(schema: Any) -> Any:
    """Counts the repeats of each pattern like `^[a-z ]+$` in place of its `maxLength`."""
    with contextlib.suppress(RecursionError):  # llguidance will refuse such a depth.
        return _fold(schema)
    return schema


def _fold(schema: Any) -> Any:
    if isinstance(schema, list):
        return [*map(_fold, schema)]
    if not isinstance(schema, Mapping):
        return schema
    folded = {**schema, **{key: _fold(schema[key]) for key in _SUBSCHEMAS if key in schema}}
    for key in _NAMED_SUBSCHEMAS:
        if isinstance(named := schema.get(key), Mapping):
            folded[key] = {name: _fold(part) for name, part in named.items()}
    pattern, least, most = (
        schema.get("pattern"),
        schema.get("minLength", 0),
        schema.get("maxLength"),
    )
    found = _REPEATED_CLASS.fullmatch(pattern) if isinstance(pattern, str) else None
    if found and type(least) is type(most) is int and 0 <= least <= most and 0 < most < 1 << 31:
        folded["pattern"] = f"^{found[1]}{{{max(least, int(found[2] == '+'))},{most}}}$"
        del folded["maxLength"]
        folded.pop("minLength", None)
    return folded


def gbnf_as_lark(grammar: str) -> str:
    """The converter makes a lexeme of every rule that it can, except the root."""
    lark = gbnf.gbnf_to_lark(grammar)
    root = gbnf.GrammarParser().parse(grammar)["root"].alternatives.simplify()
    return f"start: ROOT\nROOT: {root}" if _has_only_characters(root) else lark


def _has_only_characters(node: gbnf.ASTNode) -> bool:
    """Longer lexemes are matched greedily, so joining them could change what is allowed."""
    if isinstance(node, gbnf.LiteralNode):
        return bool(_ONE_CHARACTER.fullmatch(node.value))
    return not isinstance(node, gbnf.RuleRefNode) and all(
        map(_has_only_characters, node.children())
    )
