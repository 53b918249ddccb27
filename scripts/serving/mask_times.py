"""Processor time for one request's masks of one step, without and with the grammar's shortcuts.

    python scripts/serving/mask_times.py FOLDER --json masks.json

FOLDER holds a tokenizer.json. Replies are seeded walks through the masks, with three drafts a
step. The script fails if a shortcut changes a mask.
"""

import argparse
import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import gbnf_to_lark

from glm_jax import StructuredOutputsParams as Output
from glm_jax._src.text.grammar import shortcuts
from glm_jax._src.text.grammar.compiler import GrammarCompiler
from glm_jax._src.text.grammar.matcher import Grammar, Matcher, make_masks
from glm_jax._src.text.tokenizer import Tokenizer
from glm_jax._src.tools.bench.report import format_table, write_report

DRAFTS = 3


def strings(**keywords: Any) -> tuple[Output]:
    items = {"type": "string", **keywords}
    return (Output(json={"type": "array", "items": items, "minItems": 1000}),)


def call(**keywords: Any) -> tuple[None, list[Any], str]:
    parameters = {"properties": {"text": {"type": "string", **keywords}}, "required": ["text"]}
    return None, [{"name": "write", "parameters": parameters}], "required"


_REGEXES = (
    "[a-zA-Z ]{4000}",
    "[a-z ]{1,2000}",
    r"\w{1,2000}",
    r"[\w\s.,!?]{1,2000}",
    r"[^,\n]{1,2000}",
    "[ -~]{1,2000}",
    r"\S{1,2000}",
    r"[\p{L} ]{1,2000}",
    "[a-zA-Z ]+",
)
# The arguments of `GrammarCompiler.compile`.
CASES: dict[str, tuple[Any, ...]] = {
    "JSON strings": strings(),
    "JSON, maxLength": strings(maxLength=40),
    "JSON, pattern and maxLength": strings(pattern="^[a-zA-Z ]+$", maxLength=500),
    "tool call": call(),
    "tool, pattern and maxLength": call(pattern="^[a-zA-Z ]+$", maxLength=2000),
    "GBNF, class in the root": (Output(grammar='root ::= [a-zA-Z ,.]+ "\\n"'),),
    "Lark, a lexeme a word": (Output(grammar='start: (WORD " ")+\nWORD: /[a-zA-Z]+/'),),
    **{regex: (Output(regex=regex),) for regex in _REGEXES},
}


@contextlib.contextmanager
def without_shortcuts() -> Iterator[None]:
    slices = llguidance.LLTokenizer.general_slices()
    with mock.patch.multiple(
        shortcuts, SLICES=slices, fold_lengths=dict, gbnf_as_lark=gbnf_to_lark
    ):
        yield


def new_compiler(tokenizer: Tokenizer) -> GrammarCompiler:
    end = tokenizer.control_id("<|endoftext|>")
    compiler = GrammarCompiler(tokenizer, tokenizer.vocab_size, [end])
    compiler.vocabulary()
    return compiler


def walk(grammar: Grammar, length: int, seed: int = 0) -> list[int]:
    """Up to `length` tokens that `grammar` allows. It ends only where it must."""
    rng, matcher, token_ids = np.random.default_rng(seed), Matcher(grammar, False), []
    while len(token_ids) < length:
        masks, rows = make_masks([(matcher, ())], 1)
        allowed = np.unpackbits(masks[rows[0, 0]].view(np.uint8), bitorder="little")
        allowed[grammar.vocabulary.eos_token_ids] = 0
        if not allowed.any():
            break
        token_ids.append(int(rng.choice(np.flatnonzero(allowed))))
        matcher.advance(token_ids[-1])
    return token_ids


def follow(grammar: Grammar, token_ids: list[int]) -> tuple[np.ndarray, float]:
    """Every mask on the way, and the seconds a step."""
    matcher, masks, seconds = Matcher(grammar, False), [], 0.0
    for at in range(0, len(token_ids), DRAFTS):
        drafts, start = token_ids[at : at + DRAFTS], time.process_time()
        masks.append(make_masks([(matcher, drafts)], 1 + DRAFTS)[0])
        seconds += time.process_time() - start
        for token_id in drafts:
            if error := matcher.advance(token_id):
                raise error
    return np.concatenate(masks), seconds / len(masks)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=3, help="the fastest counts")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    tokenizer = Tokenizer(args.folder)
    with without_shortcuts():
        compiler = new_compiler(tokenizer)
        plain = {name: compiler.compile(*case) for name, case in CASES.items()}
    compiler, rows = new_compiler(tokenizer), []
    for name, case in CASES.items():
        token_ids = walk(plain[name], DRAFTS * args.steps)
        pair, best = (plain[name], compiler.compile(*case)), np.full(2, np.inf)
        for _ in range(args.repeats):
            masks, seconds = zip(*(follow(grammar, token_ids) for grammar in pair), strict=True)
            best = np.minimum(best, 1e3 * np.array(seconds))
        equal = np.array_equal(*masks)
        rows.append({"case": name, "plain_ms": best[0], "ms": best[1], "equal": equal})
    print(format_table(rows))
    write_report(args.json, rows)
    raise SystemExit(not all(row["equal"] for row in rows))


if __name__ == "__main__":
    main()
