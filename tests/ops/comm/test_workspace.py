"""Set-up, failure and closing of a workspace: on virtual CPU devices, and between CPU processes."""

import os
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax import (
    GlmError,
    Workspace,
    WorkspaceUnavailable,
    fused_allreduce_rms_norm,
    max_deferred_tokens,
)
from glm_jax._src.ops.comm import workspace as workspace_module
from tests.support import exchange_scenarios as scenarios
from tests.support.exchange import cpu_mesh, local, per_rank, place, random_case, tail
from tests.support.rank_processes import assert_killing_rank_2_ends_the_rest, assert_ranks_pass


@pytest.mark.parametrize(
    "scenario",
    [
        scenarios.two_workspaces_keep_devices_and_each_other_apart,
        scenarios.a_rank_that_starts_late_is_waited_for,
        scenarios.a_skipped_call_is_reported_by_name_and_poisons_all_later_ones,
        scenarios.a_rank_that_skips_a_call_and_runs_ahead_gets_the_blame,
    ],
)
def test_four_ranks(scenario):
    scenario(cpu_mesh(4))


def test_processes_exchange_through_shared_memory():
    chosen = [
        scenarios.routes_out_of_range_are_ignored,
        scenarios.all_gather_keeps_every_bit,
        scenarios.a_rank_that_starts_late_is_waited_for,
    ]
    assert_ranks_pass(2, "cpu", chosen)


def test_killing_one_of_four_processes_ends_the_rest():
    assert_killing_rank_2_ends_the_rest("cpu")


def test_nothing_defers_without_a_workspace():
    with Workspace(cpu_mesh(1), "tp", 64) as workspace:
        assert (max_deferred_tokens(workspace), max_deferred_tokens(None)) == (128, 0)


@pytest.mark.parametrize(
    ("ranks", "hidden", "message"), [(3, 64, "not 3"), (2, 96, "not 96"), (2, 32768, "not 32768")]
)
def test_an_unsupported_shape_makes_the_workspace_unavailable(ranks, hidden, message):
    with pytest.raises(WorkspaceUnavailable, match=message):
        Workspace(cpu_mesh(ranks), "tp", hidden)


def own_segments():
    return list(Path("/dev/shm").glob(f"glm-jax-{os.getpid()}-*"))


def test_peers_on_another_host_make_it_unavailable_and_nothing_leaks(monkeypatch):
    hosts = iter(["here", "there"])
    monkeypatch.setattr(workspace_module, "_host_id", lambda: next(hosts))
    with pytest.raises(WorkspaceUnavailable, match="another host"):
        Workspace(cpu_mesh(2), "tp", 64)
    assert not own_segments()


def test_a_crash_cannot_leave_shared_memory_behind():
    with Workspace(cpu_mesh(2), "tp", 64):
        assert not own_segments()


def test_the_program_holds_no_address_so_the_compile_cache_hits(monkeypatch):
    mesh = cpu_mesh(2)
    case = place(mesh, random_case(2, 1, 64))

    def program_of_a_fresh_run():
        monkeypatch.setattr(workspace_module, "_next_id", 1 << 40)
        with Workspace(mesh, "tp", 64) as workspace:
            return tail(mesh, workspace).lower(case).as_text()

    assert program_of_a_fresh_run() == program_of_a_fresh_run()


def test_closing_ends_a_waiting_call_and_refuses_later_ones():
    mesh = cpu_mesh(2)
    workspace = Workspace(mesh, "tp", 64, timeout=3600)

    def call_if(wanted, x):
        def call():
            return fused_allreduce_rms_norm(x, x, jnp.ones(64), workspace=workspace)[0]

        return jax.lax.cond(wanted, call, lambda: x)

    arguments = place(mesh, (np.array([True, False]), np.ones((2, 1, 64), np.float32)))
    compiled = per_rank(mesh, call_if).lower(*arguments).compile()
    threading.Timer(1, workspace.close).start()
    assert np.isnan(local(compiled(*arguments))[0]).all()
    with pytest.raises(GlmError, match="closed"):
        workspace.check()
    with pytest.raises(jax.errors.JaxRuntimeError, match="closed"):
        local(compiled(*arguments))
