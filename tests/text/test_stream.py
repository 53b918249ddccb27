import itertools
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from glm_jax._src.text.stream import TextStream


def run(tokenizer, text, stop=(), **options):
    """Returns the text sent, the stop string found and the number of tokens read."""
    stream, sent, count = TextStream(tokenizer, stop, **options), "", 0
    for token_id in tokenizer.encode(text):
        sent, count = sent + stream.push(token_id), count + 1
        if stream.stop_string:
            break
    return sent + stream.flush(), stream.stop_string, count


def test_split_character_is_held_until_whole(tokenizer):
    stream = TextStream(tokenizer)
    assert [stream.push(i) for i in tokenizer.encode("🙂")] == ["", "", "", "🙂"]


@settings(deadline=None)
@given(st.lists(st.integers(0, 280)))
def test_pieces_join_to_the_whole_decoding(tokenizer, ids):
    stream = TextStream(tokenizer, ["never seen"], skip_special_tokens=False)
    assert "".join(map(stream.push, ids)) + stream.flush() == tokenizer.decode(ids)


@settings(deadline=None, max_examples=300)
@given(st.text("the é"), st.lists(st.text("the é", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string_to_complete(tokenizer, text, stop):
    expected = text
    for end in range(len(text) + 1):
        if lengths := [len(s) for s in stop if text[:end].endswith(s)]:
            expected = text[: end - max(lengths)]
            break
    assert run(tokenizer, text, stop)[0] == expected


def test_stop_is_found_on_the_token_that_completes_it(tokenizer):
    assert run(tokenizer, "9 Question: x", ["Question:"]) == ("9 ", "Question:", 4)
    assert run(tokenizer, "9 Question: x", ["Question:"], include_stop=True)[0] == "9 Question:"


def test_stop_string_inside_reasoning_is_ignored(tokenizer):
    text = "Question: sum?</think>9Question: next"
    sent, stop, _ = run(tokenizer, text, ["Question:"], starts_in_reasoning=True)
    assert (sent, stop) == ("Question: sum?</think>9", "Question:")


def test_stop_string_before_min_tokens_is_ignored(tokenizer):
    assert run(tokenizer, "a.b.c.", ["."], min_tokens=2) == ("a.b", ".", 4)


def test_special_tokens_are_skipped_but_tags_are_not(tokenizer):
    assert run(tokenizer, "a<|user|></think>")[0] == "a</think>"


def test_work_for_stop_strings_that_nearly_match_does_not_grow_with_their_length(tokenizer):
    def num_calls(half):
        stop, calls = [f"{half}{i:02}{half}" for i in range(64)], itertools.count()
        sys.setprofile(lambda *event: next(calls))
        try:
            assert run(tokenizer, "a" * 1500, stop)[0] == "a" * 1500
        finally:
            sys.setprofile(None)
        return next(calls)

    assert num_calls("a" * 511) < 1.5 * num_calls("a") < 100 * 1500
