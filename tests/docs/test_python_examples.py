"""Runs the manual's Python examples as a reader would: each as a program of its own."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[2] / "docs"
ENGINE, FUSED_CALL, MODEL, RL_LOOP = (
    example
    for page in ("python", "fused-call", "model", "rl")
    for example in re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)
)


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


@pytest.mark.slow
def test_an_adapter_on_the_model_gets_a_gradient():
    assert float(re.search(r"'lora_b': Array\((\S+),", run(MODEL))[1]) > 0


@pytest.mark.slow
def test_the_reward_rises_in_the_rl_loop():
    rewards = [float(reward) for reward in re.findall(r"reward (\S+)", run(RL_LOOP))]
    assert rewards[-1] > rewards[0] + 0.3, rewards
