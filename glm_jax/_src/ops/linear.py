"""A projection by plain row-major weights, or by packed FP8 ones."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from glm_jax._src.core.errors import KernelUnavailableError
from glm_jax._src.ops.custom_call import cuda_call
from glm_jax._src.ops.fp8_matrix import count_rows, is_fp8, plain_matrix
from glm_jax._src.ops.layer_slice import Operand, as_array

# Above this, cuBLAS is faster.
MAX_KERNEL_TOKENS = 32


def linear_reference(x: jax.Array, w: Operand, out_dtype: DTypeLike | None = None) -> jax.Array:
    """`x` [T, K] times the transpose of `w` [N, K], summed in float32."""
    precision = jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    product = jnp.einsum(
        "tk,nk->tn", x, plain_matrix(w, x), precision=precision, preferred_element_type=jnp.float32
    )
    return product.astype(out_dtype or x.dtype)


def linear_cuda(x: jax.Array, w: Operand, out_dtype: DTypeLike | None = None) -> jax.Array:
    if len(x) > MAX_KERNEL_TOKENS:
        return linear_reference(x, plain_matrix_cuda(w, x), out_dtype)
    require_bfloat16("a projection", x, w)
    if x.shape[1] % 64:
        raise KernelUnavailableError(
            f"the projection kernel takes inputs in multiples of 64 a rank, not {x.shape[1]}"
        )
    result = jax.ShapeDtypeStruct((len(x), count_rows(w)), out_dtype or x.dtype)
    return cuda_call("glm_linear", [x, w], [result])[0]


def plain_matrix_cuda(w: Operand, x: jax.Array, gains: Operand | None = None) -> jax.Array:
    """As `plain_matrix`, bit for bit."""
    if not is_fp8(w):
        return as_array(w)
    operands = [x, w] if gains is None else [x, w, gains]
    require_bfloat16("widening FP8 weights", *operands)
    result = jax.ShapeDtypeStruct((count_rows(w), x.shape[1]), x.dtype)
    return cuda_call("glm_widen", operands, [result])[0]


def gated_mlp_reference(x: jax.Array, gate_up: Operand, down: Operand) -> jax.Array:
    """down(silu(gate x) * up x). `gate_up` comes from `interleave_rows(gate, up)`."""
    return linear_reference(swiglu(linear_reference(x, gate_up)), down)


def gated_mlp_cuda(x: jax.Array, gate_up: Operand, down: Operand) -> jax.Array:
    if len(x) > MAX_KERNEL_TOKENS:
        return linear_cuda(swiglu(linear_cuda(x, gate_up)), down)
    require_bfloat16("a dense MLP", x, gate_up, down)
    width = count_rows(gate_up) // 2
    if x.shape[1] % 64 or width % 64:
        raise KernelUnavailableError(
            f"the MLP kernel takes widths in multiples of 64 a rank, not {[x.shape[1], width]}"
        )
    hidden = jax.ShapeDtypeStruct((len(x), width), x.dtype)
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype), hidden]
    return cuda_call("glm_gated_mlp", [x, gate_up, down], results)[0]


def interleave_rows(gate: jax.Array, up: jax.Array) -> jax.Array:
    """Gate rows at even places and up rows at odd ones, so that one thread sees both of a pair."""
    return jnp.stack([gate, up], axis=1).reshape(-1, gate.shape[1])


@jax.jit
def swiglu(pairs: jax.Array) -> jax.Array:
    """[T, 2 I] of alternating gate and up values to [T, I]."""
    gate, up = pairs[:, 0::2].astype(jnp.float32), pairs[:, 1::2].astype(jnp.float32)
    return (jax.nn.silu(gate) * up).astype(pairs.dtype)


def require_bfloat16(what: str, *arrays: Operand) -> None:
    for array in arrays:
        if array.dtype != jnp.bfloat16 and not is_fp8(array):
            raise KernelUnavailableError(f"the kernel for {what} takes bfloat16, not {array.dtype}")
