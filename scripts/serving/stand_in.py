"""`glm-jax` with a stand-in for the model, which takes 10 ms a step at any context length.

It has the pace of a GPU on any machine, so that the server and the scheduler can be measured.
"""

import time

import numpy as np

from glm_jax._src import distributed
from glm_jax._src.cli.main import main
from glm_jax._src.core.plan import Sampled, Scores, Sizes, StepPlan, StepResult
from glm_jax._src.core.sampling_params import MAX_LOGPROBS

_STEP_SECONDS = 0.01
_TOKENS_PER_STEP = 3
_CONTEXT, _SEQUENCES, _STEP_TOKENS = 202_752, 32, 4096
_NUM_IDS = 150_000


def reply_ids() -> list[int]:
    """What every request gets, unless it has a `logit_bias`: then that token, again and again."""
    return np.random.default_rng(0).integers(_NUM_IDS, size=_CONTEXT).tolist()


class _Pending:
    def __init__(self, result: StepResult, due: float) -> None:
        self._result, self._due = result, due

    def result(self) -> StepResult:
        time.sleep(max(self._due - time.monotonic(), 0))
        return self._result


class StandIn:
    offload, buckets = None, ()
    sizes = Sizes(_CONTEXT, _SEQUENCES, _STEP_TOKENS, _TOKENS_PER_STEP, 8 * _CONTEXT // 64)

    def __init__(self) -> None:
        rng, rows = np.random.default_rng(1), 2 * _STEP_TOKENS
        top_ids = (
            rng.integers(_NUM_IDS, size=(rows, 1)) + 997 * np.arange(MAX_LOGPROBS)
        ) % _NUM_IDS
        top = -rng.exponential(size=(rows, MAX_LOGPROBS)).astype(np.float32).cumsum(1)
        self._all_scores = Scores(top[:, -1] - 1, top_ids, top, np.full(rows, MAX_LOGPROBS + 1))
        self._reply, self._due = reply_ids(), 0.0
        self._positions: dict[int, int] = {}
        self._forced: dict[int, int | None] = {}

    def launch(self, plan: StepPlan) -> _Pending:
        for admission in plan.admissions:
            self._positions[admission.slot] = len(admission.token_ids) - admission.prompt_length
            self._forced[admission.slot] = next(iter(admission.params.logit_bias or ()), None)
        sampled = {slot: self._sample(slot, _TOKENS_PER_STEP) for slot in plan.decodes}
        prompt_scores = {}
        for chunk in plan.chunks:
            if is_last := chunk.next_token is None:
                sampled[chunk.slot] = self._sample(chunk.slot, 1)
            if chunk.prompt_logprobs is not None:
                prompt_scores[chunk.slot] = self._scores(
                    chunk.start, len(chunk.token_ids) - is_last
                )
        self._due = max(self._due, time.monotonic()) + _STEP_SECONDS
        return _Pending(StepResult(sampled, prompt_scores, {}), self._due)

    def _sample(self, slot: int, count: int) -> Sampled:
        start, forced = self._positions[slot], self._forced[slot]
        self._positions[slot] += count
        ids = self._reply[start : start + count] if forced is None else [forced] * count
        return Sampled(ids, self._scores(start, count), True)

    def _scores(self, position: int, count: int) -> Scores:
        rows = slice(position % _STEP_TOKENS, position % _STEP_TOKENS + count)
        return Scores(*(array[rows] for array in self._all_scores))


if __name__ == "__main__":
    distributed.start = lambda config, **options: distributed.RankGroup(StandIn())
    main()
