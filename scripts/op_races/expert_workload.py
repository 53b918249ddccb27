"""Random NVFP4 experts and routes at one TP4 rank's shapes, and plain JAX code to check against."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.ops.moe.packing import Experts, pack_experts
from glm_jax._src.ops.moe.stored import StoredExperts
from op_races import harness

HIDDEN, WIDTH, EXPERTS, TOP_K = 6144, 512, 256, 8
# Codes and block scales of one expert.
EXPERT_BYTES = 3 * HIDDEN * WIDTH * 9 // 16
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], jnp.bfloat16)

# As a checkpoint holds them: codes, block scales and global scales.
Matrix = tuple[jax.Array, jax.Array, jax.Array]


class Layer(NamedTuple):
    stored: tuple[Matrix, Matrix, Matrix]
    packed: Experts


class Call(NamedTuple):
    x: jax.Array
    ids: jax.Array
    layer: int


def make_layers(count: int = 2) -> list[Layer]:
    """Each is 1.36 GB."""
    layers = []
    for seed in range(count):
        shapes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
        gate, up, down = (_random_matrix(3 * seed + i, *shape) for i, shape in enumerate(shapes))
        packed = pack_experts(*(StoredExperts("nvfp4", *matrix) for matrix in (gate, up, down)))
        layers.append(Layer((gate, up, down), packed))
    return layers


def make_calls(tokens: int, count: int, layers: int = 2) -> list[Call]:
    """Uniform routes, new in every call, on one layer after another."""
    rng = np.random.default_rng(tokens)
    calls = []
    for index in range(count):
        x = rng.standard_normal((tokens, HIDDEN), np.float32).astype(jnp.bfloat16)
        ids = rng.random((tokens, EXPERTS)).argsort(axis=1)[:, :TOP_K].astype(np.int32)
        calls.append(Call(jax.device_put(x), jax.device_put(ids), index % layers))
    return calls


def distinct_experts(calls: list[Call]) -> float:
    return float(np.mean([len(np.unique(np.asarray(call.ids))) for call in calls]))


@jax.jit
def plain_jax(x: jax.Array, ids: jax.Array, stored: tuple[Matrix, Matrix, Matrix]) -> jax.Array:
    """Gather, decode and einsum, to [tokens, top_k, hidden]."""

    def project(inputs: jax.Array, matrix: Matrix) -> jax.Array:
        codes, scales, overall = (array[ids] for array in matrix)
        values = jnp.asarray(_E2M1)[jnp.stack([codes & 15, codes >> 4], axis=-1)]
        weights = values.reshape(*scales.shape, 16) * scales.astype(jnp.bfloat16)[..., None]
        weights = weights.reshape(*codes.shape[:-1], -1)
        out = jnp.einsum("tek,tenk->ten", inputs, weights, preferred_element_type=jnp.float32)
        return out * overall[..., None]

    inputs = jnp.broadcast_to(x[:, None], (*ids.shape, x.shape[1]))
    hidden = jax.nn.silu(project(inputs, stored[0])) * project(inputs, stored[1])
    return project(hidden.astype(x.dtype), stored[2]).astype(x.dtype)


def time_kernel(
    kernel: Callable[..., tuple[jax.Array, jax.Array]], layers: list[Layer], calls: list[Call]
) -> float:
    """Checks the last four tokens of the first call, then times grouping and both GEMMs."""
    x, ids, index = calls[0]
    rows, route_map = jax.jit(kernel)(x, ids, layers[index].packed)
    expected = plain_jax(np.asarray(x)[-4:], np.asarray(ids)[-4:], layers[index].stored)
    harness.check_close("our kernel", np.asarray(rows)[np.asarray(route_map)[-4:]], expected)
    arguments = [(call.x, call.ids, layers[call.layer].packed) for call in calls]
    return harness.time_jax(lambda *one: kernel(*one)[0], arguments)


@jax.jit(static_argnums=(1, 2))
def _random_matrix(seed: int, n: int, k: int) -> Matrix:
    keys = jax.random.split(jax.random.key(seed, impl="rbg"))
    codes = jax.random.bits(keys[0], (EXPERTS, n, k // 2), jnp.uint8)
    # Block scales from 64 to 240, and a global one that keeps values near 1.
    bits = 0x68 + jax.random.bits(keys[1], (EXPERTS, n, k // 16), jnp.uint8) % 16
    scales = jax.lax.bitcast_convert_type(bits, jnp.float8_e4m3fn)
    return codes, scales, jnp.linspace(0.8, 1.2, EXPERTS, dtype=jnp.float32) / 436 / k**0.5
