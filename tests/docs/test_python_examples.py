"""Runs the examples of docs/python.md as a reader would: each as a program of its own."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).resolve().parents[2] / "docs" / "python.md"
ENGINE, FUSED_CALL = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


def run(example):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", example]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_engine_runs_on_a_programs_own_mesh():
    answer, rollout = run(ENGINE).split("likeliest rollout:")
    assert "579" in answer.split("</think>")[-1]
    assert len(ast.literal_eval(rollout.strip())) == 16


def test_the_fused_call_runs_in_a_users_shard_map():
    show_program = (
        "with Workspace(mesh, 'tp', hidden) as workspace:\n"
        "    print(moe_tail(workspace).lower(rows, shared, weights, routes, residual).as_text())"
    )
    output = run(FUSED_CALL + show_program)
    # Two steps of BF16 at the largest values, which are between 4 and 8.
    assert float(re.search(r"largest difference: (\S+)", output)[1]) <= 2**-4
    assert "glm_fused_allreduce_rms_norm" in output and "all_reduce" not in output
