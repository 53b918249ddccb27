import dataclasses
import json
import subprocess
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import EngineError
from glm_jax._src.runner.layout import Layout
from glm_jax._src.tools.bench import forward, prefill, timing, workload
from glm_jax._src.tools.bench.floor import step_bytes
from glm_jax._src.tools.bench.tracing import Launch, time_by_kernel
from tests.support.checkpoints import make_checkpoint
from tests.support.runners import lazy_runner

OPTIONS = {
    "load_format": "dummy",
    "tensor_parallel_size": 4,
    "single_rank": True,
    "max_num_seqs": 1,
    "max_num_batched_tokens": 64,
    "max_model_len": 704,
    "dtype": "float32",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), "modelopt-nvfp4", num_hidden_layers=2)


def test_both_benchmarks_report_what_they_really_ran(folder, tmp_path):
    config, path = EngineConfig(model=str(folder), **OPTIONS), tmp_path / "report.json"
    forward.run(config, processes=False, json_path=path)
    report = json.loads(path.read_text())
    (row,) = report["rows"]
    assert (report["device"], report["single_rank"]) == ("cpu", True)
    columns = "requests context ms gpu_ms launch_ms arguments floor_ms distinct_experts"
    assert list(row) == columns.split()
    assert row["gpu_ms"] is None and row["launch_ms"] > 0 and 20 < row["arguments"] <= 64
    assert (row["requests"], row["context"]) == (1, 192)
    # Four tokens pick two of eight experts each: 5.5 distinct ones on average.
    assert 4 < row["distinct_experts"] < 7

    config = dataclasses.replace(config, max_num_batched_tokens=160)
    prefill.run(config, processes=False, json_path=path, tokens=100, context=64)
    (row,) = json.loads(path.read_text())["rows"]
    assert (row["tokens"], row["context"]) == (100, 64)
    assert row["sent_gib"] > 0


def test_every_page_gets_its_own_random_data(folder, monkeypatch):
    monkeypatch.setattr(workload, "_PAGES_PER_FILL", 5)
    with lazy_runner(folder, **OPTIONS) as runner:
        workload.fill_caches(runner)
        pages = [page for layer in np.asarray(runner.stages[0].cache.latents) for page in layer]
    assert len({page.tobytes() for page in pages}) == len(pages) == 88
    assert all(page.any() for page in pages)


def test_a_step_that_gives_nan_is_not_timed(folder):
    with lazy_runner(folder, **OPTIONS) as runner:
        poisoned = workload.Workload(runner, 1, 100)
        (stage,) = runner.stages
        stage.cache = jax.tree.map(lambda pages: pages * jnp.nan, stage.cache)
        with pytest.raises(EngineError, match="not finite"):
            poisoned.time_forward(1)


def test_taking_turns_finds_a_small_gain_under_a_swinging_clock(monkeypatch):
    costs, steps, now = {"fast": 0.995, "slow": 1.0, "slowest": 1.5}, 0, 0.0

    def finish(name):
        nonlocal steps, now
        steps += 1
        now += costs[name] * (1 + 0.05 * np.sin(steps / 8)) + 100 * (steps < 4)

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: now))
    times = timing.time_in_turns(list(costs), str, finish, rounds=20, turns=16)
    assert {len(rounds) for rounds in times.values()} == {20}
    assert {name: np.mean(each) for name, each in times.items()} == pytest.approx(costs, rel=0.001)


def test_the_floor_counts_the_bytes_of_the_published_model():
    model = Path(__file__).parents[2] / "scripts" / "glm-5.2-nvfp4"
    layout = Layout.settle(EngineConfig(str(model), 4, load_format="dummy"))
    parts = step_bytes(layout, 3, 25_000, distinct_experts=81.1)
    # One NVFP4 expert is 21,233,688 bytes on disk.
    assert parts["routed experts"] == pytest.approx(75 * 81.1 * 21_233_688 / 4, rel=1e-3)
    assert sum(parts.values()) == pytest.approx(44.0e9, rel=0.005)


def test_overlapping_kernels_are_charged_once_and_the_hosts_pauses_not_at_all():
    router = "glm::moe::(anonymous namespace)::RouterKernel(glm::moe::Problem)"
    decode = "void glm::moe::(anonymous namespace)::DecodeKernel<glm::moe::Nvfp4>(glm::moe::Args)"
    step = [("loop_fusion", 100, 1), (router, 102, 4), (decode, 103, 50)]
    kernels = [Launch(name, at + 1000 * n, us) for n in range(2) for name, at, us in step]
    rows = [(row["kernel"], row["launches"], row["ms"]) for row in time_by_kernel(kernels, 2)]
    assert rows == [
        ("DecodeKernel", 1, 0.047),
        ("RouterKernel", 1, 0.005),
        ("XLA and cuBLAS", 1, 0.001),
    ]


@pytest.mark.gpu
def test_a_step_of_four_real_ranks_is_one_cuda_graph(tmp_path):
    flags = ["-tp", "4", "--share-gpu", "--max-num-seqs", "1", "--max-model-len", "1024", "--json"]
    command = [sys.executable, "-m", "glm_jax", "bench", "forward", *flags, tmp_path / "out.json"]
    subprocess.run(command, check=True, timeout=300)
    (profile,) = json.loads((tmp_path / "out.json").read_text())["profiles"]
    assert (profile["graphs"], profile["iteration"]["graphs"]) == (1, 1)
    assert (profile["graph_updates"], profile["iteration"]["graph_updates"]) == (0, 0)
    assert "AllGatherKernel" in {row["kernel"] for row in profile["kernels"]}


def test_the_tails_own_programs_find_the_products_sources(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    from tail import programs

    assert programs.program_path("stress", tmp_path, "sm_90").name.startswith("stress-")
    assert all(source.is_file() for source in programs._PRODUCT)
