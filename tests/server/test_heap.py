import subprocess
import sys

# The first block teaches glibc to keep the second. A fresh process has learned nothing yet.
PROGRAM = """
import sys, psutil
from glm_jax._src.server.heap import return_large_blocks
if sys.argv[1] == "on":
    return_large_blocks()
before = psutil.Process().memory_info().rss
for mib in (24, 16):
    block = b"x" * (mib << 20)
    del block
print((psutil.Process().memory_info().rss - before) >> 20)
"""


def kept_mib(switch):
    return int(subprocess.check_output([sys.executable, "-c", PROGRAM, switch]))


def test_a_freed_large_block_leaves_resident_memory():
    assert kept_mib("on") <= 1 < 15 <= kept_mib("off")
