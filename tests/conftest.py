"""Eight virtual CPU devices, a compile cache, and the `gpu` marker."""

import os
import tempfile
from pathlib import Path

import jax
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tests compile the same few programs again and again, also in child processes.
_CACHE = os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", str(Path(tempfile.gettempdir()) / "glm-jax-test-cache")
)
jax.config.update("jax_compilation_cache_dir", _CACHE)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
jax.config.update("jax_num_cpu_devices", 8)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        from glm_jax._src.ops import native

        if not (item.get_closest_marker("emulated") and native.is_emulated()):
            pytest.skip("needs a GPU")
