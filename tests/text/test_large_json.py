import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glm_jax._src.core.errors import RequestError
from glm_jax._src.text import large_json

TEXTS = st.text('\\"[{,é', max_size=4)
VALUES = st.recursive(
    st.integers(0, 99) | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=12,
)


def count(value):
    """Strings and containers, and commas."""
    if not isinstance(value, list | dict):
        return int(isinstance(value, str)), 0
    inner = [count(v) for v in ([*value, *value.values()] if isinstance(value, dict) else value)]
    return 1 + sum(n for n, _ in inner), max(len(value) - 1, 0) + sum(n for _, n in inner)


def outcome(parse, *arguments):
    try:
        return repr(parse(*arguments))
    except ValueError:
        return "invalid"


@settings(deadline=None, derandomize=True)
@given(VALUES, st.integers(1, 9), st.booleans())
def test_count_is_exact_wherever_the_slices_fall(value, slice_bytes, ensure_ascii):
    size = large_json.JsonSize()
    with mock.patch.object(large_json, "_SLICE_BYTES", slice_bytes):
        size.add(json.dumps(value, ensure_ascii=ensure_ascii).encode(), "It")
    assert (size.nodes, size.commas) == count(value)


@settings(deadline=None, derandomize=True)
@given(VALUES, st.integers(3, 8), st.randoms(use_true_random=True))
def test_pieces_give_what_the_whole_gives_also_with_a_byte_damaged(value, piece_marks, rng):
    texts = [json.dumps({"a": [value, value], "b": value}).encode()]
    for _ in range(8):
        at, new = rng.randrange(len(texts[0]) + 1), rng.choice(["", *'[]{},:"\\ 1'])
        texts.append(texts[0][:at] + new.encode() + texts[0][at + rng.randrange(2) :])
    with mock.patch.multiple(large_json, _MARKS_PER_PIECE=piece_marks, _SLICE_BYTES=16):
        for text in texts:
            assert outcome(large_json.parse, text, "It") == outcome(json.loads, text), text


def test_no_call_of_the_parser_gets_much_of_a_large_body():
    value = {"prompt": [list(range(100_000))] * 2, "x": {str(i): [] for i in range(50_000)}}
    with mock.patch.object(large_json, "_parse_whole", wraps=large_json._parse_whole) as parser:
        assert large_json.parse(json.dumps(value).encode(), "It") == value
    assert max(call.args[0].count(b",") for call in parser.call_args_list) < 2**15


@pytest.mark.parametrize(
    ("text", "error", "cause"),
    [
        (b"[" + b"1," * (large_json.MAX_VALUES + 1), RequestError, "JSON values"),
        (b"]" * (large_json.MAX_NODES + 1), RequestError, "arrays and objects"),
        (b"[" * 50_000 + b"]" * 50_000, ValueError, "recursion limit"),
    ],
    ids=["numbers", "closers", "deep"],
)
def test_limits(text, error, cause):
    with pytest.raises(error, match=cause):
        large_json.parse(text, "It")
