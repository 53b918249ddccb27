import json
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from glm_jax._src.bench import forward, prefill
from glm_jax._src.bench.floor import step_bytes
from glm_jax._src.bench.workload import Workload
from glm_jax._src.engine_config import EngineConfig
from glm_jax._src.errors import EngineError
from glm_jax._src.runner.layout import Layout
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
    assert list(row) == ["requests", "context", "ms", "floor_ms", "distinct_experts"]
    assert (row["requests"], row["context"]) == (1, 192)
    # Four tokens pick two of eight experts each: 5.5 distinct ones on average.
    assert 4 < row["distinct_experts"] < 7

    prefill.run(config, processes=False, json_path=path, tokens=100, context=64)
    (row,) = json.loads(path.read_text())["rows"]
    assert (row["tokens"], row["context"]) == (100, 64)


def test_a_step_that_gives_nan_is_not_timed(folder):
    with lazy_runner(folder, **OPTIONS) as runner:
        workload = Workload(runner, 1, 100)
        (stage,) = runner.stages
        stage.caches = jax.tree.map(lambda pages: pages * jnp.nan, stage.caches)
        with pytest.raises(EngineError, match="not finite"):
            workload.time_forward(1)


def test_the_floor_counts_the_bytes_of_the_published_model():
    model = Path(__file__).parents[2] / "scripts" / "glm-5.2-nvfp4"
    layout = Layout.settle(EngineConfig(str(model), 4, load_format="dummy"))
    parts = step_bytes(layout, 3, 25_000, distinct_experts=81.1)
    # One NVFP4 expert is 21,233,688 bytes on disk.
    assert parts["routed experts"] == pytest.approx(75 * 81.1 * 21_233_688 / 4, rel=1e-3)
    assert sum(parts.values()) == pytest.approx(44.0e9, rel=0.005)
