"""What the engine asks of a runner. It imports no jax, so the engine can be tested without it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from glm_jax._src.core.page_moves import PageMoves
    from glm_jax._src.core.plan import Sizes, StepPlan, StepResult, TokenMasks
    from glm_jax._src.runner.layout import Layout
    from glm_jax._src.runner.offload import HostOffload
    from glm_jax._src.step.batch import Bucket
    from glm_jax._src.weights.arrays import Piece


class StepInFlight(Protocol):
    def result(self) -> StepResult:
        """Waits for the step."""


class ModelRunner(Protocol):
    @property
    def sizes(self) -> Sizes: ...

    @property
    def buckets(self) -> Sequence[Bucket]: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def offload(self) -> HostOffload | None: ...

    def launch(self, plan: StepPlan) -> StepInFlight | None: ...

    def post_masks(self, masks: TokenMasks) -> None: ...

    def move_pages(self, moves: PageMoves) -> None: ...

    def reserve_weights(self) -> None: ...

    def write_weights(self, piece: Piece) -> None: ...

    def wait_for_weights(self) -> None: ...

    def warm_up(self) -> None: ...

    def sleep(self, with_weights: bool) -> None: ...

    def wake_up(self) -> None: ...
