"""A projection by plain row-major weights."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from glm_jax._src.core.errors import KernelUnavailableError
from glm_jax._src.ops import native
from glm_jax._src.ops.backend import Backend

# Above this, cuBLAS is faster.
MAX_KERNEL_TOKENS = 32


def linear(
    x: jax.Array, w: jax.Array, *, backend: Backend, out_dtype: DTypeLike | None = None
) -> jax.Array:
    """`x` [T, K] times the transpose of `w` [N, K], summed in float32."""
    out_dtype = jnp.dtype(out_dtype or x.dtype)
    if backend is Backend.REFERENCE or x.shape[0] > MAX_KERNEL_TOKENS:
        return linear_reference(x, w).astype(out_dtype)
    require_bfloat16("a projection", x, w)
    if w.shape[1] % 64:
        raise KernelUnavailableError(
            f"the projection kernel takes inputs in multiples of 64 per rank, not {w.shape[1]}"
        )
    result = jax.ShapeDtypeStruct((x.shape[0], w.shape[0]), out_dtype)
    return native.cuda_call("glm_linear", result)(x, w)


def linear_reference(x: jax.Array, w: jax.Array) -> jax.Array:
    """The product in float32."""
    precision = jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum("tk,nk->tn", x, w, precision=precision, preferred_element_type=jnp.float32)


def gated_mlp(x: jax.Array, gate_up: jax.Array, down: jax.Array, *, backend: Backend) -> jax.Array:
    """down(silu(gate x) * up x). `gate_up` comes from `interleave_rows(gate, up)`."""
    if backend is Backend.REFERENCE or x.shape[0] > MAX_KERNEL_TOKENS:
        hidden = swiglu(linear_reference(x, gate_up).astype(x.dtype))
        return linear_reference(hidden, down).astype(x.dtype)
    require_bfloat16("a dense MLP", x, gate_up, down)
    if x.shape[1] % 64 or down.shape[1] % 64:
        raise KernelUnavailableError(
            f"the MLP kernel takes widths in multiples of 64 per rank, not {list(down.shape)}"
        )
    hidden_shape = jax.ShapeDtypeStruct((x.shape[0], down.shape[1]), x.dtype)
    results = (jax.ShapeDtypeStruct(x.shape, x.dtype), hidden_shape)
    return native.cuda_call("glm_gated_mlp", results)(x, gate_up, down)[0]


def interleave_rows(gate: jax.Array, up: jax.Array) -> jax.Array:
    """Gate rows at even places and up rows at odd ones, so that one thread sees both of a pair."""
    return jnp.stack([gate, up], axis=1).reshape(-1, gate.shape[1])


def swiglu(pairs: jax.Array) -> jax.Array:
    """[T, 2 I] of alternating gate and up values to [T, I]."""
    gate, up = pairs[:, 0::2].astype(jnp.float32), pairs[:, 1::2].astype(jnp.float32)
    return (jax.nn.silu(gate) * up).astype(pairs.dtype)


def require_bfloat16(what: str, *arrays: jax.Array) -> None:
    for array in arrays:
        if array.dtype != jnp.bfloat16:
            raise KernelUnavailableError(f"the kernel for {what} takes bfloat16, not {array.dtype}")
