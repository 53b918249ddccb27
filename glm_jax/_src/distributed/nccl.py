"""NCCL carries XLA's collectives between GPUs. This knows how it fails on a tray."""

import contextlib
import importlib.metadata
import importlib.util
import platform
import re

from glm_jax._src.core.errors import ConfigError

# Older ones can hang on aarch64.
OLDEST_VERSION = (2, 29, 3)
_MAX_MESSAGE_CHARS = 1500


def installed() -> tuple[str, str] | None:
    """The package and version that jax will load. None if pip did not bring it."""
    for major in (13, 12):
        if importlib.util.find_spec(f"jax_cuda{major}_plugin"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                package = f"nvidia-nccl-cu{major}"
                return package, importlib.metadata.version(package)
    return None


def require_safe_version() -> None:
    if platform.machine() != "aarch64" or not (found := installed()):
        return
    package, version = found
    if tuple(map(int, re.findall(r"\d+", version))) < OLDEST_VERSION:
        oldest = ".".join(map(str, OLDEST_VERSION))
        raise ConfigError(
            f"NCCL {version} can hang on aarch64; run: pip install '{package}>={oldest}'"
        )


def advice(error: BaseException) -> str | None:
    """What to try, if this is an error of NCCL's."""
    if not re.search(r"NCCL|nccl[A-Z]", str(error)):
        return None
    if re.search("MNNVL|IMEX", str(error)):
        remedy = "NVLink between trays needs an IMEX channel; NCCL_MNNVL_ENABLE=0 does without"
    else:
        remedy = "If NVLink SHARP or the fabric manager is at fault, set NCCL_NVLS_ENABLE=0"
    return f"{remedy}. NCCL_DEBUG=INFO shows more."


def describe(error: BaseException) -> str | None:
    """The whole of an error of NCCL's, since XLA puts the cause after the first line."""
    remedy = advice(error)
    return remedy and f"{' '.join(str(error).split())[:_MAX_MESSAGE_CHARS]} {remedy}"
