"""What a tray needs of the runner. CPU devices and a made-up sysfs stand in for it."""

import dataclasses
import json
import types

import jax
import numpy as np
import pytest

from glm_jax import GlmError
from glm_jax._src.core import xla_settings
from glm_jax._src.core.engine_config import GIB, EngineConfig
from glm_jax._src.ops import native
from glm_jax._src.ops.kernels import choose_kernels
from glm_jax._src.runner import exchange, runner
from glm_jax._src.runner.budget import plan_budget
from glm_jax._src.runner.layout import Layout
from glm_jax._src.runner.stage import Stage
from tests.support.checkpoints import KERNEL_SIZES, make_config
from tests.support.runners import lazy_runner


@pytest.fixture
def unloaded(monkeypatch, tmp_path):
    """Starts runners that read no weight. `loads` grows when one tries to."""
    loads = []
    monkeypatch.setattr(Stage, "load", lambda *_: loads.append(True))

    def start(sizes=None, **options):
        config = make_config(**{"num_hidden_layers": 2, **(sizes or {})})
        (tmp_path / "config.json").write_text(json.dumps(config))
        return lazy_runner(tmp_path, load_format="dummy", **options)

    start.loads = loads
    return start


def test_only_the_profiles_xla_column_has_collectives_in_its_graph(unloaded):
    def graph_contents():
        graphs = own.program(own.stages[0], own.buckets[0]).graphs
        return xla_settings.compiler_options("gpu", graphs).get("xla_gpu_enable_command_buffer", "")

    with unloaded() as own:
        for profiles, by_xla in np.ndindex(2, 2):
            own.graphs_hold_collectives = bool(profiles)
            own.reconfigure(disable_custom_all_reduce=bool(by_xla))
            assert ("COLLECTIVES" in graph_contents()) == bool(profiles and by_xla)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs several devices")
def test_gpus_of_one_process_meet_in_a_sum_that_survives_and_changes_nothing(unloaded, monkeypatch):
    def sums_in_a_decode_step():
        return (
            stage.trace_step(own.program(stage, own.buckets[0]))
            .lower()
            .as_text()
            .count("all_reduce")
        )

    with unloaded(tensor_parallel_size=4) as own:
        (stage,) = own.stages
        assert sums_in_a_decode_step() == 0
        monkeypatch.setattr(exchange, "_WAITS_ON_DEVICE", "cpu")
        assert sums_in_a_decode_step() == 1
        assert "all-reduce" in stage.compiled_scorer().as_text()
        meet = jax.shard_map(
            lambda x: exchange.after_meeting(x, stage.execution.workspace),
            mesh=stage.mesh,
            in_specs=jax.P(),
            out_specs=jax.P(),
        )
        assert jax.jit(meet)(np.arange(-1, 3)).tolist() == [-1, 0, 1, 2]


@pytest.mark.parametrize("exists", [True, False])
def test_xlas_kernel_between_processes_is_turned_off_where_it_exists(monkeypatch, exists):
    assert xla_settings._xla_knows("xla_gpu_autotune_level")
    assert not xla_settings._xla_knows("xla_gpu_autotune_lev")
    monkeypatch.setattr(xla_settings, "_xla_knows", lambda _: exists)
    monkeypatch.setenv("XLA_FLAGS", "")
    xla_settings.set_xla_flags(between_processes=True)
    flags = xla_settings.os.environ["XLA_FLAGS"]
    assert ("--xla_gpu_unsupported_use_cross_host_one_shot_kernel=" in flags.split()) == exists


def test_offload_into_what_is_really_the_gpus_memory_is_refused_before_loading(tray, unloaded):
    with pytest.raises(GlmError, match=r"1200\.0 GiB on a host that has 960\.0 GiB"):
        unloaded(kv_offloading_size=1200).__enter__()
    assert not unloaded.loads


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"n_routed_experts": 384}, "picks 2 of 384"),
        ({"n_routed_experts": 16, "num_experts_per_tok": 10}, "picks 10 of 16"),
        ({"intermediate_size": 96}, "intermediate_size in multiples of 64"),
        ({"num_attention_heads": 2, "v_head_dim": 8}, "v_head_dim in multiples of 64"),
    ],
)
def test_sizes_that_the_kernels_refuse_stop_a_gpu_before_loading(
    unloaded, monkeypatch, sizes, message
):
    monkeypatch.setattr(native, "has_cuda", lambda: True)
    monkeypatch.setattr(runner, "choose_kernels", lambda *given: choose_kernels(*given[:3], "gpu"))
    with pytest.raises(GlmError, match=message):
        unloaded(KERNEL_SIZES | sizes, dtype="bfloat16").__enter__()
    assert not unloaded.loads


def test_the_staging_of_offload_hides_no_step_that_needs_too_much(caplog):
    config = EngineConfig(load_format="dummy")
    layout = Layout.settle(config)
    plain = plan_budget(config, layout, 80 * GIB)
    budget = plan_budget(dataclasses.replace(config, kv_offloading_size=1), layout, 80 * GIB)
    for needed in (plain.work, plain.work + 1):
        memory = types.SimpleNamespace(temp_size_in_bytes=needed)
        compiled = types.SimpleNamespace(memory_analysis=lambda memory=memory: memory)
        runner.Runner._check_temporaries(types.SimpleNamespace(budget=budget), compiled)
        assert ("working memory" in caplog.text) == (needed > plain.work)
