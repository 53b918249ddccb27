"""The routed experts, up to and including their second GEMM. The top-k sum is left open."""

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.errors import KernelUnavailableError
from glm_jax._src.ops.custom_call import cuda_call
from glm_jax._src.ops.layer_slice import gather, read_layer
from glm_jax._src.ops.linear import gated_mlp_reference, require_bfloat16, swiglu
from glm_jax._src.ops.moe.output import UnfinalizedMoEOutput
from glm_jax._src.ops.moe.packing import BLOCK, Experts, SharedExpert, project, unpack
from glm_jax._src.ops.moe.router import (
    MAX_KERNEL_EXPERTS,
    Router,
    require_kernel_sizes,
    route_cuda,
    route_reference,
)

# Up to here one streaming kernel runs the whole block. Above, a grouped GEMM takes over.
MAX_DECODE_TOKENS = 128
# Sizes of scratch, which the handlers check.
_COUNTER_WORDS = 2048
_SLAB_COLUMNS, _SLAB_TOKEN_WORDS = 512, 264
_MAX_LOGIT_PARTS = 8
_REFERENCE_TILE = 128

# The routed experts' rows, the shared expert's output, and the picked experts [T, top_k].
BlockOutput = tuple[UnfinalizedMoEOutput, jax.Array, jax.Array]


def moe_block_reference(
    x: jax.Array, valid: jax.Array, router: Router, experts: Experts, shared: SharedExpert
) -> BlockOutput:
    """Routes `x` [T, H] and runs its experts."""
    ids, weights = route_reference(x, valid, router)
    rows, route_map = routed_experts_reference(x, ids, experts)
    return UnfinalizedMoEOutput(rows, weights, route_map), _shared_expert(x, shared), ids


def moe_block_cuda(
    x: jax.Array, valid: jax.Array, router: Router, experts: Experts, shared: SharedExpert
) -> BlockOutput:
    if len(x) <= MAX_DECODE_TOKENS:
        return _decode_block(x, valid, router, experts, shared)
    ids, weights = route_cuda(x, valid, router)
    rows, route_map = routed_experts_cuda(x, ids, experts)
    return UnfinalizedMoEOutput(rows, weights, route_map), _shared_expert(x, shared), ids


def routed_experts_cuda(
    x: jax.Array, ids: jax.Array, experts: Experts, max_sms: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """`max_sms` holds the decode kernel to that many multiprocessors, for benchmarks."""
    results = routed_results(x, ids, experts)
    rows, route_map, _, _ = cuda_call(
        "glm_routed_experts", [x, ids, *experts], results, max_sms=np.int32(max_sms or 2**31 - 1)
    )
    return rows, route_map


def routed_results(x: jax.Array, ids: jax.Array, experts: Experts) -> list[jax.ShapeDtypeStruct]:
    """What a kernel for the routed experts writes: rows, route map, activations and scratch."""
    _require_kernel(x, experts, ids.shape[1])
    return [
        jax.ShapeDtypeStruct((ids.size, x.shape[1]), x.dtype),
        jax.ShapeDtypeStruct(ids.shape, jnp.int32),
        jax.ShapeDtypeStruct((ids.size, experts.width), x.dtype),
        _scratch(x, ids.shape[1]),
    ]


def _decode_block(
    x: jax.Array, valid: jax.Array, router: Router, experts: Experts, shared: SharedExpert
) -> BlockOutput:
    _require_kernel(x, experts, router.top_k)
    tokens, hidden = x.shape
    routes = tokens * router.top_k
    results = (
        jax.ShapeDtypeStruct((routes, hidden), x.dtype),
        jax.ShapeDtypeStruct((tokens, router.top_k), jnp.float32),
        jax.ShapeDtypeStruct((tokens, router.top_k), jnp.int32),
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        jax.ShapeDtypeStruct((routes, experts.width), x.dtype),
        jax.ShapeDtypeStruct((tokens, shared.down.shape[1] * BLOCK), x.dtype),
        jax.ShapeDtypeStruct((_MAX_LOGIT_PARTS, tokens, MAX_KERNEL_EXPERTS), jnp.float32),
        jax.ShapeDtypeStruct((tokens, router.top_k), jnp.int32),
        _scratch(x, router.top_k),
    )
    operands = [x, valid, router.weight, router.bias, *experts, *shared]
    rows, weights, route_map, shared_output, *_, ids, _ = cuda_call(
        "glm_moe_decode", operands, results, normalize=router.normalize
    )
    return UnfinalizedMoEOutput(rows, weights, route_map), shared_output, ids


@jax.jit
def _shared_expert(x: jax.Array, shared: SharedExpert) -> jax.Array:
    hidden = x.shape[1]
    gate_up, down = (unpack(read_layer(blocks, x)).astype(x.dtype) for blocks in shared)
    # Or XLA would copy these weights and the router's into one matrix, for a single product.
    x = jax.lax.optimization_barrier(x)
    return gated_mlp_reference(x, gate_up[:, :hidden], down[:hidden])


def _scratch(x: jax.Array, top_k: int) -> jax.ShapeDtypeStruct:
    hidden = x.shape[1]
    two_copies = hidden // 2 + -(-hidden // _SLAB_COLUMNS) * _SLAB_TOKEN_WORDS
    per_token = two_copies if len(x) <= MAX_DECODE_TOKENS else 2 * top_k
    return jax.ShapeDtypeStruct((_COUNTER_WORDS + len(x) * per_token,), jnp.int32)


def _require_kernel(x: jax.Array, experts: Experts, top_k: int) -> None:
    require_bfloat16("experts", x, *([experts.down] if experts.format == "dense" else []))
    require_kernel_sizes(experts.scales.shape[0], top_k)
    if x.shape[1] % BLOCK:
        raise KernelUnavailableError(
            f"the expert kernels take a hidden size in multiples of {BLOCK}, not {x.shape[1]}"
        )


@jax.jit
def routed_experts_reference(
    x: jax.Array, ids: jax.Array, experts: Experts
) -> tuple[jax.Array, jax.Array]:
    """Runs expert `ids[t, k]` on `x[t]`. A token's ids are distinct, and -1 means none.

    Returns unweighted rows [R, H], and the row of each route, int32 [T, top_k], or -1. Rows that no
    route names hold anything.
    """
    # Sorts the routes by expert and walks them in tiles, so that only picked experts are read.
    (tokens, hidden), top_k = x.shape, ids.shape[1]
    count = experts.scales.shape[0]
    tile = min(tokens, _REFERENCE_TILE)
    keys = jnp.where(ids < 0, count, ids).ravel()
    order = jnp.argsort(keys, stable=True).astype(jnp.int32)
    row_expert, row_token = keys[order], jnp.pad(order // top_k, (0, tile))
    ends = (keys[None, :] <= np.arange(count, dtype=np.int32)[:, None]).sum(axis=1, dtype=jnp.int32)
    padded = jnp.pad(x, ((0, 0), (0, -hidden % BLOCK)))

    def run_tile(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first, rows = state
        expert = row_expert[first]
        gate_up, down, scales = (gather(array, expert) for array in experts)
        inputs = padded[jax.lax.dynamic_slice_in_dim(row_token, first, tile)]
        pairs = project(inputs, gate_up) * jnp.tile(scales[:2], experts.width)
        out = project(swiglu(pairs).astype(x.dtype), down)[:, :hidden] * scales[2]
        # Rows past this expert's last are wrong, and the next tile overwrites them.
        rows = jax.lax.dynamic_update_slice_in_dim(rows, out, first, axis=0)
        return jnp.minimum(first + tile, ends[expert]), rows

    # Float32, because XLA on CPU converts a whole BF16 buffer to update a slice of it.
    start = (jnp.int32(0), jnp.zeros((ids.size + tile, hidden), jnp.float32))
    _, rows = jax.lax.while_loop(lambda state: state[0] < ends[-1], run_tile, start)
    places = jnp.zeros_like(order).at[order].set(jnp.arange(ids.size, dtype=jnp.int32))
    return rows.astype(x.dtype), jnp.where(ids < 0, -1, places.reshape(ids.shape))
