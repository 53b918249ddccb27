"""Every command and flag. `generate` runs here, and `serve` in test_server.py."""

import importlib.metadata
import json
import re
import string
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

# A line that is accepted gets as far as this folder, and exits with 1. One that is not gives 2.
MISSING = "./no-such-model"
ENGINE = (
    "--tensor-parallel-size 2 --pipeline-parallel-size 1 --distributed-executor-backend uni"
    " --nnodes 1 --node-rank 0 --master-addr 127.0.0.1 --master-port 29501"
    " --moe-finalize unfused --disable-custom-all-reduce --dtype float32 --kv-cache-dtype fp8"
    " --load-format dummy --max-model-len 512 --max-num-seqs 4 --max-num-batched-tokens 64"
    " --kv-cache-tokens 2048 --gpu-memory-utilization 0.5 --num-speculative-tokens 3"
    " --synthetic-acceptance-length 2.99 --no-enable-prefix-caching --kv-offloading-size 0.5"
)
OTHER_VALUES = [
    "-tp 1 -pp 2 --moe-finalize auto --dtype bfloat16 --kv-cache-dtype auto --load-format auto"
    " --enable-prefix-caching --num-speculative-tokens 0 --distributed-executor-backend mp",
    "-tp 8 --single-rank --moe-finalize fused --kv-cache-dtype bfloat16 --num-speculative-tokens 5",
    "-tp 4 --share-gpu",
]
COMMANDS = {
    "generate": "--prompt hi --json --max-tokens 8 --temperature 0.5 --top-p 0.9 --top-k 5"
    " --seed 1 --ignore-eos --logprobs --prompt-logprobs",
    "serve": "--host 127.0.0.1 --port 0 --api-key key --served-model-name name"
    " --max-num-queued-reqs 0 --max-num-queued-tokens 1000 --max-body-mib 1 --shutdown-timeout 0.5",
    "bench forward": "--json rows.json",
    "bench prefill": "--tokens 64 --context 128 --json rows.json",
    "profile": "--output folder --requests 1 --context 128 --rounds 2 --json rows.json",
    "doctor": "",
}
ACCEPTED = [
    *(f"{command} {MISSING} {own} {ENGINE}" for command, own in COMMANDS.items()),
    *(f"generate {MISSING} --prompt hi {flags}" for flags in OTHER_VALUES),
    f"serve --port=0 --served-model-name name {MISSING}",
    f"serve --port=0 --api-key key {MISSING}",
]
OTHERS = ["--version", "--help", "generate -h", "generate --prompt hi --no-such-flag"]


@pytest.fixture(scope="module")
def outcomes(run_lines):
    lines = ACCEPTED + OTHERS
    return dict(zip(lines, run_lines([f"-m glm_jax {line}" for line in lines]).values()))


@pytest.mark.parametrize("line", ACCEPTED, ids=lambda line: line[:60])
def test_line_is_accepted(outcomes, line):
    status, output = outcomes[line]
    assert status == 1 and "no-such-model" in output and "glm-jax: error:" in output, output


def test_version_help_and_a_mistake(outcomes):
    version, overview, flags, mistake = (outcomes[line] for line in OTHERS)
    assert version[0] == 0 and importlib.metadata.version("jaxlib") in version[1]
    assert overview[0] == 0 and all(name.split()[0] in overview[1] for name in COMMANDS)
    assert flags[0] == 0 and "--input-file" in flags[1]
    assert mistake[0] == 2 and "glm-jax: error:" in mistake[1]


@pytest.fixture
def generate(small):
    options = dict(small)
    model = options.pop("model")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return ["generate", str(model), *flags, "--temperature=0", "--max-tokens=24", "--ignore-eos"]


def test_generate_answers_a_prompt_and_a_file(generate, environment):
    question = [{"role": "user", "content": "Hi"}]
    command = [Path(sysconfig.get_path("scripts")) / "glm-jax", *generate, "--prompt", "Hi"]
    streamed = subprocess.check_output(command, env=environment).decode()

    tools = [{"type": "function", "function": {"name": "f"}}]
    sampled = {"temperature": 1, "top_p": 0.9, "top_k": 5, "seed": 1, "max_tokens": 3}
    inputs = [
        {"messages": question},
        {"messages": question, "chat_template_kwargs": {"enable_thinking": False}},
        {"messages": question, "tools": tools},
        {
            "prompt": "[gMASK]<sop><|user|>Hi<|assistant|><think>",
            "stop": list(string.ascii_letters),
        },
        {"prompt": [17, 4, 99], "id": "ignored", "stop": None, **sampled},
    ]
    flags = ["--input-file", "-", "--json", "--logprobs", "--prompt-logprobs"]
    printed = subprocess.check_output(
        [sys.executable, "-m", "glm_jax", *generate, *flags],
        input="\n\n".join(map(json.dumps, inputs)).encode(),
        env=environment,
    )
    replies = [json.loads(line) for line in printed.splitlines()]
    plain, unthinking, with_tools, stopped, short = replies
    assert plain["text"].strip() in streamed and len(plain["token_ids"]) == 24
    lengths = [len(reply["prompt_logprobs"]) for reply in (plain, unthinking, with_tools)]
    assert lengths[0] + 1 == lengths[1] < lengths[2]
    assert (plain["finish_reason"], stopped["finish_reason"]) == ("length", "stop")
    assert stopped["text"] == re.split("[a-zA-Z]", plain["text"])[0]
    assert len(short["token_ids"]) == len(short["prompt_logprobs"]) == 3
    for reply in replies:
        assert reply["cached_tokens"] == 0 and "error" not in reply
        assert len(reply["logprobs"]) == len(reply["token_ids"]) and max(reply["logprobs"]) <= 0
        assert reply["prompt_logprobs"][0] is None and max(reply["prompt_logprobs"][1:]) <= 0
