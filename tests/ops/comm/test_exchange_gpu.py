"""The CUDA exchange: on one device, and between processes that take turns on one GPU.

scripts/stress_tail.py covers ranks that truly run at the same time.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax import Workspace, fused_allreduce_rms_norm
from tests.support import exchange_scenarios as scenarios
from tests.support.exchange import bits, check_case, local, place, random_case, tail, tp_mesh
from tests.support.rank_processes import assert_killing_rank_2_ends_the_rest, assert_ranks_pass

pytestmark = pytest.mark.gpu

STEPS = [scenarios.unfinalized_output_equals_the_steps_done_one_by_one]
VALUES = [
    scenarios.every_type_width_and_top_k_is_right,
    scenarios.routes_out_of_range_are_ignored,
    scenarios.awkward_bit_patterns_neither_hang_nor_spoil_the_next_call,
    scenarios.routed_scale_applies_once_and_not_to_the_shared_expert,
    scenarios.ranks_sum_in_float32,
    scenarios.all_gather_keeps_every_bit,
]
ORDER = [
    scenarios.two_workspaces_keep_devices_and_each_other_apart,
    scenarios.the_next_kernel_reads_finished_output,
    scenarios.ranks_stay_in_step_as_sizes_and_paths_alternate,
]
LATENESS = [
    scenarios.a_rank_that_starts_late_is_waited_for,
    scenarios.a_skipped_call_is_reported_by_name_and_poisons_all_later_ones,
    scenarios.a_rank_that_skips_a_call_and_runs_ahead_gets_the_blame,
]


@pytest.mark.parametrize("scenario", STEPS + VALUES + ORDER)
def test_one_rank(scenario):
    scenario(tp_mesh(1))


@pytest.mark.parametrize(
    ("ranks", "chosen"),
    [(2, STEPS), (4, STEPS), (4, VALUES), (4, ORDER), (4, LATENESS)],
    ids=["steps-2", "steps-4", "values-4", "order-4", "lateness-4"],
)
def test_processes_that_share_the_gpu(ranks, chosen):
    assert_ranks_pass(ranks, "gpu", chosen)


def test_killing_one_of_four_processes_ends_the_rest():
    assert_killing_rank_2_ends_the_rest("gpu")


@pytest.mark.parametrize("ranks", [2, 4])
def test_one_process_reaches_its_gpus_by_peer_access(ranks):
    if jax.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    for scenario in STEPS + VALUES + ORDER + LATENESS:
        scenario(tp_mesh(ranks))


@pytest.mark.parametrize(("ranks", "calls"), [(2, 100), (4, 10_000), (8, 100)])
def test_a_looped_back_rank_stays_in_step(ranks, calls):
    scenarios.ranks_stay_in_step_as_sizes_and_paths_alternate(tp_mesh(1), calls, ranks)


def test_a_row_has_the_same_bits_in_every_batch_size():
    """The batch size decides how many blocks share a row."""
    mesh, whole = tp_mesh(1), random_case(1, 128, 6144)
    with Workspace(mesh, "tp", 6144) as workspace:
        expected = check_case(mesh, workspace, whole)
        for tokens in (1, 20, 40, 64):
            part = jax.tree.map(lambda array: array, whole)
            for name in ("route_weights", "routes", "shared", "residual"):
                setattr(part, name, getattr(whole, name)[:, :tokens])
            results = local(tail(mesh, workspace)(place(mesh, part)))
            for actual, wanted in zip(results, expected, strict=True):
                assert (bits(actual) == bits(wanted[:, :tokens])).all()


def test_a_graph_replayed_after_closing_touches_no_freed_memory():
    workspace = Workspace(tp_mesh(1), "tp", 256, loopback_ranks=4)

    @jax.jit
    def chain(x):
        for _ in range(8):
            x, _ = fused_allreduce_rms_norm(x, x, jnp.ones(256), workspace=workspace)
        return x

    x = jnp.ones((4, 256))
    for _ in range(4):
        assert np.isfinite(chain(x)).all()
    workspace.close()
    # XLA either replays the graph or calls the handler again.
    try:
        assert np.isnan(chain(x)).all()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        assert "is closed" in str(error)
    assert (x + 1).sum() == 2 * x.size
