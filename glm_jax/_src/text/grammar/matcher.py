"""Follows a reply through its grammar, and makes the bit masks of the tokens that may come next."""

import functools
import os
from collections.abc import Collection, Iterable, Sequence
from types import SimpleNamespace

import llguidance
import llguidance.numpy
import numpy as np

from glm_jax._src.core.errors import GlmError, RequestError
from glm_jax._src.core.plan import mask_words
from glm_jax._src.text.grammar import shortcuts
from glm_jax._src.text.tags import END_THINK
from glm_jax._src.text.tokenizer import Tokenizer

_MOST_THREADS = 8


class Vocabulary:
    """A tokenizer as llguidance sees it: no regex or schema can match a control token."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_ids: Collection[int]) -> None:
        self.size = size
        self.eos_token_ids = sorted(i for i in eos_token_ids if i < min(size, tokenizer.vocab_size))
        if not self.eos_token_ids:
            raise RequestError("a constrained reply cannot end: the model has no end-of-text token")
        self.end_think_id = tokenizer.control_id(END_THINK)
        tokens = [tokenizer.token_bytes(i) for i in range(size)]
        control_ids = [
            i
            for i, data in enumerate(tokens)
            if tokenizer.control_id(data.decode(errors="replace")) == i
        ]

        def encode(text: str) -> list[int]:
            return tokenizer.encode_marked(tokenizer.mark_literal(text))

        source = _Callable(
            tokens=tokens,
            special_token_ids=[*control_ids, *self.eos_token_ids],
            eos_token_id=self.eos_token_ids[0],
            bos_token_id=None,
            encode=encode,
        )
        self.tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(source),
            eos_token=self.eos_token_ids,
            slices=shortcuts.SLICES,
        )

    def mask_without(self, token_ids: Iterable[int]) -> np.ndarray:
        mask = np.full(mask_words(self.size), -1, np.int32)
        for token_id in token_ids:
            if token_id < self.size:
                mask.view(np.uint32)[token_id // 32] &= ~np.uint32(1 << token_id % 32)
        return mask


class _Callable(SimpleNamespace):
    def __call__(self, text: str) -> list[int]:
        return self.encode(text)


class Grammar:
    """A compiled constraint. Any number of requests may share one."""

    def __init__(
        self, vocabulary: Vocabulary, start: llguidance.LLMatcher | None, banned: Collection[int]
    ) -> None:
        """`banned` are kept out of the reasoning. Without `start`, that is the only rule."""
        self.vocabulary, self.start = vocabulary, start
        # A reply that ended inside its reasoning would never reach the grammar.
        ends = vocabulary.eos_token_ids if start is not None else []
        self.free_mask = vocabulary.mask_without([*banned, *ends])


class Matcher:
    """One request's place in its grammar, which starts where the reasoning ends."""

    def __init__(self, grammar: Grammar, starts_in_reasoning: bool) -> None:
        self.grammar = grammar
        self.state = None if grammar.start is None else grammar.start.deep_copy()
        self._end_think_id = grammar.vocabulary.end_think_id
        self._in_reasoning = starts_in_reasoning and self._end_think_id is not None

    def advance(self, token_id: int) -> GlmError | None:
        """Takes the next token of the reply. An error means that the reply cannot be trusted."""
        if self._in_reasoning or self.state is None:
            self._in_reasoning &= token_id != self._end_think_id
            return None
        self.state.consume_token(token_id)
        # Also set when a mask was too costly to make. That mask allowed only the end of text.
        if self.state.is_error():
            cause = self.state.get_error().partition("\n")[0]
            return GlmError(f"the reply's constraint could not be followed: {cause:.400}")
        return None

    def count_free_rows(self, drafts: Sequence[int]) -> int:
        """How many of the rows that verify `drafts` come before the grammar starts."""
        if self.state is None:
            return 1 + len(drafts)
        if not self._in_reasoning:
            return 0
        return 1 + next((i for i, d in enumerate(drafts) if d == self._end_think_id), len(drafts))


def make_masks(
    requests: Sequence[tuple[Matcher, Sequence[int]] | None], width: int
) -> tuple[np.ndarray, np.ndarray]:
    """The masks for a step's requests, each a matcher and its drafts, or None if it is free.

    Returns distinct masks [n, words], and the index into them of each row [requests, width].
    Row j holds if the first j drafts are accepted. Rows past a forbidden draft are never used.
    """
    rows = np.zeros((len(requests), width), np.int32)
    constrained = [(index, *request) for index, request in enumerate(requests) if request]
    if not constrained:
        return np.zeros((0, 0), np.int32), rows[:0]
    words = len(constrained[0][1].grammar.free_mask)
    masks = np.full((1 + width * len(constrained), words), -1, np.int32)
    count, free_rows, plain, drafted = 1, {}, [], []
    for index, matcher, drafts in constrained:
        if num_free := matcher.count_free_rows(drafts):
            if matcher.grammar not in free_rows:
                free_rows[matcher.grammar], masks[count] = count, matcher.grammar.free_mask
                count += 1
            rows[index, :num_free] = free_rows[matcher.grammar]
        if matcher.state is not None and num_free <= len(drafts):
            ahead = list(drafts[num_free:])
            if ahead:
                drafted.append((matcher.state, count, ahead))
            else:
                plain.append((matcher.state, count))
            rows[index, num_free : 1 + len(drafts)] = count + np.arange(1 + len(ahead))
            count += 1 + len(ahead)
    # Each call spreads its requests over threads, and undoes the drafts afterwards.
    if plain:
        llguidance.numpy.fill_next_token_bitmask_par(_executor(), plain, masks)
    if drafted:
        llguidance.numpy.fill_next_token_bitmask_par_with_draft_tokens(_executor(), drafted, masks)
    return masks[:count], rows


@functools.cache
def _executor() -> llguidance.LLExecutor:
    return llguidance.LLExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
