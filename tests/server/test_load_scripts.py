import asyncio
import os
import subprocess

import bench_http
import pytest
import soak_server

from glm_jax._src.cli import flags
from glm_jax._src.cli.main import build_parser
from glm_jax._src.server.completions.encoder import _ChoicesEncoder
from glm_jax._src.server.limiter import Ticket
from tests.support.chat_files import REPOSITORY


def soak(server, monkeypatch, seconds):
    # This process is also the client, and is still warming up.
    monkeypatch.setattr(soak_server, "MAX_MEMORY_GROWTH", 1)
    return asyncio.run(soak_server.soak(server.url, seconds, 64))


def test_short_soak_loses_no_reply_and_no_page(start_server, monkeypatch):
    result = soak(start_server(max_num_seqs=16), monkeypatch, 2)
    assert not result["faults"]
    assert set(result["requests"]) == {"send_good", "send_bad", "abandon"}


def test_soak_notices_lost_tokens_and_leaks(start_server, monkeypatch):
    whole = _ChoicesEncoder._choice
    monkeypatch.setattr(_ChoicesEncoder, "_choice", lambda *args: whole(*args) | {"token_ids": []})
    monkeypatch.setattr(Ticket, "release", lambda ticket: None)
    monkeypatch.setattr(soak_server, "SETTLE_SECONDS", 0.1)
    faults = " ".join(soak(start_server(max_num_seqs=16), monkeypatch, 0.3)["faults"])
    assert "Asked for" in faults and "open_sequences ends at" in faults


def test_http_benchmark_gets_the_same_replies_both_ways(server, monkeypatch):
    server.script("abcdefghij" * 10)
    monkeypatch.setattr(server.runner, "step_seconds", 0.01)
    [row] = bench_http.measure(
        server.engine, concurrency=[2], context=300, reply_tokens=100, rounds=1
    )
    assert row["share_of_equal_replies"] == 1
    assert row["engine_ms_per_token"] > 0 and row["http_ms_per_token"] > 0


def test_time_per_token_counts_only_while_all_requests_decode():
    early = bench_http.Stream([(0, 1), (9, 4), (10, 6), (11, 8)])
    late = bench_http.Stream([(9, 1), (10, 3), (11, 5), (30, 8)])
    assert bench_http.milliseconds_per_token([early, late], 8) == pytest.approx(500)


def test_tray_recipe_is_a_valid_command_whose_flags_can_be_overridden(tmp_path):
    (tmp_path / "glm-jax").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "glm-jax").chmod(0o755)
    words = subprocess.check_output(
        [REPOSITORY / "scripts/serve.sh", "my model", "--max-num-seqs", "8"],
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        text=True,
    )
    config = flags.engine_config(build_parser().parse_args(words.splitlines()))
    assert (config.model, config.max_num_seqs, config.kv_cache_dtype) == ("my model", 8, "fp8")
    assert (config.tensor_parallel_size, config.num_speculative_tokens) == (4, 3)
    assert config.kv_offloading_size > 0
