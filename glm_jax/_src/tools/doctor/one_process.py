"""Tries what `LLM` does: one process that drives all the GPUs. The CLI gives each its own.

It runs in a child, because a process cannot do both, and because its likeliest fault is a hang.
"""

import os
import subprocess
import sys

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.tools.doctor.findings import REPORT_IT, Finding, skipped, verdict

_SUBJECT = "one process"
_TIMEOUT_SECONDS = 300
_DEMO_MAX_RANKS = 4
# Each program is built into a graph on its second run, so the reply must take several steps.
_PROGRAM = """
import sys
from glm_jax import LLM, SamplingParams

sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 256}
with LLM(tensor_parallel_size=int(sys.argv[1]), moe_finalize="fused", **sizes) as llm:
    question = [{"role": "user", "content": "What is 123 + 456?"}]
    (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=128))
    print(result.outputs[0].text)
"""


def check(config: EngineConfig) -> Finding:
    """Call it before this process starts jax, which takes the GPUs' memory."""
    if config.disable_custom_all_reduce:
        return skipped(_SUBJECT, "--disable-custom-all-reduce is set")
    on_one_gpu = config.share_gpu or config.single_rank
    ranks = 1 if on_one_gpu else min(config.tensor_parallel_size // config.nnodes, _DEMO_MAX_RANKS)
    ranks = max(ranks, 1)
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    command = [sys.executable, "-P", "-c", _PROGRAM, str(ranks)]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
        )
        is_right = done.returncode == 0 and "The sum is 579." in done.stdout
        last_words = " ".join((done.stderr if done.returncode else done.stdout).split())[-400:]
        outcome = "answered right" if is_right else f"ended with: {last_words}"
    except subprocess.TimeoutExpired:
        is_right, outcome = False, f"hung for {_TIMEOUT_SECONDS} s"
    advice = (
        "The CLI does not run this way. In Python, pass disable_custom_all_reduce=True to LLM. "
        + REPORT_IT
    )
    detail = f"LLM, with the demo model on {ranks} device(s) of one process, {outcome}"
    return verdict(is_right, _SUBJECT, detail, advice)
