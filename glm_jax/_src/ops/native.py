"""Loads the compiled module and registers its handlers with XLA."""

import functools
import importlib
from types import ModuleType

import jax

from glm_jax._src.core.errors import KernelUnavailableError


@functools.cache
def module() -> ModuleType:
    """The pybind11 module built from `custom_calls/`, with its handlers registered."""
    try:
        native = importlib.import_module("glm_jax._src._native")
    except ImportError as error:
        raise KernelUnavailableError(
            f"the compiled part of glm-jax did not load ({error}); install the package with pip"
        ) from None
    for name, platform, capsule in native.handlers():
        jax.ffi.register_ffi_target(name, capsule, platform=platform)
    return native


def has_cuda() -> bool:
    """Whether this build holds the CUDA kernels."""
    return bool(module().has_cuda)


def is_emulated() -> bool:
    """Whether this is the test build that runs the CUDA kernels on the CPU."""
    return bool(module().is_emulated)


def runs_hopper_kernels() -> bool:
    """Whether this build holds the kernels for sm_90a, and this process's GPUs run them."""
    built = any(name.startswith("glm_hopper_") for name, _, _ in module().handlers())
    return built and getattr(jax.local_devices()[0], "compute_capability", None) == "9.0"


def sm_count() -> int:
    """The multiprocessors of this process's GPUs, which are all of one kind."""
    return int(jax.local_devices()[0].core_count)


def require_cuda(what: str) -> None:
    if not has_cuda():
        raise KernelUnavailableError(
            f"{what} needs the CUDA kernels, and this glm-jax was built for CPU only; "
            'install it again with: GLM_JAX_CUDA=ON pip install --no-cache-dir ".[cuda13]"'
        )
