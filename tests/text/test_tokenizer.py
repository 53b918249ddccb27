import json
import sys
import threading
import time

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from glm_jax._src.core.errors import CheckpointError, RequestError
from glm_jax._src.text import tokenizer as tokenizer_module
from glm_jax._src.text.tokenizer import Tokenizer
from tests.support.chat_files import SPECIAL_TOKENS, TAG_TOKENS

texts = st.lists(
    st.text(max_size=6) | st.sampled_from([*SPECIAL_TOKENS, *TAG_TOKENS, " the", "<|", "user|>"])
).map("".join)


@pytest.fixture(scope="module")
def library(tokenizer_folder):
    loaded = tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    return loaded.compile() if hasattr(loaded, "compile") else loaded


@settings(deadline=None)
@given(texts)
def test_encodes_as_the_library_does(tokenizer, library, text):
    assert tokenizer.encode(text) == library.encode(text).ids


@settings(deadline=None)
@given(st.data(), st.booleans())
def test_decodes_as_the_library_does(tokenizer, library, data, skip):
    ids = data.draw(st.lists(st.integers(0, library.get_vocab_size() - 1)))
    expected = library.decode(ids, skip_special_tokens=skip)
    assert tokenizer.decode(ids, skip_special_tokens=skip) == expected


@settings(deadline=None)
@given(texts)
def test_literal_text_has_no_control_token_and_loses_nothing(tokenizer, text):
    ids = tokenizer.encode_marked(tokenizer.mark_literal(text))
    assert not set(ids) & {tokenizer.control_id(token) for token in SPECIAL_TOKENS + TAG_TOKENS}
    assert tokenizer.decode(ids) == text


def test_resent_history_is_not_tokenized_again_and_the_cache_is_bounded(
    tokenizer_folder, library, monkeypatch
):
    monkeypatch.setattr(tokenizer_module, "_MAX_CACHED_TOKENS", 1000)
    tokenizer, seen = Tokenizer(tokenizer_folder), []
    encode_batch = tokenizer._encode_batch
    tokenizer._encode_batch = lambda new, **kw: seen.extend(new) or encode_batch(new, **kw)
    first, second, third = "a" * 400, "b" * 400, "c" * 400
    for text in (first, f"{first}<|user|>{second}", f"{second}<|user|>{third}", first):
        assert tokenizer.encode(text) == library.encode(text).ids
    assert seen == [first, second, third, first]
    assert tokenizer.encode("d" * 2000) == library.encode("d" * 2000).ids


def test_long_text_that_fits_is_encoded_whole_not_in_slices(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_SLICE_CHARS", 1001)
    text = "Question" * 500
    assert tokenizer.encode(text, context_length=500) == tokenizer.encode("Question") * 500


def test_encoding_releases_the_gil(tokenizer):
    """With forced switches off, this thread can see `inside` only if the library lets it run."""
    inside = seen = False

    def encode():
        nonlocal inside
        for _ in range(50):
            inside = True
            tokenizer._encode_batch([] if seen else ["a1" * 50_000], add_special_tokens=False)
            inside = False

    interval, thread = sys.getswitchinterval(), threading.Thread(target=encode)
    sys.setswitchinterval(600)
    try:
        thread.start()
        while thread.is_alive():
            seen |= inside
            time.sleep(0.0005)
    finally:
        sys.setswitchinterval(interval)
    assert seen


def test_lone_surrogate_is_refused(tokenizer):
    with pytest.raises(RequestError, match="lone surrogate"):
        tokenizer.encode("<|us\udfffer|>")


def test_ids_without_a_token_decode_to_nothing(tokenizer, library):
    assert tokenizer.vocab_size == library.get_vocab_size()
    assert tokenizer.decode([-1, ord("a"), tokenizer.vocab_size]) == "a"


def test_placeholder_decodes_every_id():
    tokenizer = Tokenizer.placeholder(1000)
    assert tokenizer.vocab_size == 1000
    assert tokenizer.decode([*tokenizer.encode("hé"), 999]) == "hé t999"


def test_word_level_vocabulary_keeps_its_spaces(tmp_path):
    model = {"type": "WordLevel", "vocab": {"a": 0, "b": 1, "?": 2}, "unk_token": "?"}
    spec = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.encode("b a")) == " b a"


def test_missing_or_damaged_file_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"no tokenizer\.json"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"model": 3}')
    with pytest.raises(CheckpointError, match="not a valid tokenizer"):
        Tokenizer(tmp_path)
