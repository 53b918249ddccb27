"""The log of a process that glm-jax started."""

import faulthandler
import logging
import os
import select

LOG_LEVEL_VARIABLE = "GLM_JAX_LOG_LEVEL"

_PATIENCE_MILLISECONDS = 100


class _StderrHandler(logging.StreamHandler):
    """Drops lines while nobody reads them, since a full pipe would stop the server."""

    _num_dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        poll = select.poll()
        poll.register(2, select.POLLOUT)
        if not poll.poll(0 if self._num_dropped else _PATIENCE_MILLISECONDS):
            self._num_dropped += 1
            return
        if self._num_dropped:
            message = f"Dropped {self._num_dropped} log lines, as standard error was not read"
            super().emit(logging.makeLogRecord({"msg": message, "levelname": "WARNING"}))
            self._num_dropped = 0
        super().emit(record)


def log_to_stderr(default_level: str, prefix: str = "") -> None:
    faulthandler.enable()  # a crash in native code would otherwise say nothing
    level = os.environ.get(LOG_LEVEL_VARIABLE, default_level).upper()
    handler = _StderrHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {prefix}%(message)s"))
    # The warnings of libraries that have no handler, such as uvicorn, take the same form.
    logging.lastResort = handler
    package = logging.getLogger("glm_jax")
    package.handlers = [handler]
    package.propagate = False
    package.setLevel(logging.getLevelNamesMapping().get(level, logging.INFO))
