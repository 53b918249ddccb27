import os
import subprocess
import sys

PROGRAM = """
import jax
from glm_jax._src import distributed
from glm_jax._src.core.engine_config import EngineConfig
distributed.start(EngineConfig(), make_runner=lambda *_: None)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(jax.lax.sin)(1.0), jax.jit(jax.lax.cos)(1.0)
"""


def test_a_cut_entry_is_replaced_and_a_whole_one_is_kept(tmp_path):
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    del environment["JAX_COMPILATION_CACHE_DIR"]

    def start():
        command = [sys.executable, "-c", PROGRAM]
        return subprocess.run(command, env=environment, capture_output=True, check=True).stderr

    start()
    (cut,), (whole,) = (tmp_path.rglob(f"jit_{name}-*-cache") for name in ("sin", "cos"))
    size, written = cut.stat().st_size, whole.stat().st_mtime_ns
    os.truncate(cut, size // 2)
    assert b"Error reading" not in start()
    assert cut.stat().st_size > 0.9 * size and whole.stat().st_mtime_ns == written
