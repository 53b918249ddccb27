"""Orders the parts of compiling that hold the GIL: tracing, lowering and serializing.

Side by side they would all end late. In turns, XLA compiles the first programs on other cores while
the rest are traced.
"""

import contextlib
import threading
from collections.abc import Iterator

_changed = threading.Condition()
# The priorities of the threads that wait.
_waiting: list[int] = []
_taken = False


@contextlib.contextmanager
def gil_turn(*, priority: int) -> Iterator[None]:
    """A lock that goes to the waiting thread with the highest `priority`."""
    global _taken
    with _changed:
        _waiting.append(priority)
        try:
            _changed.wait_for(lambda: not _taken and priority == max(_waiting))
        finally:
            _waiting.remove(priority)
            _changed.notify_all()
        _taken = True
    try:
        yield
    finally:
        with _changed:
            _taken = False
            _changed.notify_all()
