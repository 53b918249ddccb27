"""The settings that jax starts with, and the grid of devices in one process."""

import os

import jax
import numpy as np
import pytest

from glm_jax._src import distributed
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError
from glm_jax._src.core.xla_settings import compiler_options
from glm_jax._src.distributed import devices


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
    monkeypatch.setattr(os, "environ", kept)
    return kept


def grid_of(mesh=None, **settings):
    return distributed.start(
        EngineConfig(**settings), mesh=mesh, make_runner=lambda _, grid: grid
    ).runner


def test_the_users_xla_flags_win_and_ours_are_not_added_twice(environment):
    environment["XLA_FLAGS"] = "--xla_gpu_autotune_level=4"
    distributed.prepare_jax(EngineConfig())
    distributed.prepare_jax(EngineConfig())
    flags = environment["XLA_FLAGS"].split()
    assert [flag for flag in flags if "autotune_level" in flag] == ["--xla_gpu_autotune_level=4"]
    assert flags.count("--xla_gpu_enable_triton_gemm=false") == 1
    options = compiler_options("gpu")
    assert "xla_gpu_autotune_level" not in options
    assert options["xla_gpu_enable_triton_gemm"] is False
    assert "COLLECTIVES" not in f"{flags} {options}"


def test_ranks_that_share_a_gpu_share_its_memory_budget(environment):
    distributed.prepare_jax(
        EngineConfig(tensor_parallel_size=4, share_gpu=True, gpu_memory_utilization=0.8)
    )
    assert float(environment["XLA_PYTHON_CLIENT_MEM_FRACTION"]) == 0.2
    assert environment["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_the_memory_fraction_is_never_set_under_both_names_which_jax_refuses(environment):
    environment["XLA_CLIENT_MEM_FRACTION"] = "0.5"
    distributed.prepare_jax(EngineConfig())
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" not in environment


def test_too_few_gpus_is_refused_with_the_flags_that_help():
    with pytest.raises(ConfigError, match=r"need 4 GPUs, and it has 1; --share-gpu"):
        devices.require_gpus(EngineConfig(tensor_parallel_size=4), 1)
    devices.require_gpus(EngineConfig(tensor_parallel_size=4, share_gpu=True), 1)
    devices.require_gpus(EngineConfig(tensor_parallel_size=4, nnodes=2), 2)


def test_a_single_rank_takes_one_device_and_no_process():
    config = EngineConfig(tensor_parallel_size=4, single_rank=True)
    assert distributed.start(config, processes=True, make_runner=lambda _, g: g).runner.shape == (
        1,
        1,
    )


def test_a_callers_mesh_keeps_its_order_and_must_have_the_right_size():
    chosen = np.array(jax.devices("cpu")[5:1:-1])
    mesh = jax.sharding.Mesh(chosen, ("mine",))
    grid = grid_of(mesh, tensor_parallel_size=2, pipeline_parallel_size=2)
    assert grid.tolist() == chosen.reshape(2, 2).tolist()
    with pytest.raises(ConfigError, match="must hold 2 device"):
        grid_of(mesh, tensor_parallel_size=2)


def test_hosts_that_do_not_divide_the_ranks_are_refused_before_any_waiting():
    with pytest.raises(ConfigError, match="--nnodes 3 does not divide the 4 rank"):
        grid_of(tensor_parallel_size=4, nnodes=3)
