"""A pool of cache pages: who holds each, which can be found again, and which goes first."""

from collections import OrderedDict


class PagePool:
    """Reference-counted pages. One with a key stays findable until its room is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._keys: list[bytes | None] = [None] * size
        self._page_of: dict[bytes, int] = {}
        self._empty = list(reversed(range(size)))
        # Pages with a key and no holder, least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def num_available(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def num_keyed(self) -> int:
        return len(self._page_of)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def allocate(self) -> tuple[int, bytes | None]:
        """A page for the caller to hold, and the key that was evicted from it, if any."""
        evicted = None
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            evicted = self._unlink(page)
        self._holders[page] = 1
        return page, evicted

    def acquire(self, page: int) -> None:
        """Adds a holder to a page that `find` returned."""
        self._holders[page] += 1
        self._idle.pop(page, None)

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if self._keys[page] is None:
            self._empty.append(page)
        else:
            self._idle[page] = None

    def publish(self, page: int, key: bytes) -> None:
        """Makes a held page findable. If another has that key already, this one stays private."""
        if self._page_of.setdefault(key, page) == page:
            self._keys[page] = key

    def touch(self, key: bytes) -> bool:
        """Counts as a use of the page with this key. Returns whether there is one."""
        page = self._page_of.get(key)
        if page is not None and page in self._idle:
            self._idle.move_to_end(page)
        return page is not None

    def forget(self, key: bytes) -> None:
        page = self._page_of.get(key)
        if page is None:
            return
        self._unlink(page)
        if page in self._idle:
            del self._idle[page]
            self._empty.append(page)

    def _unlink(self, page: int) -> bytes:
        key = self._keys[page]
        assert key is not None
        self._keys[page] = None
        del self._page_of[key]
        return key
