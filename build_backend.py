"""scikit-build-core, given an nvcc from pip where the kernels are wanted and none will do.

An extra such as `[cuda13]` cannot bring it: pip builds before it installs any dependency.
"""

import ctypes
import importlib.metadata
import os
import shutil
import subprocess
from collections.abc import Callable
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403  The hooks that need no compiler.

# 13.0, so that every driver from 580 on will do. pip has no nvcc for CUDA 12.
TOOLKIT = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*"
TOOLKIT_VERSION = 13000
DEFAULT_ARCHITECTURES = "90a;100f"


def driver_version() -> int | None:
    """The newest CUDA that this machine's driver runs, such as 12090. None without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return None if driver.cuDriverGetVersion(ctypes.byref(version)) else version.value


def system_nvcc() -> str | None:
    """The one that CMakeLists.txt finds."""
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=f"{home}/bin") or shutil.which("nvcc")
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def compiles_for(nvcc: str, architecture: str) -> bool:
    flag = f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    command = [nvcc, flag, "--dryrun", "-c", "-x", "cu", os.devnull]
    return subprocess.run(command, capture_output=True).returncode == 0


def needs_toolkit() -> bool:
    """Exits where a machine with a driver would otherwise get a build without the kernels."""
    mode, driver = os.environ.get("GLM_JAX_CUDA") or "AUTO", driver_version()
    if mode != "ON" and not (mode == "AUTO" and driver):
        return False
    nvcc = system_nvcc()
    if driver is None:
        return nvcc is None
    wanted = os.environ.get("GLM_JAX_CUDA_ARCHITECTURES") or DEFAULT_ARCHITECTURES
    covered = [bool(nvcc and compiles_for(nvcc, name)) for name in wanted.split(";")]
    if driver >= TOOLKIT_VERSION:
        return not all(covered)
    if not any(covered):
        raise SystemExit(
            f"glm-jax: this driver runs CUDA {driver // 1000}.{driver % 1000 // 10}, and pip has "
            "an nvcc only for CUDA 13. Put nvcc 12.9 on the PATH (conda-forge has it), update the "
            "driver to 580, or set GLM_JAX_CUDA=OFF to build for CPU."
        )
    return False


def _asking_for_toolkit(hook: Callable[..., list[str]]) -> Callable[..., list[str]]:
    def get_requires(config_settings: Any = None) -> list[str]:
        return hook(config_settings) + [TOOLKIT] * needs_toolkit()

    return get_requires


def _using_toolkit(hook: Callable[..., str]) -> Callable[..., str]:
    def build_with_toolkit(*arguments: Any, **options: Any) -> str:
        if needs_toolkit():
            try:
                importlib.metadata.distribution("nvidia-cuda-cccl")
                nvcc = importlib.metadata.distribution("nvidia-cuda-nvcc")
            except importlib.metadata.PackageNotFoundError:
                raise SystemExit(f"glm-jax: no nvcc; run pip install '{TOOLKIT}'") from None
            os.environ["CUDA_HOME"] = str(nvcc.locate_file("nvidia/cu13"))
        return hook(*arguments, **options)

    return build_with_toolkit


get_requires_for_build_wheel = _asking_for_toolkit(build.get_requires_for_build_wheel)
get_requires_for_build_editable = _asking_for_toolkit(build.get_requires_for_build_editable)
build_wheel = _using_toolkit(build.build_wheel)
build_editable = _using_toolkit(build.build_editable)
