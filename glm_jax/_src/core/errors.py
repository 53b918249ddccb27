"""Errors whose message is written for the user. The CLI prints them without a traceback."""


class GlmError(Exception):
    """Base of every error that glm-jax raises on purpose."""


class ConfigError(GlmError, ValueError):
    """A setting, or a model's configuration, cannot be used."""


class CheckpointError(GlmError, ValueError):
    """A checkpoint's files are missing, damaged or at odds with its configuration."""


class RequestError(GlmError, ValueError):
    """One request is invalid. Other requests are unaffected."""


class ContextLengthError(RequestError):
    """A request does not fit the model's maximum context length."""


class KernelUnavailableError(GlmError, RuntimeError):
    """A kernel was asked for, and this build or device cannot run it."""


class EngineError(GlmError, RuntimeError):
    """The engine serves no request: it has failed, is closed, is asleep or lacks weights."""


class RankError(EngineError):
    """A rank died or stopped answering."""
