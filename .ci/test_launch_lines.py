"""The published `vllm serve` lines, word for word, on a small checkpoint with 8 heads.

Each compiles its steps for eight devices, which is too slow for the test suite.
"""

import shlex
import sys

import httpx
import pytest
from serving.process import running_server

from tests.cli.test_vllm_flags import PUBLISHED
from tests.support.checkpoints import make_checkpoint


@pytest.mark.parametrize(
    ("name", "served", "drafts"),
    [("nvidia", "glm-5.2-nvfp4", 3), ("recipe", "glm-5.2-fp8", 5), ("inferencex", None, 3)],
)
def test_published_line_starts_and_answers(tmp_path, name, served, drafts):
    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 16384}
    model = str(make_checkpoint(tmp_path / "model", mtp=True, **sizes))
    command = [sys.executable, "-m", "glm_jax", "serve", model, *shlex.split(PUBLISHED[name])]
    with (
        running_server(command, tmp_path / "log") as server,
        httpx.Client(base_url=server.url, timeout=300, trust_env=False) as http,
    ):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
        reply = http.post("/v1/chat/completions", json=body | {"ignore_eos": True}).json()
        metrics = http.get("/metrics").text
    assert (reply["model"], reply["usage"]["completion_tokens"]) == (served or model, 4)
    assert metrics.count("accepted_tokens_per_pos_total{") == drafts
    assert 'cache_dtype="fp8"' in metrics
    log = (tmp_path / "log").read_bytes().decode()
    assert log.count("--tool-call-parser glm47 changes nothing") == 1
    assert "Loading weights" in log and "\r" not in log
