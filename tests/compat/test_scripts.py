"""The scripts of the manual. Most need a GPU or hours, so they stop once their line is parsed."""

import importlib.metadata
import json
import os
import shlex
import subprocess

import pytest

RANK = "scripts/glm-5.2-nvfp4 --load-format dummy -tp 4 --single-rank"
PYTHON_LINES = [
    f"scripts/bench_engine.py {RANK} --max-num-seqs 8 --kv-offloading-size 12"
    " --synthetic-acceptance-length 2.99 --context 25000 --cached 100000 --json out.json",
    "scripts/bench_experts.py --tokens 4 12 --json out.json",
    f"scripts/bench_http.py {RANK} --synthetic-acceptance-length 2.99 --max-num-seqs 8"
    " --concurrency 1 8 --reply-tokens 300 --moe-finalize fused --json fused.json"
    " --context 25000 --rounds 3",
    "scripts/bench_ops.py --op attention --op top_k --op experts --op projections --json out.json",
    "scripts/bench_scheduler.py",
    "scripts/bench_scheduler.py --json out.json",
    "scripts/bench_tail.py --json tail.json --arch sm_90 --build-dir build --build-only",
    "scripts/compare_serving.py baseline candidate --repeat again --output report"
    " --json out.json --device H200",
    "scripts/eval_demo.py demo",
    "scripts/eval_demo.py --questions 40 --gap 18 22 -tp 4 --tensor-parallel-size 4 --share-gpu"
    " --kv-cache-dtype fp8 --moe-finalize fused --json out.json",
    "scripts/replay_agents.py --output results --against http://127.0.0.1:8000 --tokenizer folder"
    " --device H200 --concurrency 1 4 --context 600 --turns 2 --input-tokens 20 --output-tokens 4"
    " --conversations 1 -- scripts/serve.sh MODEL --synthetic-acceptance-length 2.99",
    "scripts/soak_server.py http://127.0.0.1:8000 --minutes 30 --clients 64 --json out.json",
    "scripts/stress_tail.py",
    "scripts/stress_tail.py --ranks 2 --calls 200000 --sanitize racecheck",
    "scripts/stress_tail.py --ranks 8 --sanitize memcheck --calls 100 --json out.json"
    " --arch sm_90 --build-dir build --build-only",
    "scripts/train_demo.py demo --seed 1 --steps 10 --rows 2 --time-limit 60",
]
MISTYPED = "scripts/bench_scheduler.py --no-such-flag"


@pytest.fixture(scope="module")
def outcomes(run_lines):
    return run_lines([*PYTHON_LINES, MISTYPED], parse_only=True)


@pytest.mark.parametrize("line", PYTHON_LINES)
def test_python_script_takes_its_line(outcomes, line):
    status, output = outcomes[line]
    if "train_demo" in line and not importlib.metadata.version("tokenizers").startswith("0."):
        pytest.skip("training needs tokenizers 0.x")
    assert status == 0 and "parsed" in output, output


def test_a_mistyped_line_would_be_noticed(outcomes):
    assert outcomes[MISTYPED][0] == 2


@pytest.fixture
def hand_over(root, environment, tmp_path):
    """Runs a shell script among stand-ins, and gives the words that it passes to its program."""
    models = json.dumps({"data": [{"id": "served", "max_model_len": 4096}]})
    show = "printf '%s\\n' \"$@\""
    for name, body in {"glm-jax": show, "lm_eval": show, "curl": f"echo '{models}'"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(line, **variables):
        path = f"{tmp_path}{os.pathsep}{environment['PATH']}"
        env = environment | variables | {"PATH": path}
        return subprocess.check_output(line.split(), cwd=root, env=env, text=True).splitlines()

    return run


def test_serve_recipe(hand_over, run_lines, tmp_path):
    assert "nvidia/GLM-5.2-NVFP4" in hand_over("scripts/serve.sh")
    missing = tmp_path / "no-such-model"
    words = hand_over(f"scripts/serve.sh {missing} --max-num-seqs 2 --port 0")
    assert words[0] == "serve" and words[-4:] == ["--max-num-seqs", "2", "--port", "0"]
    [(status, output)] = run_lines([f"-m glm_jax {shlex.join(words)}"]).values()
    assert status == 1 and missing.name in output, output


def test_evaluation_recipe(hand_over):
    words = hand_over("scripts/eval_gsm8k.sh")
    assert {"local-completions", "gsm8k"} <= set(words)
    url = "http://127.0.0.1:8001"
    words = hand_over("scripts/eval_gsm8k.sh chat --limit 40", TASK="sums", URL=url)
    assert {"local-chat-completions", "sums", "--limit", "40"} <= set(words)
    assert f"{url}/v1/chat/completions" in " ".join(words)


def test_what_installs_or_needs_torch_is_in_its_place(root):
    for name in ("scripts/run.sh", "scripts/test.sh", ".ci/run"):
        assert os.access(root / name, os.X_OK), name
    assert (root / "scripts/make_references.py").is_file()
    config = json.loads((root / "scripts/glm-5.2-nvfp4/config.json").read_text())
    assert config["hidden_size"] == 6144
