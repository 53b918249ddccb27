"""The experts of a prefill step, the shared one included, in one `wgmma` kernel."""

import jax

from glm_jax._src.ops.custom_call import cuda_call
from glm_jax._src.ops.moe import experts as portable
from glm_jax._src.ops.moe.output import UnfinalizedMoEOutput
from glm_jax._src.ops.moe.packing import BLOCK, Experts, SharedExpert
from glm_jax._src.ops.moe.router import Router, route_cuda

# The kernel takes the hidden size and the widths in multiples of this.
_SIZE_STEP = 256


def moe_block(
    x: jax.Array, valid: jax.Array, router: Router, experts: Experts, shared: SharedExpert
) -> portable.BlockOutput:
    shared_width = shared.down.shape[1] * BLOCK
    if not _takes(x, experts.width, shared_width):
        return portable.moe_block_cuda(x, valid, router, experts, shared)
    ids, weights = route_cuda(x, valid, router)
    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    shared_results = [like_x, jax.ShapeDtypeStruct((len(x), shared_width), x.dtype)]
    results = [*portable.routed_results(x, ids, experts), like_x, *shared_results]
    rows, route_map, *_, shared_output, _ = cuda_call(
        "glm_hopper_experts", [x, ids, *experts, *shared], results
    )
    return UnfinalizedMoEOutput(rows, weights, route_map), shared_output, ids


def routed_experts(x: jax.Array, ids: jax.Array, experts: Experts) -> tuple[jax.Array, jax.Array]:
    if not _takes(x, experts.width):
        return portable.routed_experts_cuda(x, ids, experts)
    results = [*portable.routed_results(x, ids, experts), jax.ShapeDtypeStruct(x.shape, x.dtype)]
    rows, route_map, *_ = cuda_call("glm_hopper_experts", [x, ids, *experts], results)
    return rows, route_map


def _takes(x: jax.Array, *widths: int) -> bool:
    tokens, hidden = x.shape
    aligned = all(size % _SIZE_STEP == 0 for size in (hidden, *widths))
    return tokens > portable.MAX_DECODE_TOKENS and aligned
