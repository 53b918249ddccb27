"""Copies between the device's pages and the host's, as the scheduler asks them of every rank."""

import dataclasses


@dataclasses.dataclass
class PageMoves:
    """What to copy before the next step. Stores read the device before `restore` writes it."""

    # Evicted pages, as host page -> device page.
    stores: dict[int, int] = dataclasses.field(default_factory=dict)
    # The device pages that receive the previous `prefetch`, in its order.
    restore: list[int] = dataclasses.field(default_factory=list)
    # Host pages to start bringing over, one batch at most. They travel while the step runs.
    prefetch: list[int] = dataclasses.field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.stores or self.restore or self.prefetch)
