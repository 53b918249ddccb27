"""The emulator stops a kernel that leaves its buffers, so every emulated test checks bounds too."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.emulated

# Selects one position for each of 8 tokens. The handler trusts the lengths that are given here.
SELECT = """
import resource, sys, jax, numpy as np, tests.conftest
from glm_jax._src.ops.custom_call import cuda_call

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
slots, results = map(int, sys.argv[1:])
ints = lambda *shape: np.zeros(shape, np.int32)
operands = [np.ones((8, 64), np.float32), ints(8), ints(slots), ints(1, 1)]
cuda_call("glm_top_k", operands, [jax.ShapeDtypeStruct((results, 1), np.int32)])[0].item(0)
"""


@pytest.mark.parametrize(
    ("slots", "results", "status"),
    [(8, 8, 0), (4, 8, -signal.SIGSEGV), (8, 4, -signal.SIGSEGV), (8, 7, -signal.SIGABRT)],
    ids=["within", "reads past", "writes past", "writes just past"],
)
def test_a_short_buffer_ends_the_process(slots, results, status):
    command = [sys.executable, "-c", SELECT, str(slots), str(results)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
