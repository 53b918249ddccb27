"""Which experts each token goes to, and with what weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from glm_jax._src.core.errors import KernelUnavailableError
from glm_jax._src.ops.custom_call import cuda_call
from glm_jax._src.ops.layer_slice import Operand, as_array
from glm_jax._src.ops.linear import linear_cuda, linear_reference

MAX_KERNEL_EXPERTS = 256
MAX_KERNEL_TOP_K = 8


class Router(NamedTuple):
    weight: Operand  # [E, H] in the activation dtype
    bias: Operand  # float32 [E]. It steers the choice, and stays out of the weights.
    top_k: int
    normalize: bool


def route_reference(x: jax.Array, valid: jax.Array, router: Router) -> tuple[jax.Array, jax.Array]:
    """Expert ids, int32 [T, top_k], ascending, and their float32 weights before routed scaling.

    Ties go to the lower id. A row that is not `valid` gets ids -1 and weights 0.
    """
    logits = linear_reference(x, router.weight, jnp.float32)
    return _select(logits, valid, router.bias, router.top_k, router.normalize)


def route_cuda(x: jax.Array, valid: jax.Array, router: Router) -> tuple[jax.Array, jax.Array]:
    logits = linear_cuda(x, router.weight, jnp.float32)
    require_kernel_sizes(router.weight.shape[0], router.top_k)
    shape = (x.shape[0], router.top_k)
    results = (jax.ShapeDtypeStruct(shape, jnp.int32), jax.ShapeDtypeStruct(shape, jnp.float32))
    logits = jnp.pad(logits, ((0, 0), (0, MAX_KERNEL_EXPERTS - logits.shape[1])))
    ids, weights = cuda_call(
        "glm_select_experts", [logits, router.bias, valid], results, normalize=router.normalize
    )
    return ids, weights


def require_kernel_sizes(experts: int, top_k: int) -> None:
    if experts > MAX_KERNEL_EXPERTS or top_k > MAX_KERNEL_TOP_K:
        raise KernelUnavailableError(
            f"the MoE kernels pick at most {MAX_KERNEL_TOP_K} of {MAX_KERNEL_EXPERTS} experts, "
            f"and this model picks {top_k} of {experts}"
        )


@jax.jit(static_argnums=(3, 4))
def _select(
    logits: jax.Array, valid: jax.Array, bias: Operand, top_k: int, normalize: bool
) -> tuple[jax.Array, jax.Array]:
    scores = jax.nn.sigmoid(logits)
    ids = jnp.sort(jax.lax.top_k(scores + as_array(bias), top_k)[1], axis=1)
    weights = jnp.take_along_axis(scores, ids, axis=1, mode="clip")
    if normalize:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return jnp.where(valid[:, None], ids, -1), jnp.where(valid[:, None], weights, 0)
