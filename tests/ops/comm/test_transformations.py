"""The fused call as an ordinary JAX function, on either side of its 128 tokens."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from glm_jax import MoEOutput, UnfinalizedMoEOutput, Workspace, fused_allreduce_rms_norm
from tests.support.exchange import (
    SCALE,
    assert_close,
    count_fused_calls,
    cpu_mesh,
    local,
    one_by_one,
    per_rank,
    place,
    random_case,
    tp_mesh,
)

FLOATS = ("rows", "route_weights", "shared", "residual", "norm_weight")


@pytest.fixture(scope="module")
def workspace():
    with Workspace(cpu_mesh(2), "tp", 64) as workspace:
        yield workspace


def call(case, workspace):
    return fused_allreduce_rms_norm(
        case.partial(), case.residual, case.norm_weight, axis_name="tp", workspace=workspace
    )


def by_hand(operands, routes, copies):
    """All ranks' work on one device, written apart from the product."""
    present = (routes >= 0)[..., None]
    picked = jax.vmap(lambda rows, at: rows[at])(operands["rows"], routes)
    terms = jnp.where(present, picked, 0) * jnp.where(
        present, operands["route_weights"][..., None], 0
    )
    total = operands["residual"] + copies * (SCALE * terms.sum(2) + operands["shared"]).sum(0)
    scale = jax.lax.rsqrt((total**2).mean(-1, keepdims=True) + 1e-5)
    return total * scale * operands["norm_weight"], total


def check_gradients(workspace, tokens, check_vma, wrap=lambda function: function):
    mesh, hidden = workspace.mesh, workspace.hidden_size
    case = random_case(mesh.size, tokens, hidden, jnp.float32)
    operands = {name: getattr(case, name) for name in FLOATS}
    operands |= {"residual": case.residual[0], "norm_weight": case.norm_weight[0]}
    specs = {name: P("tp") if name in FLOATS[:3] else P() for name in FLOATS}
    probes = np.random.default_rng(0).standard_normal((2, tokens, hidden), np.float32)

    @jax.shard_map(mesh=mesh, in_specs=(specs, P("tp")), out_specs=P(), check_vma=check_vma)
    @wrap
    def ours(operands, routes):
        mine = {name: x[0] if name in FLOATS[:3] else x for name, x in operands.items()}
        return call(dataclasses.replace(case, routes=routes[0], **mine), workspace)

    def gradient(function, *arguments):
        def loss(operands):
            return (jnp.stack(function(operands, case.routes, *arguments)) * probes).sum()

        return jax.jit(jax.grad(loss)).lower(operands).compile()

    compiled = gradient(ours)
    assert (count_fused_calls(compiled) > 0) == (tokens <= 128)
    actual = compiled(operands)
    expected = gradient(by_hand, workspace.ranks // mesh.size)(operands)
    for name in FLOATS:
        assert np.isfinite(expected[name]).all() and np.any(expected[name])
        np.testing.assert_allclose(actual[name], expected[name], 1e-4, 1e-4, err_msg=name)
    workspace.check()


@pytest.mark.parametrize(("tokens", "check_vma"), [(4, True), (4, False), (129, True)])
def test_every_operand_has_the_gradient_of_plain_jax(workspace, tokens, check_vma):
    check_gradients(workspace, tokens, check_vma)


def test_gradients_pass_through_remat(workspace):
    check_gradients(workspace, 4, True, wrap=jax.checkpoint)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 129])
@pytest.mark.parametrize("loopback_ranks", [None, 4])
def test_gradients_through_the_cuda_kernel(tokens, loopback_ranks):
    with Workspace(tp_mesh(1), "tp", 256, loopback_ranks=loopback_ranks) as workspace:
        check_gradients(workspace, tokens, True)


@pytest.mark.parametrize(
    ("tokens", "common", "fused"),
    [
        (4, ["norm_weight"], True),
        (4, ["norm_weight", "rows", "routes", "route_weights"], True),
        (4, [], False),
        (50, ["norm_weight"], False),
    ],
)
def test_vmap_equals_a_loop(workspace, tokens, common, fused):
    cases = [random_case(2, tokens, 64, jnp.float32, seed=seed) for seed in range(3)]
    cases[1].routes[:, 0, 0] = cases[1].rows.shape[1]  # No row, and not the next member's first.
    fixed = {name: getattr(cases[0], name) for name in common}
    cases = [dataclasses.replace(case, **fixed) for case in cases]
    batch = dataclasses.replace(jax.tree.map(lambda *xs: np.stack(xs, 1), *cases), **fixed)
    axes = dataclasses.replace(jax.tree.map(lambda _: 0, batch), **dict.fromkeys(common))

    batch = place(workspace.mesh, batch)
    mapped = per_rank(workspace.mesh, jax.vmap(lambda case: call(case, workspace), (axes,)))
    compiled = mapped.lower(batch).compile()
    assert count_fused_calls(compiled) == fused
    results = local(compiled(batch))
    for member, case in enumerate(cases):
        for actual, expected in zip(results, one_by_one(case), strict=True):
            assert_close(actual[:, member], expected)


@pytest.mark.parametrize("tokens", [4, 130])
@pytest.mark.parametrize(
    ("dtype", "residual_dtype"), [(jnp.float16, jnp.float16), (jnp.bfloat16, jnp.float32)]
)
def test_leading_axes_float16_and_a_float32_residual(workspace, tokens, dtype, residual_dtype):
    case = random_case(2, tokens, 64, dtype)
    case.residual = case.residual.astype(residual_dtype)
    by_token = ("route_weights", "routes", "shared", "residual")
    shaped = {name: getattr(case, name).reshape(2, 2, tokens // 2, -1) for name in by_token}
    placed = place(workspace.mesh, dataclasses.replace(case, **shaped))
    compiled = per_rank(workspace.mesh, lambda case: call(case, workspace)).lower(placed).compile()
    assert count_fused_calls(compiled) == (tokens <= 128)
    results = local(compiled(placed))
    assert [result.dtype for result in results] == [dtype, residual_dtype]
    for actual, expected in zip(results, one_by_one(case), strict=True):
        assert actual.shape == (2, 2, tokens // 2, 64)
        assert_close(actual.reshape(2, tokens, 64).astype(dtype), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("tokens", [4, 130])
def test_a_shard_map_may_leave_the_data_axis_to_xla(axis_type, tokens):
    devices = jax.devices("cpu")[:4]
    mesh = jax.make_mesh((2, 2), ("data", "tp"), (axis_type,) * 2, devices=devices)
    case = random_case(2, tokens, 64, jnp.float32)
    specs = jax.tree.map(lambda _: NamedSharding(mesh, P("tp", "data")), case)
    specs.rows = specs.norm_weight = NamedSharding(mesh, P("tp"))

    with Workspace(mesh, "tp", 64) as workspace:

        @jax.shard_map(mesh=mesh, in_specs=P("tp"), out_specs=P("tp"), axis_names={"tp"})
        def twice(case):
            case = jax.tree.map(lambda x: x[0], case)
            routed = UnfinalizedMoEOutput(case.rows, case.route_weights, case.routes)
            other = fused_allreduce_rms_norm(
                MoEOutput(routed), case.residual, case.norm_weight, workspace=workspace
            )
            return [x[None] for x in (*call(case, workspace), *other)]

        def total(shared, case):
            results = twice(dataclasses.replace(case, shared=shared))
            return results[1].mean(0).sum(), results

        placed = jax.device_put(case, specs)
        with jax.set_mesh(mesh):
            compiled = jax.jit(jax.grad(total, has_aux=True)).lower(placed.shared, placed).compile()
        assert count_fused_calls(compiled) == (2 if tokens <= 128 else 0)
        gradient, results = jax.device_get(compiled(placed.shared, placed))
    np.testing.assert_allclose(gradient, 1)
    for actual, expected in zip(results, one_by_one(case)):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("check_vma", "residual_spec", "options", "warns"),
    [
        (False, P(), {}, True),
        (True, P(), {}, True),
        (True, P("tp"), {}, False),  # Each rank has tokens of its own.
        (False, P(), {"axis_name": ()}, False),
        (False, P(), {"axis_name": "tp"}, False),
    ],
)
def test_a_forgotten_axis_name_is_warned_of(check_vma, residual_spec, options, warns):
    mapped = jax.shard_map(
        lambda x, residual: fused_allreduce_rms_norm(x, residual, jnp.ones(64), **options),
        mesh=cpu_mesh(2),
        in_specs=(P("tp"), residual_spec),
        out_specs=P("tp"),
        check_vma=check_vma,
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.eval_shape(mapped, jnp.ones((4, 64)), jnp.ones((4 if residual_spec else 2, 64)))
    assert any("axis_name" in str(warning.message) for warning in caught) == warns
