"""The MoE block as a whole: router, routed experts and shared expert."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from glm_jax._src.core.errors import KernelUnavailableError
from glm_jax._src.model.mlp import MoE
from glm_jax._src.ops.fp8_matrix import Fp8Matrix
from glm_jax._src.ops.kernels import HOPPER, PORTABLE, REFERENCE
from glm_jax._src.weights import description
from glm_jax._src.weights.store import read_unstacked
from tests.support.experts import (
    decode,
    expected_rows,
    mlp,
    random_experts,
    require_hopper,
    run_kernel,
    worst_row_error,
)

KERNEL = [pytest.mark.gpu, pytest.mark.emulated]
PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]
BOTH_KERNELS = [REFERENCE, pytest.param(PORTABLE, marks=KERNEL)]


@dataclasses.dataclass(frozen=True)
class Config:
    hidden_size: int = 64
    moe_intermediate_size: int = 64
    n_routed_experts: int = 12
    num_experts_per_tok: int = 8
    n_shared_experts: int = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 2.5


def build(config, format="nvfp4", shared_in_fp8=False, **given):
    """A one-rank block, and the stored weights that it was made from."""
    rng = np.random.default_rng(0)
    count, hidden, width = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
    stored = random_experts(format, count, hidden, width)
    weights = {"bias": rng.normal(0, 0.05, count).astype(np.float32), "experts": stored, **given}

    def matrix(name, shape, split=None):
        values = rng.standard_normal(shape, np.float32) / shape[1] ** 0.5
        return jnp.asarray(weights.setdefault(name.split(".")[-1], values.astype(jnp.bfloat16)))

    def projection(name, shape, split, by_block):
        if not shared_in_fp8:
            return matrix(name, shape)
        place = PROJECTIONS.index(name.split(".")[-1])
        shared = random_experts("fp8", 1, hidden, width * config.n_shared_experts, seed=1)[place]
        weights[PROJECTIONS[place]] = decode(shared, 0)
        return Fp8Matrix(shared.values[0], shared.block_scales[0].repeat(64, axis=0))

    source = types.SimpleNamespace(
        matrix=matrix,
        projection=projection,
        dense_dtype="auto",
        vector=lambda name, size: jnp.asarray(weights["bias"]),
        experts=lambda name, *_: stored[PROJECTIONS.index(name)],
        scope=lambda prefix: source,
    )
    groups = description.moe_groups(config, "mlp")
    return MoE(config, read_unstacked(config, groups, source)), weights


@functools.cache
def program(kernels, graph):
    def call(state, x, valid):
        block = nnx.merge(graph, state)
        out, ids = block(x, valid, defer=True, kernels=kernels)
        return out, out.finalize(), (ids, kernels.route(x, valid, block.router)[1])

    return jax.jit(call)


def run(block, kernels, x, valid):
    """The open output, its finalized form, and the routes."""
    graph, state = nnx.split(block)
    function, x = program(kernels, graph), x.astype(jnp.bfloat16)
    if kernels is REFERENCE:
        return function(state, x, valid)
    handler = "glm_moe_decode" if len(x) <= 128 else "glm_routed_experts"
    return run_kernel(
        "glm_hopper_experts" if kernels is HOPPER else handler, function, state, x, valid
    )


def check_against_numpy(config, format, tokens, kernels, shared_in_fp8=False):
    block, weights = build(config, format, shared_in_fp8)
    assert (block.shared.down.dtype == np.uint32) == shared_in_fp8
    x = np.random.default_rng(1).standard_normal((tokens, config.hidden_size)).astype(jnp.bfloat16)
    out, total, (ids, route_weights) = run(block, kernels, x, np.ones(tokens, bool))

    scores = 1 / (1 + np.exp(-x.astype(np.float64) @ weights["gate"].astype(np.float64).T))
    biased, ids = scores + weights["bias"], np.asarray(ids)
    best = np.sort(biased)[:, -config.num_experts_per_tok :]
    np.testing.assert_allclose(np.sort(np.take_along_axis(biased, ids, axis=1)), best, atol=5e-6)
    picked = np.take_along_axis(scores, ids, axis=1)
    if config.norm_topk_prob:
        picked /= picked.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(route_weights, picked, rtol=2e-5)
    np.testing.assert_allclose(out.routed.expert_weights, picked, rtol=2e-5)

    routed = (expected_rows(x, ids, weights["experts"]) * picked[..., None]).sum(axis=1)
    shared = mlp(x, weights["gate_proj"], weights["up_proj"], weights["down_proj"])
    assert worst_row_error(out.shared_output, shared) < 1e-2
    assert worst_row_error(total, 2.5 * routed + shared) < 1e-2


@pytest.mark.parametrize("shared_in_fp8", [False, True])
def test_reference_block_matches_numpy(shared_in_fp8):
    check_against_numpy(Config(), "nvfp4", 8, REFERENCE, shared_in_fp8)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "format", "tokens"),
    [
        pytest.param(Config(320, 64, 37, 3, 2, False), "nvfp4", 3, marks=KERNEL),
        pytest.param(Config(128, 64, 4, 2), "fp8", 41, marks=KERNEL),
        pytest.param(Config(64, 64, 4, 1), "dense", 129, marks=KERNEL),
        pytest.param(Config(6208, 64, 2, 1), "dense", 1, marks=KERNEL),  # two turns of the router
        (Config(6144, 512, 16), "nvfp4", 4),
        (Config(6144, 512, 16), "dense", 28),
        (Config(6144, 64, 256), "nvfp4", 12),
        (Config(512, 64, 256), "fp8", 128),
        (Config(512, 128, 256), "nvfp4", 600),
    ],
)
def test_kernel_block_matches_numpy(config, format, tokens):
    check_against_numpy(config, format, tokens, PORTABLE)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "format", "tokens"),
    [
        (Config(512, 256, 37, 3, 2), "nvfp4", 129),  # a shared expert of twice the width
        (Config(1024, 512, 16), "fp8", 600),
        (Config(256, 256, 4, 1), "dense", 256),
    ],
)
def test_hopper_block_matches_numpy(config, format, tokens):
    require_hopper()
    check_against_numpy(config, format, tokens, HOPPER)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "format", "tokens", "kernels"),
    [
        pytest.param(Config(576, 64, 4, 2, 3), "nvfp4", 3, PORTABLE, marks=KERNEL),  # two slabs
        pytest.param(Config(128, 64, 4, 2), "dense", 41, PORTABLE, marks=KERNEL),  # three tiles
        (Config(6144, 256, 16), "fp8", 4, PORTABLE),
        (Config(6144, 512, 16), "nvfp4", 128, PORTABLE),
        (Config(512, 128, 16), "fp8", 600, PORTABLE),
        (Config(512, 256, 37, 3, 2), "nvfp4", 129, HOPPER),
        (Config(1024, 512, 16), "fp8", 600, HOPPER),
    ],
)
def test_a_shared_expert_in_fp8_matches_numpy(config, format, tokens, kernels):
    if kernels is HOPPER:
        require_hopper()
    check_against_numpy(config, format, tokens, kernels, shared_in_fp8=True)


@pytest.mark.parametrize("kernels", BOTH_KERNELS)
@pytest.mark.parametrize(("close", "winner"), [((6.99, 7.01), 8), ((7.01, 6.99), 7), ((7, 7), 7)])
def test_router_bias_stays_float32(kernels, close, winner):
    bias = np.float32([8] * 7 + list(close) + [0] * 3)
    block, _ = build(Config(), bias=bias, gate=np.zeros((12, 64), jnp.bfloat16))
    out, _, (ids, _) = run(block, kernels, np.ones((8, 64)), np.arange(8) < 1)
    assert ids[0].tolist() == [0, 1, 2, 3, 4, 5, 6, winner]
    np.testing.assert_allclose(out.routed.expert_weights[0], 1 / 8, rtol=1e-6)


@pytest.mark.parametrize("kernels", BOTH_KERNELS)
@pytest.mark.parametrize("best", [range(0, 256, 32), range(60, 68), range(248, 256), range(3, 256)])
def test_router_finds_the_best_of_256_wherever_they_lie(kernels, best):
    bias = np.isin(np.arange(256), best).astype(np.float32)
    block, _ = build(Config(64, 64, 256), bias=bias, gate=np.zeros((256, 64), jnp.bfloat16))
    _, _, (ids, _) = run(block, kernels, np.ones((1, 64)), np.ones(1, bool))
    assert ids[0].tolist() == list(best[:8])


@pytest.mark.parametrize("kernels", BOTH_KERNELS)
def test_nan_in_padding_reaches_no_real_row(kernels):
    block, _ = build(Config())
    x, valid = np.random.default_rng(0).standard_normal((8, 64)), np.arange(8) < 5
    totals = []
    for padding in (0, np.nan):
        out, total, (ids, _) = run(block, kernels, np.where(valid[:, None], x, padding), valid)
        rows = np.array(out.routed.gemm2_permuted)
        route_map = np.asarray(out.routed.expanded_idx_to_permuted_idx)
        assert (route_map[5:] == -1).all() and (ids[5:] == -1).all()
        assert len(set(route_map[:5].ravel()) & set(range(len(rows)))) == 5 * 8
        rows[~np.isin(np.arange(len(rows)), route_map)] = np.nan
        poisoned = dataclasses.replace(out.routed, gemm2_permuted=rows)
        refinalized = jax.jit(type(out).finalize)(dataclasses.replace(out, routed=poisoned))
        totals += [np.asarray(result, np.float32)[:5] for result in (total, refinalized)]
    assert np.array_equal(totals[0], totals[2]) and np.array_equal(totals[1], totals[3])


@pytest.mark.parametrize("kernels", BOTH_KERNELS)
def test_nan_in_a_real_row_repeats_no_expert(kernels):
    block, _ = build(Config())
    out, _, (ids, _) = run(block, kernels, np.full((8, 64), np.nan), np.arange(8) < 1)
    assert len(set(ids[0].tolist()) & set(range(12))) == 8
    assert sorted(out.routed.expanded_idx_to_permuted_idx[0].tolist()) == list(range(8))


def test_kernel_refuses_a_larger_top_k():
    block, _ = build(Config(num_experts_per_tok=9))
    with pytest.raises(KernelUnavailableError, match="picks 9 of 12"):
        block(jnp.ones((1, 64), jnp.bfloat16), jnp.ones(1, bool), defer=True, kernels=PORTABLE)
