"""A bound on the bytes that all clients together can make the server hold."""

from collections.abc import Callable


class Budget:
    """Past its limit, drops whoever holds the most: a greedy client then harms only itself.

    For use on the event loop.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.used, self.num_dropped = limit, 0, 0
        self._droppable: dict[Share, Callable[[], None]] = {}

    def open(self, on_drop: Callable[[], None]) -> "Share":
        """`on_drop` must let go of what the share stands for."""
        share = Share(self)
        self._droppable[share] = on_drop
        return share

    @property
    def pinned(self) -> int:
        return self.used - sum(share.size for share in self._droppable)

    def _enforce(self) -> None:
        while self.used > self.limit and self._droppable:
            # Of equals, the newest has the least work to lose.
            max(reversed(self._droppable), key=lambda share: share.size).drop()


class Share:
    def __init__(self, budget: Budget) -> None:
        self.size, self.closed = 0, False
        self._budget = budget

    def add(self, num_bytes: int) -> None:
        """May drop this share, or others. A negative number gives bytes back."""
        if not self.closed:
            self.size += num_bytes
            self._budget.used += num_bytes
            self._budget._enforce()

    def pin(self) -> None:
        """For bytes that can no longer be let go. They count until `close`."""
        self._budget._droppable.pop(self, None)

    def drop(self) -> None:
        on_drop = self._budget._droppable[self]
        self._budget.num_dropped += 1
        self.close()
        on_drop()

    def close(self) -> None:
        self.pin()
        self._budget.used -= self.size
        self.size, self.closed = 0, True
