"""`glm-jax generate` from end to end, in one process and as two hosts."""

import json

import numpy as np
import pytest

from tests.support.checkpoints import make_checkpoint, make_prompt
from tests.support.jobs import Host, free_port

GENERATE = ("-m", "glm_jax", "generate")
# One small bucket of each kind, so that little is compiled.
SMALL = ("-tp", 2, "--dtype", "float32", "--max-num-seqs", 1, "--max-num-batched-tokens", 16)
GREEDY = ("--temperature", 0, "--ignore-eos")
LONG = make_prompt(70)
LINES = [
    {"prompt": LONG},
    {"prompt": "raw text", "max_tokens": 2},
    {"messages": [{"role": "user", "content": "Hi"}]},
    {"prompt": LONG},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def batch(model):
    path = model / "in.jsonl"
    path.write_bytes(("\ufeff" + "\r\n\r\n".join(map(json.dumps, LINES))).encode())
    return (model, *SMALL, *GREEDY, "--input-file", path, "--max-tokens", 6, "--json", "--logprobs")


@pytest.fixture(scope="module")
def records(model, batch):
    with Host(model, "one", *GENERATE, *batch, "--prompt-logprobs") as host:
        assert host.finish() == 0, host.stderr
        return [json.loads(line) for line in host.stdout.splitlines()]


def two_hosts(folder, *arguments):
    cluster = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    return [
        Host(folder, f"host{rank}", *GENERATE, *arguments, *cluster, "--node-rank", rank)
        for rank in range(2)
    ]


def test_standard_output_holds_one_whole_record_for_each_input_in_order(records):
    assert [len(record["token_ids"]) for record in records] == [6, 2, 6, 6]
    assert len(records[0]["prompt_logprobs"]) == len(LONG)
    assert records[0]["token_ids"] == records[3]["token_ids"]
    for record in records:
        assert isinstance(record["text"], str)
        assert record["finish_reason"] == "length"
        assert len(record["logprobs"]) == len(record["token_ids"])
        assert record["prompt_logprobs"][0] is None
        assert all(value < 0 for value in record["logprobs"] + record["prompt_logprobs"][1:])


def test_two_hosts_generate_the_tokens_of_one(tmp_path, batch, records):
    first, second = two_hosts(tmp_path, *batch)
    with first, second:
        assert (first.finish(), second.finish()) == (0, 0), first.stderr + second.stderr
    assert second.stdout == ""
    theirs = [json.loads(line) for line in first.stdout.splitlines()]
    for ours, record in zip(records, theirs, strict=True):
        assert record["token_ids"] == ours["token_ids"]
        np.testing.assert_allclose(record["logprobs"], ours["logprobs"], atol=1e-4)
    assert [record["cached_tokens"] for record in theirs] == [0, 0, 0, 64]


def test_a_host_killed_in_mid_reply_ends_the_other_with_its_name(tmp_path, model):
    endless = ("--prompt", "Hi", "--max-tokens", 10**6)
    first, second = two_hosts(tmp_path, model, *SMALL, *GREEDY, *endless)
    with first, second:
        first.wait_until(lambda: first.stdout.removeprefix("<think>"))
        second.process.kill()
        assert first.finish(30) == 1
    assert first.errors == ["rank 1 on host 1 died or cannot be reached"]
