"""How the public model lies on a mesh: weights split along one axis, the batch along the rest."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from glm_jax._src.core.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Placement:
    """With no mesh, everything is on the default device."""

    mesh: Mesh | None = None
    tp_axis: str | None = None

    def __post_init__(self) -> None:
        if self.mesh is not None and self.tp_axis not in (None, *self.mesh.axis_names):
            raise ConfigError(
                f"the mesh has no axis {self.tp_axis!r}, only {self.mesh.axis_names}. Give tp_axis "
                "the axis that splits the weights, or None to keep them whole"
            )

    @property
    def ranks(self) -> int:
        return 1 if self.mesh is None or self.tp_axis is None else self.mesh.shape[self.tp_axis]

    def rank(self, device: jax.Device) -> int:
        if self.mesh is None or self.tp_axis is None:
            return 0
        (place,) = np.argwhere(self.mesh.devices == device)
        return int(place[self.mesh.axis_names.index(self.tp_axis)])

    def weight_sharding(self, split: int | None) -> NamedSharding | None:
        if self.mesh is None:
            return None
        spec = () if split is None else (*[None] * split, self.tp_axis)
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def batch_shards(self, batch: int) -> int:
        """A batch that does not divide over the other axes is whole on every device."""
        shards = 1 if self.mesh is None else self.mesh.size // self.ranks
        return 1 if batch % shards else shards

    def run(self, function: Callable[..., Any], model: Any, inputs: Any, *static: Any) -> Any:
        """`function(model, inputs, *static)`. Inputs and results have the batch axis first."""
        if self.mesh is None:
            return function(model, inputs, *static)
        return _run_on_mesh(self.mesh, self, function, static, model, inputs)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _run_on_mesh(
    mesh: Mesh,
    placement: Placement,
    function: Callable[..., Any],
    static: tuple[Any, ...],
    model: Any,
    inputs: Any,
) -> Any:
    """XLA shards all that follows from the inputs and the weights, on explicit axes too."""
    is_split = placement.batch_shards(len(jax.tree.leaves(inputs)[0])) > 1
    axes = [name for name in mesh.axis_names if is_split and name != placement.tp_axis]

    def partitioned(model: Any, inputs: Any) -> Any:
        inputs = jax.lax.with_sharding_constraint(inputs, PartitionSpec(tuple(axes)))
        return function(model, inputs, *static)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        if mesh.explicit_axes:
            results = PartitionSpec(tuple(name for name in axes if name in mesh.explicit_axes))
            partitioned = jax.sharding.auto_axes(partitioned, out_sharding=results)
        return partitioned(model, inputs)
