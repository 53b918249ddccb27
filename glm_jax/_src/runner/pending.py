"""A step that was launched, and how its arrays become a `StepResult`."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from glm_jax._src.core.errors import RankError
from glm_jax._src.core.plan import Sampled, Scores, StepPlan, StepResult
from glm_jax._src.step.batch import RowRange
from glm_jax._src.step.step import Output
from glm_jax._src.weights.placement import own_copy


@dataclasses.dataclass
class PendingStep:
    plan: StepPlan
    runs: Sequence[RowRange]
    decode_rows: int
    output: Output
    # The rows that were scored, and their `Scores` fields in batches of padded length.
    scored_rows: Sequence[int]
    scores: Sequence[Sequence[jax.Array]]
    # Raises if a rank went missing, in which case the arrays hold junk.
    check: Callable[[], None]

    def __post_init__(self) -> None:
        self.output, self.scores = jax.tree.map(own_copy, (self.output, self.scores))
        jax.copy_to_host_async((self.output, self.scores))

    def result(self) -> StepResult:
        """Waits for the step."""
        output, batches = jax.device_get((self.output, self.scores))
        self.check()
        _require_same_step(output.step_numbers)
        fields = [np.concatenate(field) for field in zip(*batches, strict=True)]
        place = {row: index for index, row in enumerate(self.scored_rows)}

        def scores(first_row: int, count: int) -> Scores:
            if first_row not in place:
                return _NO_SCORES
            return Scores(*(field[place[first_row] :][:count] for field in fields))

        result = StepResult({}, {}, {})
        chunks = [None] * len(self.plan.decodes) + list(self.plan.chunks)
        for request, (run, chunk, verified) in enumerate(
            zip(self.runs, chunks, output.sampled.tolist())
        ):
            count, finite, *token_ids = verified
            kept_rows = run.rows if chunk else count
            if count:
                sampled_scores = scores(run.first_row + kept_rows - count, count)
                if output.scores is not None:
                    sampled_scores = Scores(*(field[request, :count] for field in output.scores))
                drafts = token_ids[self.decode_rows :]
                result.sampled[run.slot] = Sampled(
                    token_ids[:count], sampled_scores, bool(finite), drafts
                )
            if chunk and chunk.prompt_logprobs is not None:
                result.prompt_scores[run.slot] = scores(run.first_row, run.rows - count)
            if output.aux_states is not None:
                result.aux_hidden_states[run.slot] = output.aux_states[run.first_row :][:kept_rows]
            if output.routes is not None:
                result.routed_experts[run.slot] = output.routes[run.first_row :][:kept_rows]
        return result


def _require_same_step(numbers: np.ndarray | None) -> None:
    if numbers is not None and len(strays := np.flatnonzero(numbers != numbers[0])):
        names = " and ".join(f"rank {rank}" for rank in strays)
        raise RankError(f"{names} fell out of step with rank 0: a rank skipped a call")


_NO_SCORES = Scores(
    np.zeros(0, np.float32), np.zeros((0, 0), np.int32), np.zeros((0, 0)), np.zeros(0)
)
