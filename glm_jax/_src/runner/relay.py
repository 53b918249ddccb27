"""Moves arrays between pipeline stages."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from glm_jax._src.weights.placement import AXIS, assemble


def relay(arrays: Any, like: Any, source: Mesh, target: Mesh) -> Any:
    """Sends each rank's arrays to the same rank of `target`, where they are shaped as `like`.

    Every process calls it. `arrays` is None outside `source`, the result outside `target`.
    """
    if not (source.local_devices or target.local_devices):
        return None
    if len(source.local_devices) == source.size and len(target.local_devices) == target.size:
        return jax.device_put(arrays, jax.tree.map(lambda leaf: leaf.sharding, like))

    link = Mesh(np.stack([source.devices, target.devices]), ("end", AXIS))
    both_ends = NamedSharding(link, PartitionSpec(("end", AXIS)))
    shapes, tree = jax.tree.flatten(like)
    sent = jax.tree.leaves(arrays)
    stacked = []
    for index, shape in enumerate(shapes):
        own_shape = shape.sharding.shard_shape(shape.shape)
        own = [shard.data for shard in sent[index].addressable_shards] if sent else []
        own += [_blank(own_shape, shape.dtype, device) for device in target.local_devices]
        whole = (link.size * own_shape[0], *own_shape[1:])
        stacked.append(assemble(jax.ShapeDtypeStruct(whole, shape.dtype, sharding=both_ends), own))
    arrived = _permute(link)(stacked)
    if not target.local_devices:
        return None
    return jax.tree.unflatten(
        tree,
        (
            assemble(
                shape, [s.data for s in array.addressable_shards if s.device in target.devices]
            )
            for shape, array in zip(shapes, arrived, strict=True)
        ),
    )


@functools.lru_cache(maxsize=256)
def _blank(shape: tuple[int, ...], dtype: np.dtype, device: jax.Device) -> jax.Array:
    """A receiver's operand, which the permutation ignores."""
    return jax.device_put(np.zeros(shape, dtype), device)


@functools.cache
def _permute(link: Mesh) -> Any:
    spec = PartitionSpec(link.axis_names)
    send = functools.partial(jax.lax.ppermute, axis_name="end", perm=[(0, 1)])
    return jax.jit(jax.shard_map(send, mesh=link, in_specs=spec, out_specs=spec))
