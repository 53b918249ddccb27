"""Which experts each token goes to, and with what weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from glm_jax._src.core.errors import KernelUnavailableError
from glm_jax._src.ops import native
from glm_jax._src.ops.backend import Backend
from glm_jax._src.ops.linear import linear

MAX_KERNEL_EXPERTS = 256
MAX_KERNEL_TOP_K = 8


class Router(NamedTuple):
    weight: jax.Array  # [E, H] in the activation dtype
    bias: jax.Array  # float32 [E]. It steers the choice, and stays out of the weights.
    top_k: int
    normalize: bool


def route(
    x: jax.Array, valid: jax.Array, router: Router, *, backend: Backend
) -> tuple[jax.Array, jax.Array]:
    """Expert ids, int32 [T, top_k], ascending, and their float32 weights before routed scaling.

    Ties go to the lower id. A row that is not `valid` gets ids -1 and weights 0.
    """
    logits = linear(x, router.weight, backend=backend, out_dtype=jnp.float32)
    if backend is Backend.REFERENCE:
        return _select_reference(logits, valid, router)
    require_kernel_sizes(router.weight.shape[0], router.top_k)
    shape = (x.shape[0], router.top_k)
    results = (jax.ShapeDtypeStruct(shape, jnp.int32), jax.ShapeDtypeStruct(shape, jnp.float32))
    select = native.cuda_call("glm_select_experts", results)
    logits = jnp.pad(logits, ((0, 0), (0, MAX_KERNEL_EXPERTS - logits.shape[1])))
    ids, weights = select(logits, router.bias, valid, normalize=router.normalize)
    return ids, weights


def require_kernel_sizes(experts: int, top_k: int) -> None:
    if experts > MAX_KERNEL_EXPERTS or top_k > MAX_KERNEL_TOP_K:
        raise KernelUnavailableError(
            f"the MoE kernels pick at most {MAX_KERNEL_TOP_K} of {MAX_KERNEL_EXPERTS} experts, "
            f"and this model picks {top_k} of {experts}"
        )


def _select_reference(
    logits: jax.Array, valid: jax.Array, router: Router
) -> tuple[jax.Array, jax.Array]:
    scores = jax.nn.sigmoid(logits)
    ids = jnp.sort(jax.lax.top_k(scores + router.bias, router.top_k)[1], axis=1)
    weights = jnp.take_along_axis(scores, ids, axis=1, mode="clip")
    if router.normalize:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return jnp.where(valid[:, None], ids, -1), jnp.where(valid[:, None], weights, 0)
