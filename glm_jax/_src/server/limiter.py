"""Bounds the work that the server holds, and refuses more before anything is tokenized."""

import threading

from glm_jax._src.server.errors import ApiError


class Limiter:
    """Counts sequences from arrival to their end, and prompt tokens until they are read.

    A request is let in while there is any room, so one large batch can pass the bounds once.
    """

    def __init__(self, max_sequences: int, max_queued_tokens: int) -> None:
        self.max_sequences, self.max_queued_tokens = max_sequences, max_queued_tokens
        self.num_sequences = self.num_queued_tokens = self.num_refused = 0
        self.draining = False
        self._lock = threading.RLock()

    def enter(self) -> "Ticket":
        with self._lock:
            if self.draining:
                raise ApiError(503, "shutting_down", "The server is shutting down.")
            ticket = Ticket(self)
            ticket.grow(1, 0)
            return ticket


class Ticket:
    """One request's share of the bounds."""

    def __init__(self, limiter: Limiter) -> None:
        self._limiter = limiter
        self._sequences = self._tokens = 0

    def grow(self, sequences: int, tokens: int) -> None:
        """Takes the request's real size, unless the others have filled the queue."""
        limiter = self._limiter
        with limiter._lock:
            if (
                limiter.num_sequences - self._sequences >= limiter.max_sequences
                or limiter.num_queued_tokens - self._tokens >= limiter.max_queued_tokens
            ):
                limiter.num_refused += 1
                raise ApiError(503, "queue_full", "The request queue is full. Try again shortly.")
            self._add(sequences - self._sequences, tokens - self._tokens)

    def prompt_read(self, num_tokens: int) -> None:
        self._add(0, -num_tokens)

    def sequence_ended(self) -> None:
        self._add(-1, 0)

    def release(self) -> None:
        with self._limiter._lock:
            self._add(-self._sequences, -self._tokens)

    def _add(self, sequences: int, tokens: int) -> None:
        with self._limiter._lock:
            self._sequences += sequences
            self._tokens += tokens
            self._limiter.num_sequences += sequences
            self._limiter.num_queued_tokens += tokens
