"""The shortcuts apply where they should, and change no mask."""

import lzma

import numpy as np
import pytest
from serving.mask_times import CASES, call, follow, new_compiler, strings, walk, without_shortcuts

from glm_jax import StructuredOutputsParams as Output
from glm_jax._src.text.grammar import shortcuts
from glm_jax._src.text.tokenizer import Tokenizer
from tests.text.test_published_tokenizer import PUBLISHED

BOUNDED = [
    {"pattern": "^[a-zA-Z ]+$", "maxLength": 35},
    {"pattern": "^[a-z]+$", "minLength": 0, "maxLength": 2},
    {"pattern": r"^[^a-y\]]*$", "minLength": 2, "maxLength": 5},
    {"pattern": r'^["\\\né😀]*$', "maxLength": 3},
    {"pattern": r"^\w+$", "minLength": 4, "maxLength": 4},
]
ROOTS = ['root ::= [a-z ]* "a" [a-z]{3}', 'root ::= ("\\"" | [^a-y])? ("x" .)*']


def assert_equal_masks(tokenizer, cases, length):
    with without_shortcuts():
        compiler = new_compiler(tokenizer)
        plain = [compiler.compile(*case) for case in cases]
    compiler = new_compiler(tokenizer)
    for case, grammar in zip(cases, plain, strict=True):
        token_ids = walk(grammar, length)
        masks = [follow(each, token_ids)[0] for each in (grammar, compiler.compile(*case))]
        assert np.array_equal(*masks), case


def test_masks_are_equal(tokenizer):
    cases = [form(**keywords) for keywords in BOUNDED for form in (strings, call)]
    cases += [(Output(grammar=root),) for root in ROOTS]
    assert_equal_masks(tokenizer, [*cases, *CASES.values()], 60)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="no published tokenizer here")
def test_masks_are_equal_on_the_published_tokenizer(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(lzma.decompress(PUBLISHED.read_bytes()))
    ending = [(Output(regex=f"{wide}{{1,45}}"),) for wide in ("[a-zA-Z ]", "[^,]")]
    assert_equal_masks(Tokenizer(tmp_path), [*ending, *CASES.values()], 12)


def test_lengths_are_folded_in_schemas_and_not_in_values():
    def around(part):
        return {"properties": {"const": {"anyOf": [{"items": part}]}}, "const": BOUNDED[0]}

    assert shortcuts.fold_lengths(around(BOUNDED[0])) == around({"pattern": "^[a-zA-Z ]{1,35}$"})
    assert not any("maxLength" in shortcuts.fold_lengths(schema) for schema in BOUNDED)


@pytest.mark.parametrize(
    "keywords",
    [
        {"pattern": "[a-z]+$"},
        {"pattern": "^[a-z]+|[0-9]+$"},
        {"pattern": 5},
        {"minLength": 10},
        {"maxLength": 0},
        {"maxLength": "9"},
    ],
)
def test_other_lengths_are_left(keywords):
    schema = {"pattern": "^[a-z]+$", "maxLength": 9} | keywords
    assert shortcuts.fold_lengths(schema) == schema


def test_only_a_root_of_single_characters_becomes_a_lexeme():
    others = ['root ::= "ab" | [a-z]+', 'root ::= "(" root? ")"']
    joined = ["ROOT" in shortcuts.gbnf_as_lark(grammar) for grammar in ROOTS + others]
    assert joined == [True, True, False, False]
