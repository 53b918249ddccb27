"""Results go to standard output, and any error becomes one line and an exit status."""

import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from glm_jax._src.core.logs import log_to_stderr
from glm_jax._src.distributed import process


def run_to_exit(command: Callable[[], None]) -> NoReturn:
    _reserve_stdout()
    log_to_stderr("info")
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:  # whoever reads the output has seen enough
        process.exit_now(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        process.exit_now(128 + signal.SIGINT)
    except Exception as error:
        process.print_error(process.describe_error(error))
        process.exit_now(1)
    sys.exit(0)


def _reserve_stdout() -> None:
    """Keeps standard output for results. Native libraries that print there go to standard error."""
    results = os.dup(1)
    os.dup2(2, 1)
    sys.stdout = os.fdopen(results, "w", buffering=1, encoding="utf-8", errors="replace")
