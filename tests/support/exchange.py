"""Inputs, a NumPy oracle and a `shard_map` harness for the fused call, in one process or many."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from glm_jax import MoEOutput, UnfinalizedMoEOutput, fused_allreduce_rms_norm
from glm_jax._src.ops.comm import allreduce_norm

EPS = 1e-5
SCALE = 2.5


def tp_mesh(ranks, platform=None):
    return Mesh(np.array(jax.devices(platform)[:ranks]), ("tp",))


def cpu_mesh(ranks):
    return tp_mesh(ranks, "cpu")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Case:
    """The inputs of one call. Every array has the rank on its first axis."""

    rows: np.ndarray
    route_weights: np.ndarray
    routes: np.ndarray
    shared: np.ndarray
    residual: np.ndarray
    norm_weight: np.ndarray

    def partial(self):
        routed = UnfinalizedMoEOutput(self.rows, self.route_weights, self.routes)
        return MoEOutput(routed, self.shared, SCALE)


def random_case(ranks, tokens, hidden, dtype=jnp.bfloat16, *, top_k=8, seed=0, weights=np.float32):
    """Shuffled rows with padding. Some routes are absent; all that must be ignored is NaN."""
    rng = np.random.default_rng([seed, tokens, hidden])
    count = tokens * top_k + 5
    routes = np.stack([rng.permutation(count)[: tokens * top_k] for _ in range(ranks)])
    routes[rng.random(routes.shape) < 0.15] = -1
    rows = rng.standard_normal((ranks, count, hidden), np.float32)
    for rank in range(ranks):
        rows[rank, np.setdiff1d(np.arange(count), routes[rank])] = np.nan
    routes = routes.reshape(ranks, tokens, top_k).astype(np.int32)
    route_weights = np.where(routes < 0, np.nan, rng.random(routes.shape) / 4)
    return Case(
        rows=rows.astype(dtype),
        route_weights=route_weights.astype(weights),
        routes=routes,
        shared=rng.standard_normal((ranks, tokens, hidden), np.float32).astype(dtype),
        residual=np.stack([rng.standard_normal((tokens, hidden)).astype(dtype)] * ranks),
        norm_weight=np.stack([rng.uniform(0.1, 2, hidden).astype(weights)] * ranks),
    )


def one_by_one(case):
    """Finalize, shared add, all-reduce, residual add and norm, in float64 and never rounded."""
    total = case.residual[0].astype(np.float64)
    for rank, routes in enumerate(case.routes):
        total += case.shared[rank].astype(np.float64)
        for (token, slot), row in np.ndenumerate(routes):
            if 0 <= row < len(case.rows[rank]):
                weight = SCALE * float(case.route_weights[rank, token, slot])
                total[token] += weight * case.rows[rank, row].astype(np.float64)
    scale = 1 / np.sqrt(np.mean(total**2, axis=1, keepdims=True) + EPS)
    return total * scale * case.norm_weight[0].astype(np.float64), total


def assert_close(actual, expected):
    """Within a few roundings of the result's type, measured against each row's typical size."""
    step = float(jnp.finfo(actual.dtype).eps)
    size = np.sqrt(np.mean(expected**2, axis=-1, keepdims=True))
    error = np.abs(actual.astype(np.float64) - expected) / (np.abs(expected) + size)
    assert error.max() < (2.5 if actual.dtype == jnp.bfloat16 else 8) * step, error.max()


def bits(array):
    return np.asarray(array).view(f"uint{8 * array.dtype.itemsize}")


def per_rank(mesh, function):
    """Jits `function` over the ranks. Its arguments and results have the rank on axis 0."""

    def on_rank(*arguments):
        results = function(*jax.tree.map(lambda array: array[0], arguments))
        return jax.tree.map(lambda array: array[None], results)

    spec = P(mesh.axis_names)
    return jax.jit(
        jax.shard_map(on_rank, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    )


def place(mesh, tree):
    sharding = NamedSharding(mesh, P(mesh.axis_names))
    return jax.tree.map(
        lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__), tree
    )


def local(tree):
    """The results of this process's ranks, as NumPy arrays with the rank on axis 0."""

    def fetch(array):
        shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        return np.concatenate([np.asarray(shard.data) for shard in shards])

    return jax.tree.map(fetch, tree)


def tail(mesh, workspace):
    """The call under test, as a jitted function of a `Case`."""
    return per_rank(
        mesh,
        lambda case: fused_allreduce_rms_norm(
            case.partial(), case.residual, case.norm_weight, axis_name="tp", workspace=workspace
        ),
    )


def count_fused_calls(compiled):
    return compiled.as_text().count(f'custom_call_target="{allreduce_norm.TARGET}"')


def check_case(mesh, workspace, case):
    """Runs the case, on the path that the workspace implies, and compares it with the oracle."""
    placed = place(mesh, case)
    compiled = tail(mesh, workspace).lower(placed).compile()
    fused = workspace is not None and case.residual.shape[1] <= 128
    assert count_fused_calls(compiled) == fused
    if fused:
        assert "all-reduce" not in compiled.as_text()
    results = local(compiled(placed))
    for actual, expected in zip(results, one_by_one(case), strict=True):
        assert_close(actual, expected)
        assert (bits(actual) == bits(actual[0])).all()
    if workspace is not None:
        workspace.check()
    return results
