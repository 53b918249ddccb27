"""The experts that each cached token went to, kept on the host page by page like the cache.

So a prefix that comes from the cache has the routes with which it was computed.
"""

from collections.abc import Sequence

import numpy as np

from glm_jax._src.core.model_config import PAGE_SIZE


class RouteTable:
    """Must be written in the order of the steps."""

    def __init__(self, num_pages: int) -> None:
        self._num_pages = num_pages
        self._routes: np.ndarray | None = None

    def write(self, pages: Sequence[int], start: int, routes: np.ndarray) -> None:
        """`routes` is [tokens, layers, top_k], for positions `start` onwards of a sequence."""
        if self._routes is None:
            self._routes = np.zeros((self._num_pages, PAGE_SIZE, *routes.shape[1:]), routes.dtype)
        index, offset = np.divmod(start + np.arange(len(routes)), PAGE_SIZE)
        self._routes[[pages[at] for at in index], offset] = routes

    def read(self, pages: Sequence[int], num_tokens: int) -> np.ndarray | None:
        """None if the steps report no routes."""
        if self._routes is None:
            return None
        return self._routes[list(pages)].reshape(-1, *self._routes.shape[2:])[:num_tokens]
