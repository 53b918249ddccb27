"""The fused call and its fallback, on virtual CPU devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from glm_jax import (
    GlmError,
    MoEOutput,
    UnfinalizedMoEOutput,
    Workspace,
    fused_allreduce_rms_norm,
)
from glm_jax._src.ops.comm import allreduce_norm
from tests.support import exchange_scenarios as scenarios
from tests.support.exchange import (
    SCALE,
    assert_close,
    check_case,
    cpu_mesh,
    local,
    one_by_one,
    per_rank,
    place,
    random_case,
    tail,
)

ROWS = np.ones((2, 64), np.float32)


@pytest.fixture(scope="module")
def workspace():
    with Workspace(cpu_mesh(4), "tp", 64) as workspace:
        yield workspace


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_unfinalized_output_equals_the_steps_done_one_by_one(ranks):
    scenarios.unfinalized_output_equals_the_steps_done_one_by_one(cpu_mesh(ranks))


@pytest.mark.parametrize(
    "scenario",
    [
        scenarios.every_type_width_and_top_k_is_right,
        scenarios.routes_out_of_range_are_ignored,
        scenarios.awkward_bit_patterns_neither_hang_nor_spoil_the_next_call,
        scenarios.routed_scale_applies_once_and_not_to_the_shared_expert,
        scenarios.ranks_sum_in_float32,
        scenarios.all_gather_keeps_every_bit,
        scenarios.the_next_kernel_reads_finished_output,
    ],
)
def test_four_ranks(scenario):
    scenario(cpu_mesh(4))


def test_eight_ranks_do_not_exhaust_the_thread_pool():
    with Workspace(cpu_mesh(8), "tp", 64) as workspace:
        check_case(workspace.mesh, workspace, random_case(8, 3, 64))


def test_ten_thousand_calls_stay_in_step_as_sizes_and_paths_alternate():
    scenarios.ranks_stay_in_step_as_sizes_and_paths_alternate(cpu_mesh(4), calls=10_000)


def test_a_looped_back_rank_hears_itself_from_every_peer():
    scenarios.ranks_stay_in_step_as_sizes_and_paths_alternate(cpu_mesh(1), loopback_ranks=4)


@pytest.mark.parametrize("fused", [True, False])
def test_every_form_of_partial_means_the_same(workspace, fused):
    def forms(case):
        routed = case.partial().routed
        prescaled = UnfinalizedMoEOutput(case.rows, SCALE * case.route_weights, case.routes)
        partials = [
            (case.partial().finalize(), case.residual),
            (MoEOutput(routed.finalize(), case.shared, SCALE), case.residual),
            (prescaled, case.residual + jax.lax.psum(case.shared, "tp")),
        ]
        options = {"axis_name": "tp", "workspace": workspace if fused else None}
        return [fused_allreduce_rms_norm(*pair, case.norm_weight, **options) for pair in partials]

    case = random_case(4, 5, 64, jnp.float32)
    for results in local(per_rank(workspace.mesh, forms)(place(workspace.mesh, case))):
        for actual, expected in zip(results, one_by_one(case), strict=True):
            assert_close(actual, expected)


def test_independent_calls_are_kept_ordered_and_per_rank_even_when_unused(workspace):
    def three_calls(*partials):
        results = [
            fused_allreduce_rms_norm(x, jnp.ones_like(x), jnp.ones(64), workspace=workspace)[1]
            for x in partials
        ]
        return results[:2]

    mapped = jax.shard_map(three_calls, mesh=workspace.mesh, in_specs=P("tp"), out_specs=P())
    partials = [np.ones((4 * tokens, 64), np.float32) for tokens in (5, 2, 3)]
    compiled = jax.jit(mapped).lower(*partials).compile()
    calls = [
        line for line in compiled.as_text().splitlines() if allreduce_norm.TARGET + '"' in line
    ]
    assert [int(re.search(r"f32\[(\d+),64\]", call)[1]) for call in calls] == [5, 2, 3]
    # Each also takes the result of the one before, so no scheduler can swap them.
    assert "f32[5,64]" in calls[1] and "f32[2,64]" in calls[2]
    assert "all-gather" not in compiled.as_text()
    assert all((result == 5).all() for result in compiled(*partials))


def test_the_program_does_not_depend_on_whether_an_inner_jit_was_traced_before(workspace):
    def call(x):
        return fused_allreduce_rms_norm(x, x, jnp.ones(64), workspace=workspace)[0]

    inner = jax.jit(call)

    def program():
        outer = per_rank(workspace.mesh, lambda x: call(inner(call(x))))
        return outer.lower(np.ones((4, 2, 64), np.float32)).as_text()

    assert program() == program()


def test_the_call_adds_no_effect_which_would_cost_the_fast_dispatch(workspace):
    assert not tail(workspace.mesh, workspace).trace(random_case(4, 1, 64)).jaxpr.effects


def test_it_runs_without_jit(workspace):
    def residual(x, workspace):
        return fused_allreduce_rms_norm(x, ROWS, ROWS[0], workspace=workspace)[1]

    mapped = jax.shard_map(
        lambda x: residual(x, workspace), mesh=workspace.mesh, in_specs=P("tp"), out_specs=P()
    )
    assert (mapped(np.tile(ROWS, (4, 1))) == 5).all()
    with Workspace(cpu_mesh(1), "tp", 64) as alone, jax.default_device(jax.devices("cpu")[0]):
        assert (residual(ROWS, alone) == 2).all()


def test_deferred_rows_are_dead_once_the_call_has_read_them(workspace):
    rows, routes = 4096, np.arange(32, dtype=np.int32).reshape(4, 8)

    def peak_bytes(layers):
        def model(x):
            residual = x
            for _ in range(layers):
                routed = UnfinalizedMoEOutput(jnp.tile(x, (rows // 4, 1)), jnp.ones((4, 8)), routes)
                x, residual = fused_allreduce_rms_norm(
                    MoEOutput(routed), residual, jnp.ones(64), workspace=workspace
                )
            return x

        compiled = per_rank(workspace.mesh, model).lower(np.ones((4, 4, 64), np.float32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert rows * 64 * 4 <= peak_bytes(6) < 1.5 * rows * 64 * 4


def test_groups_along_another_axis_stay_apart():
    mesh = Mesh(cpu_mesh(8).devices.reshape(4, 2), ("tp", "replica"))
    x = np.arange(8, dtype=np.float32)[:, None] * np.ones(64, np.float32)
    with Workspace(mesh, "tp", 64) as workspace:
        mapped = jax.shard_map(
            lambda x: fused_allreduce_rms_norm(
                x, jnp.zeros((1, 64)), jnp.ones(64), workspace=workspace
            )[1],
            mesh=mesh,
            in_specs=P(("tp", "replica")),
            out_specs=P("replica"),
        )
        assert np.asarray(jax.jit(mapped)(x))[:, 0].tolist() == [0 + 2 + 4 + 6, 1 + 3 + 5 + 7]


@pytest.mark.parametrize(
    ("x", "residual", "weight", "options", "message"),
    [
        (ROWS[:1], ROWS, ROWS[0], {}, r"x is float32\[1, 64\], but residual is float32\[2, 64\]"),
        (
            MoEOutput(ROWS, ROWS.astype(jnp.bfloat16)),
            ROWS,
            ROWS[0],
            {},
            "shared_output is bfloat16",
        ),
        (ROWS, ROWS, ROWS, {}, r"weight \[hidden\]"),
        (UnfinalizedMoEOutput(ROWS, ROWS, ROWS), ROWS, ROWS[0], {}, "must be int32"),
        (UnfinalizedMoEOutput(ROWS, ROWS[0], ROWS), ROWS, ROWS[0], {}, r"\[tokens, top_k\]"),
        (ROWS, ROWS.astype(jnp.bfloat16), ROWS[0], {}, "but residual is bfloat16"),
        (ROWS[:, :32], ROWS[:, :32], ROWS[0, :32], {}, "workspace was made for 64"),
        (ROWS, ROWS, ROWS[0], {"axis_name": "data"}, "not along 'data'"),
        (ROWS, ROWS, ROWS[0], {}, "must be inside a shard_map"),
    ],
)
def test_misuse_is_refused_with_its_cause(workspace, x, residual, weight, options, message):
    with pytest.raises(GlmError, match=message):
        fused_allreduce_rms_norm(x, residual, weight, workspace=workspace, **options)
