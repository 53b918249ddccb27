import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glm_jax._src.core.errors import RequestError
from glm_jax._src.text import json_size

TEXTS = st.text('\\"[{,é', max_size=6)
VALUES = st.recursive(
    st.integers() | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=12,
)


def count(value):
    """Strings and containers, and commas."""
    if not isinstance(value, list | dict):
        return int(isinstance(value, str)), 0
    inner = [count(v) for v in ([*value, *value.values()] if isinstance(value, dict) else value)]
    return 1 + sum(n for n, _ in inner), max(len(value) - 1, 0) + sum(n for _, n in inner)


@settings(deadline=None, derandomize=True)
@given(VALUES, st.integers(1, 9), st.booleans())
def test_count_is_exact_wherever_the_slices_fall(value, slice_bytes, ensure_ascii):
    size = json_size.JsonSize()
    with mock.patch.object(json_size, "_SLICE_BYTES", slice_bytes):
        size.add(json.dumps(value, ensure_ascii=ensure_ascii).encode(), "It")
    assert (size.nodes, size.values) == count(value)


def test_too_many_numbers_are_refused():
    with pytest.raises(RequestError, match="JSON values"):
        json_size.JsonSize().add(b"[" + b"1," * (json_size.MAX_VALUES + 1), "It")
