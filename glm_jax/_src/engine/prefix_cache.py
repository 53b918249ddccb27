"""Finds the pages of a prefix on the device or the host, and moves evicted pages to the host."""

import dataclasses
from collections.abc import Sequence

from glm_jax._src.core.page_moves import PageMoves
from glm_jax._src.engine.pages import PagePool

ON_HOST = -1


@dataclasses.dataclass
class Match:
    """The longest cached prefix of a request, in whole pages."""

    # Device pages, with ON_HOST in the place of each that must come back first.
    pages: list[int] = dataclasses.field(default_factory=list)
    # (index in `pages`, host page) for those.
    on_host: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    # How many of the device pages nobody holds: taking them leaves fewer for others.
    num_idle: int = 0


class PrefixCache:
    """Two tiers of pages under the same keys. A page that came back also stays on the host."""

    def __init__(self, num_pages: int, num_host_pages: int) -> None:
        self.device = PagePool(num_pages)
        self.host = PagePool(num_host_pages)
        self.moves = PageMoves()

    def __contains__(self, key: bytes) -> bool:
        return self.device.find(key) is not None or self.host.find(key) is not None

    def match(self, keys: Sequence[bytes]) -> Match:
        match = Match()
        for index, key in enumerate(keys):
            if (page := self.device.find(key)) is not None:
                match.pages.append(page)
                match.num_idle += not self.device.holders(page)
            elif (page := self.host.find(key)) is not None:
                match.pages.append(ON_HOST)
                match.on_host.append((index, page))
            else:
                break
        return match

    def acquire(self, match: Match) -> None:
        for page in match.pages:
            if page != ON_HOST:
                self.device.acquire(page)
        for _, page in match.on_host:
            self.host.acquire(page)

    def allocate(self) -> int:
        """A device page. What it held goes to the host before the next step overwrites it."""
        page, key = self.device.allocate()
        if key is not None and not self.host.touch(key) and self.host.num_available:
            host_page, _ = self.host.allocate()
            self.host.publish(host_page, key)
            self.host.release(host_page)
            self.moves.stores[host_page] = page
        return page

    def release(self, pages: Sequence[int], keys: Sequence[bytes]) -> None:
        # Last page first, so that it is evicted first: a page is useless without those before it.
        for index in reversed(range(len(pages))):
            if pages[index] != ON_HOST:
                self.device.release(pages[index])
            if index < len(keys):
                # The page may be a private twin of the one that others will find.
                self.device.touch(keys[index])

    def forget(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self.device.forget(key)
            self.host.forget(key)

    def clear(self) -> None:
        """Forgets everything. No page may be held."""
        self.device, self.host = PagePool(self.device.size), PagePool(self.host.size)

    def take_moves(self) -> PageMoves:
        moves, self.moves = self.moves, PageMoves()
        return moves
