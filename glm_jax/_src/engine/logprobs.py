"""Log-probabilities, kept packed until they are read.

As Python objects they would take ten times the memory, and making or freeing a few million of them
would hold up every thread.
"""

import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glm_jax._src.core.plan import Scores


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """A token's log-probability, and the likeliest (token id, log-probability) in its place."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    # Among the whole vocabulary, from 1 for the likeliest.
    rank: int | None = None


class Logprobs(Sequence[TokenLogprobs]):
    """A row for each token: its id, log-probability and rank, then the top ids and values."""

    __slots__ = ("_values", "num_top")

    def __init__(self, num_top: int) -> None:
        self.num_top = num_top
        self._values = array.array("d")

    @staticmethod
    def row_bytes(num_top: int) -> int:
        return 8 * (3 + 2 * num_top)

    def add(self, token_ids: Sequence[int] | np.ndarray, scores: Scores, skip: int = 0) -> None:
        """Appends the tokens, whose scores start at row `skip`."""
        rows, num_top = slice(skip, skip + len(token_ids)), self.num_top
        columns: list[Any] = [token_ids, scores.logprobs[rows], scores.ranks[rows]]
        if num_top:
            columns += [scores.top_ids[rows, :num_top], scores.top_logprobs[rows, :num_top]]
        self._values.frombytes(np.column_stack(columns).astype(np.float64).tobytes())

    def extend(self, other: "Logprobs") -> None:
        self._values += other._values

    def __len__(self) -> int:
        return 8 * len(self._values) // self.row_bytes(self.num_top)

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[i] for i in position]
        width = self.row_bytes(self.num_top) // 8
        token_id, logprob, rank, *top = self._values[position * width : (position + 1) * width]
        pairs = zip(map(int, top[: self.num_top]), top[self.num_top :])
        return TokenLogprobs(int(token_id), logprob, tuple(pairs), int(rank))


class PromptLogprobs(Sequence[TokenLogprobs | None]):
    """An entry for each prompt token, None for the first."""

    def __init__(self, prompt: np.ndarray, num_top: int) -> None:
        self._prompt, self._scored = prompt, Logprobs(num_top)

    def add(self, start: int, scores: Scores) -> None:
        """Takes the scores of tokens `start` onwards, less those from before a preemption."""
        new_ids = self._prompt[len(self) : start + len(scores.logprobs)]
        self._scored.add(new_ids, scores, skip=len(self) - start)

    def __len__(self) -> int:
        return 1 + len(self._scored)

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[i] for i in position]
        return self._scored[position - 1] if position else None

    def __iter__(self) -> Iterator[TokenLogprobs | None]:
        yield None
        yield from self._scored
