"""The fused call and its operands, against NumPy."""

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
    WorkspaceUnavailable,
    fused_allreduce_rms_norm,
    max_deferred_tokens,
)

RANKS, TOKENS, TOP_K, HIDDEN = 2, 4, 2, 64


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


ROWS, SHARED = random(RANKS, TOKENS * TOP_K, HIDDEN), random(RANKS, TOKENS, HIDDEN)
WEIGHTS, RESIDUAL, GAIN = random(TOKENS, TOP_K), random(TOKENS, HIDDEN), random(HIDDEN)
ROUTES = np.array([[7, 0], [-1, 2], [3, 5], [1, -1]], np.int32)
ROUTED = (ROWS[:, ROUTES] * (WEIGHTS * (ROUTES >= 0))[..., None]).sum(axis=2)


def check(results, total, eps=1e-5):
    normed, residual = results
    np.testing.assert_allclose(residual, total, atol=1e-4)
    scale = np.sqrt((total**2).mean(axis=-1, keepdims=True) + eps)
    np.testing.assert_allclose(normed, total / scale * GAIN, atol=1e-4)


@pytest.fixture(scope="module")
def mesh():
    return Mesh(np.array(jax.devices("cpu")[:RANKS]), ("tp",))


@pytest.fixture(scope="module")
def workspace(mesh):
    with Workspace(mesh, "tp", HIDDEN) as workspace:
        yield workspace
        workspace.check()


@pytest.mark.parametrize("fused", [True, False])
def test_moe_tail(mesh, workspace, fused):
    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P("tp"), P("tp"), P(), P(), P()), out_specs=P())
    def tail(rows, shared, weights, routes, residual):
        routed = UnfinalizedMoEOutput(rows[0], weights, routes)
        partial = MoEOutput(routed, shared[0], routed_scaling_factor=2.5)
        options = {"axis_name": "tp", "workspace": workspace if fused else None}
        return fused_allreduce_rms_norm(partial, residual, jnp.asarray(GAIN), **options)

    total = RESIDUAL + (2.5 * ROUTED + SHARED).sum(axis=0)
    check(tail(ROWS, SHARED, WEIGHTS, ROUTES, RESIDUAL), total)


@pytest.mark.parametrize("beyond", [0, 1])
def test_plain_partial_at_and_beyond_the_fused_size(mesh, workspace, beyond):
    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P("tp"), P(), P()), out_specs=P())
    def tail(x, residual, weight):
        operands = {"x": x[0], "residual": residual, "weight": weight}
        return fused_allreduce_rms_norm(**operands, eps=0.5, workspace=workspace)

    assert max_deferred_tokens(None) == 0 < max_deferred_tokens(workspace=workspace)
    tokens = max_deferred_tokens(workspace) + beyond
    x, residual = random(RANKS, tokens, HIDDEN), random(tokens, HIDDEN)
    check(tail(x, residual, GAIN), residual + x.sum(axis=0), eps=0.5)


def test_operands_are_pytrees_that_finalize():
    routed = UnfinalizedMoEOutput(
        gemm2_permuted=ROWS[0], expert_weights=WEIGHTS, expanded_idx_to_permuted_idx=ROUTES
    )
    assert (routed.shape, routed.dtype) == ((TOKENS, HIDDEN), np.float32)
    partial = MoEOutput(routed=routed, shared_output=SHARED[0], routed_scaling_factor=2.0)
    alone, whole = jax.jit(lambda x: (x.routed.finalize(), x.finalize()))(partial)
    np.testing.assert_allclose(alone, ROUTED[0], atol=1e-5)
    np.testing.assert_allclose(whole, 2 * ROUTED[0] + SHARED[0], atol=1e-5)


def test_workspace_by_keyword_and_its_refusal(mesh):
    alone = Mesh(mesh.devices[:1], ("tp",))
    workspace = Workspace(mesh=alone, axis_name="tp", hidden_size=64, timeout=5, loopback_ranks=4)
    workspace.close()
    with pytest.raises(GlmError):
        workspace.check()
    assert issubclass(WorkspaceUnavailable, GlmError)
