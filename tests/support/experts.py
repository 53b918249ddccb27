"""Random experts as a checkpoint stores them, and what they compute, apart from any packing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax._src.ops import native
from glm_jax._src.ops.moe.stored import StoredExperts

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@jax.jit(static_argnums=(1, 2, 3))
def _random_arrays(key, format, shape, dtype):
    count, n, k = shape
    keys = jax.random.split(key, 3)

    def e4m3(bits):
        return jax.lax.bitcast_convert_type(bits, jnp.float8_e4m3fn)

    if format == "dense":
        return jax.random.uniform(keys[0], shape, dtype, -1, 1) * (3 / k) ** 0.5, None, None
    if format == "fp8":
        bits = jax.random.bits(keys[0], shape, jnp.uint8)
        scales = jax.random.uniform(keys[1], (count, n // 64, k // 64), minval=0.3, maxval=1.7)
        return e4m3(jnp.where(bits & 0x7F == 0x7F, 0, bits)), scales / 100 / k**0.5, None
    codes = jax.random.bits(keys[0], (count, n, k // 2), jnp.uint8)
    # Every finite scale, zero and the subnormals included.
    scales = e4m3(jax.random.bits(keys[1], (count, n, k // 16), jnp.uint8) % 127)
    overall = jax.random.uniform(keys[2], (count,), minval=0.3, maxval=1.7)
    return codes, scales, overall / 300 / k**0.5


def random_experts(format, count, hidden, width, dtype=jnp.bfloat16, seed=0):
    """Gate, up and down, scaled so that each keeps its input's size."""
    shapes = [(count, width, hidden), (count, width, hidden), (count, hidden, width)]
    keys = jax.random.split(jax.random.key(seed, impl="rbg"), 3)
    return [
        StoredExperts(format, *_random_arrays(key, format, shape, dtype))
        for key, shape in zip(keys, shapes)
    ]


def decode(stored, expert, xp=np):
    """One expert's matrix in float32, by the published formulas."""
    values = xp.asarray(stored.values)[expert]
    if stored.format == "dense":
        return values.astype(np.float32)
    scales = xp.asarray(stored.block_scales)[expert].astype(np.float32)
    if stored.format == "fp8":
        return values.astype(np.float32) * scales.repeat(64, axis=0).repeat(64, axis=1)
    codes = xp.stack([values & 15, values >> 4], axis=-1).reshape(len(values), -1)
    overall = xp.asarray(stored.global_scales)[expert]
    return xp.asarray(E2M1)[codes] * scales.repeat(16, axis=1) * overall


def mlp(x, gate, up, down):
    """In float64."""
    x, gate, up, down = (np.asarray(array).astype(np.float64) for array in (x, gate, up, down))
    gated = x @ gate.T
    return (gated / (1 + np.exp(-gated)) * (x @ up.T)) @ down.T


def expected_rows(x, ids, stored):
    """[T, top_k, H], with zeros where there is no route."""
    x, ids = np.asarray(x), np.asarray(ids)
    rows = np.zeros((*ids.shape, x.shape[1]))
    for expert in np.unique(ids[ids >= 0]):
        tokens, slots = np.nonzero(ids == expert)
        rows[tokens, slots] = mlp(x[tokens], *(decode(matrix, expert) for matrix in stored))
    return rows


def rows_by_route(rows, route_map):
    """[T, top_k, H] in float32, with zeros where there is no route."""
    rows, route_map = np.asarray(rows), np.asarray(route_map)
    return np.where(route_map[..., None] >= 0, rows[route_map].astype(np.float32), 0)


def random_routes(rng, tokens, count, top_k):
    return np.argsort(rng.random((tokens, count)), axis=1)[:, :top_k].astype(np.int32)


def worst_row_error(actual, expected):
    """The largest error of any row, relative to its length. NaN if any value is."""
    actual, expected = (np.asarray(array).astype(np.float32) for array in (actual, expected))
    error = np.linalg.norm(actual - expected, axis=-1)
    return np.max(error / np.maximum(np.linalg.norm(expected, axis=-1), 1e-20))


def run_kernel(handler, function, *args):
    """Runs `function`, after checking that its program calls the named CUDA handler."""
    compiled = jax.jit(function).lower(*args).compile()
    assert f'custom_call_target="{handler}"' in compiled.as_text()
    return jax.block_until_ready(compiled(*args))


def require_hopper():
    if not native.runs_hopper_kernels():
        pytest.skip("needs a Hopper GPU")
