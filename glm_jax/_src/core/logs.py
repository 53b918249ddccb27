"""The log of a process that glm-jax started."""

import faulthandler
import logging
import os

LOG_LEVEL_VARIABLE = "GLM_JAX_LOG_LEVEL"


def log_to_stderr(default_level: str, prefix: str = "") -> None:
    faulthandler.enable()  # a crash in native code would otherwise say nothing
    level = os.environ.get(LOG_LEVEL_VARIABLE, default_level).upper()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{prefix}%(message)s"))
    package = logging.getLogger("glm_jax")
    package.handlers = [handler]
    package.propagate = False
    package.setLevel(logging.getLevelNamesMapping().get(level, logging.INFO))
