"""One layer's part of an array that is stacked over layers, named without copying it."""

import dataclasses

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerSlice:
    """`stack[index]`. The index is traced, so that all layers of a kind share one trace."""

    stack: jax.Array
    index: jax.Array | np.int32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.stack.dtype


# Ops take their weights and caches in either form.
Operand = jax.Array | LayerSlice


def as_array(x: Operand) -> jax.Array:
    """For a plain product. On a GPU, XLA hands cuBLAS the slice's address and makes no copy."""
    if isinstance(x, LayerSlice):
        return jax.lax.dynamic_index_in_dim(x.stack, x.index, keepdims=False)
    return x


def read_layer(x: Operand, after: jax.Array) -> jax.Array:
    """For XLA's generated kernels. Given a constant index, it would compile one for each layer.

    Waiting for the activations `after` keeps it from reading all layers in one early kernel.
    """
    if isinstance(x, LayerSlice):
        index, _ = jax.lax.optimization_barrier((x.index, after))
        return jax.lax.dynamic_index_in_dim(
            x.stack, index, keepdims=False, allow_negative_indices=False
        )
    return x


def gather(x: Operand, *indices: jax.Array) -> jax.Array:
    """`x[indices]` along the leading axes, clipped to them. Only those parts are read."""
    if isinstance(x, LayerSlice):
        return x.stack.at[x.index, *indices].get(mode="clip")
    return x.at[indices].get(mode="clip")


def scatter(x: Operand, indices: tuple[jax.Array, ...], values: jax.Array) -> Operand:
    """`x` with `values` at `indices`, of which those past the end are dropped."""
    if isinstance(x, LayerSlice):
        return LayerSlice(x.stack.at[x.index, *indices].set(values, mode="drop"), x.index)
    return x.at[indices].set(values, mode="drop")
