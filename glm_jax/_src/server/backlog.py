"""The deltas that one request's client has yet to be sent."""

import collections

from glm_jax._src.engine.deltas import Delta

# Beyond this many waiting deltas, a choice's new ones are joined, into runs of about this length.
_MAX_SINGLE_DELTAS = 1024
_JOINED_TOKENS = 256
# Python's own cost for a delta and its event, and for each token id in it.
_DELTA_BYTES = 600
_TOKEN_BYTES = 40


class Backlog:
    """Joins deltas that nobody is waiting for: a long backlog is then a few large objects."""

    def __init__(self) -> None:
        self.num_bytes = 0
        self._ready: collections.deque[tuple[int, Delta]] = collections.deque()
        # For each choice, its latest tokens. They come after all of its deltas in `_ready`.
        self._growing: dict[int, Delta] = {}

    def __bool__(self) -> bool:
        return bool(self._ready or self._growing)

    @property
    def has_ready(self) -> bool:
        return bool(self._ready)

    def put(self, index: int, delta: Delta, *, join: bool) -> int:
        """Returns the bytes by which the backlog has grown."""
        added = _size(delta)
        if earlier := self._growing.pop(index, None):
            earlier.extend(delta)
            delta, added, join = earlier, added - _DELTA_BYTES, True
        join = join or len(self._ready) >= _MAX_SINGLE_DELTAS
        if join and not delta.finish_reason and len(delta.token_ids) < _JOINED_TOKENS:
            self._growing[index] = delta
        else:
            self._ready.append((index, delta))
        self.num_bytes += added
        return added

    def take(self, *, all_of_it: bool) -> tuple[int, Delta, int] | None:
        """A choice's index, its oldest delta and that delta's bytes.

        Without `all_of_it`, the deltas that are still growing stay.
        """
        if all_of_it and not self._ready:
            self._ready.extend(self._growing.items())
            self._growing.clear()
        if not self._ready:
            return None
        index, delta = self._ready.popleft()
        size = _size(delta)
        self.num_bytes -= size
        return index, delta, size

    def clear(self) -> None:
        self._ready.clear()
        self._growing.clear()
        self.num_bytes = 0


def _size(delta: Delta) -> int:
    per_token = _TOKEN_BYTES
    if delta.logprobs is not None:
        per_token += delta.logprobs.row_bytes(delta.logprobs.num_top)
    return _DELTA_BYTES + per_token * len(delta.token_ids) + len(delta.text)
