"""Global arrays out of ranks' own arrays.

Modules and steps only ever see one rank's shapes. An array that differs between ranks is the
ranks' arrays laid end to end on axis 0 (`PER_RANK`), whatever the axis on which it was split. So
no table of partition specs exists, and a rank may repack its slice as its kernels like.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

AXIS = "tp"
PER_RANK = PartitionSpec(AXIS)
REPLICATED = PartitionSpec()


def abstract_shapes(shapes: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
    """The global shapes and shardings of arrays that have `shapes` on each rank."""

    def widen(leaf: Any) -> jax.ShapeDtypeStruct:
        shape = (mesh.size * leaf.shape[0], *leaf.shape[1:]) if spec == PER_RANK else leaf.shape
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(widen, shapes)


def shardings_of(shapes: Any) -> Any:
    return jax.tree.map(lambda like: like.sharding, shapes)


def assemble(like: jax.ShapeDtypeStruct, own: Sequence[jax.Array]) -> jax.Array:
    """A global array from those of this process's devices, without a copy."""
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, list(own))


def own_copy(array: jax.Array) -> jax.Array:
    """This process's first copy of a replicated array."""
    return array.addressable_data(0)


def automatic(mesh: Mesh) -> Mesh:
    """The same mesh, with XLA choosing the shardings along every axis."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def local_ranks(mesh: Mesh) -> dict[int, jax.Device]:
    """This process's devices of a mesh with the one axis, by rank."""
    return {rank: d for rank, d in enumerate(mesh.devices) if d in mesh.local_devices}


def join_ranks(by_rank: Sequence[Any], mesh: Mesh) -> Any:
    """`PER_RANK` arrays from a pytree for each of `local_ranks`, each on that rank's device."""
    return jax.tree.map(
        lambda *own: assemble(abstract_shapes(own[0], mesh, PER_RANK), own), *by_rank
    )


def device_zeros(shapes: Any) -> Any:
    """Arrays of these shapes and shardings, made on their devices."""
    leaves, tree = jax.tree.flatten(shapes)
    return jax.tree.unflatten(tree, _zeros_program(tuple(leaves))())


@functools.lru_cache(maxsize=64)
def _zeros_program(shapes: tuple[jax.ShapeDtypeStruct, ...]) -> Callable[[], list[jax.Array]]:
    # Compiled here, so that no setting of a later caller's thread compiles it again.
    zeros = jax.jit(
        lambda: [jnp.zeros(like.shape, like.dtype) for like in shapes],
        out_shardings=shardings_of(list(shapes)),
    )
    return zeros.lower().compile()
