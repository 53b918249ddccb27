"""Eight virtual CPU devices, a compile cache, and the markers that skip tests."""

import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import jax
import pytest

from glm_jax._src.core.xla_settings import set_xla_flags
from glm_jax._src.ops import native

set_xla_flags()
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tests compile the same few programs again and again, also in child processes.
_CACHE = os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", str(Path(tempfile.gettempdir()) / "glm-jax-test-cache")
)
jax.config.update("jax_compilation_cache_dir", _CACHE)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
jax.config.update("jax_num_cpu_devices", 8)

# The path of a module built against tests/emulator, which runs the CUDA kernels on the CPU.
if _emulated := os.environ.get("GLM_JAX_EMULATED_MODULE"):
    _spec = importlib.util.spec_from_file_location("glm_jax._src._native", _emulated)
    sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_spec.name])
    _sms = int(os.environ.setdefault("GLM_JAX_EMULATED_SMS", "132"))
    native.sm_count = lambda: _sms


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("needs --slow")
    gpu, emulated = item.get_closest_marker("gpu"), item.get_closest_marker("emulated")
    can_run = (gpu and jax.default_backend() == "gpu") or (emulated and native.is_emulated())
    if (gpu or emulated) and not can_run:
        pytest.skip("needs a GPU" if gpu else "needs the emulator build")


@pytest.fixture
def tray(tmp_path_factory, monkeypatch):
    """Makes this host look like a GB200 tray. Returns the root of its made-up /sys and /proc."""
    from tests.support import fake_tray

    return fake_tray.install(tmp_path_factory.mktemp("tray"), monkeypatch)
