import dataclasses
import gzip
import json
import re

import jax
import pytest

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError
from glm_jax._src.tools.profile import profile
from tests.support.checkpoints import KERNEL_SIZES, make_checkpoint

ON_GPU = jax.default_backend() == "gpu"
CONFIG = EngineConfig(
    tensor_parallel_size=2, single_rank=ON_GPU, max_model_len=640, kv_cache_tokens=640
)
WHOLE_TAIL = "finalize + shared add + all-reduce + norm"


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    sizes = {"num_hidden_layers": 2, "first_k_dense_replace": 0} | (KERNEL_SIZES if ON_GPU else {})
    model = make_checkpoint(tmp_path_factory.mktemp("model"), **sizes)
    config = dataclasses.replace(CONFIG, model=str(model))
    profile.run(config, processes=False, output=folder, context=128)
    return folder


@pytest.fixture(scope="module")
def variants(output):
    (row,) = json.loads((output / "profile.json").read_text())["rows"]
    return row["variants"]


def test_the_traced_tail_is_one_kernel_only_when_fused(variants):
    fused, unfused, xla = (variants[name]["trace"] for name in ("fused", "unfused", "xla"))
    assert fused["kernels_per_tail"] == 1
    assert list(fused["stage_us_per_layer"]) == [WHOLE_TAIL]
    assert unfused["kernels_per_tail"] >= 2
    assert list(unfused["stage_us_per_layer"]) == ["finalize", "shared add + all-reduce + norm"]
    if ON_GPU:
        assert fused["kernels_per_layer"] < unfused["kernels_per_layer"]
    else:
        assert {"all-reduce", "norm"} <= xla["stage_us_per_layer"].keys()


def test_the_variants_compute_the_same_step(variants):
    assert variants["fused"]["same_tokens"] >= 0.8


def test_each_variant_leaves_traces_that_viewers_open(output, variants):
    for variant in variants.values():
        (session,) = (output / variant["trace_folder"]).glob("plugins/profile/*")
        assert list(session.glob("*.xplane.pb"))
        events = json.loads(gzip.decompress((session / "perfetto_trace.json.gz").read_bytes()))
        names = {event.get("name") for event in events["traceEvents"]}
        assert variant["trace"]["timeline"][-1]["name"] in names


def test_the_page_shows_the_figures_and_loads_nothing(output, variants):
    page = (output / "profile.html").read_text()
    assert not re.search(r"src=|href=|url\(|@import", page)
    for variant in variants.values():
        assert f"<td>{variant['step_ms']['mean']:.3f} ± " in page
        assert f"{variant['trace']['kernels_per_layer']} kernels" in page
    assert ("no link was crossed" if ON_GPU else "ran on CPU") in page


def test_an_unusable_folder_is_refused_before_loading(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="cannot make the folder"):
        profile.run(CONFIG, processes=False, output=tmp_path / "file" / "profile")
