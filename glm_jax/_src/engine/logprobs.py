"""Turns a step's arrays of scores into the entries of a delta."""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from glm_jax._src.core.plan import Scores
from glm_jax._src.engine.deltas import TokenLogprobs

_ROWS_PER_PIECE = 256


class PromptLogprobs(Sequence[TokenLogprobs | None]):
    """An entry for each prompt token, None for the first.

    The scores stay arrays, and an entry is made as it is read: Python objects would take twenty
    times the memory, and their making would hold up the engine's thread.
    """

    def __init__(self, prompt: np.ndarray, num_top: int) -> None:
        self._prompt, self._num_top = prompt, num_top
        self._chunks: list[Scores] = []
        # Where each chunk starts in the prompt, and where the last ends.
        self._bounds = [1]

    def add(self, start: int, scores: Scores) -> None:
        """Takes the scores of tokens `start` onwards, less those from before a preemption."""
        rows = _rows(scores, slice(len(self) - start, None))
        kept = (array[:, : self._num_top] if array.ndim == 2 else array for array in rows)
        self._chunks.append(Scores(*(array.copy() for array in kept)))
        self._bounds.append(len(self) + len(rows.logprobs))

    def __len__(self) -> int:
        return self._bounds[-1]

    def __getitem__(self, index):  # type: ignore[no-untyped-def]
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[i] for i in position]
        chunk = bisect.bisect(self._bounds, position) - 1
        return self._entries(chunk, position, 1)[0] if position else None

    def __iter__(self) -> Iterator[TokenLogprobs | None]:
        yield None
        for chunk, (start, end) in enumerate(zip(self._bounds, self._bounds[1:])):
            for position in range(start, end, _ROWS_PER_PIECE):
                yield from self._entries(chunk, position, min(_ROWS_PER_PIECE, end - position))

    def _entries(self, chunk: int, position: int, count: int) -> list[TokenLogprobs]:
        row = position - self._bounds[chunk]
        scores = _rows(self._chunks[chunk], slice(row, row + count))
        return entries(self._prompt[position : position + count].tolist(), scores, self._num_top)


def entries(token_ids: Sequence[int], scores: Scores, num_top: int) -> list[TokenLogprobs]:
    own = scores.logprobs.tolist()
    if not num_top:
        return [TokenLogprobs(*pair) for pair in zip(token_ids, own)]
    ids, values = scores.top_ids[:, :num_top].tolist(), scores.top_logprobs[:, :num_top].tolist()
    return [
        TokenLogprobs(token_id, own[row], tuple(zip(ids[row], values[row])))
        for row, token_id in enumerate(token_ids)
    ]


def _rows(scores: Scores, rows: slice) -> Scores:
    return Scores(*(array[rows] for array in scores))
