"""The progress of a slow start: a bar on a terminal, lines in a log, and a status for /health."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

from tqdm import tqdm

logger = logging.getLogger(__name__)

_LINE_SECONDS = 10.0
_active: list["Phase"] = []


class Phase:
    def __init__(self, name: str, total: int, unit: str, quiet: bool) -> None:
        self.name, self.total, self.unit, self.done = name, total, unit, 0
        visible = not quiet and logger.isEnabledFor(logging.INFO)
        has_bar = visible and total > 0 and sys.stderr.isatty()
        self._bar = tqdm(desc=name, total=total, unit=unit, disable=not has_bar, mininterval=1)
        self._has_lines = visible and not has_bar
        self._log()

    def update(self, count: int = 1) -> None:
        self.done += count
        self._bar.update(count)
        if self.done == self.total or time.monotonic() - self._logged_at >= _LINE_SECONDS:
            self._log()

    def __str__(self) -> str:
        return f"{self.name}: {self.done} of {self.total} {self.unit}s" if self.total else self.name

    def _log(self) -> None:
        self._logged_at = time.monotonic()
        if self._has_lines:
            logger.info("%s", self)


@contextlib.contextmanager
def phase(name: str, total: int = 0, unit: str = "", *, quiet: bool = False) -> Iterator[Phase]:
    """One stage of starting, such as `phase("Loading weights", 78, "layer")`."""
    started = Phase(name, total, unit, quiet)
    _active.append(started)
    try:
        yield started
    finally:
        _active.remove(started)
        started._bar.close()


def current() -> Phase | None:
    """The innermost phase under way in this process. Any thread may ask."""
    return next(iter(_active[-1:]), None)
