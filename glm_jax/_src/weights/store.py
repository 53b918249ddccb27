"""One rank's packed weights, stacked over layers so that a step takes few arguments.

Arrays of one name, shape and type share a stack. So layers whose experts differ in format, or of
which only some have an indexer, each find their own.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.core.xla_settings import compiler_options
from glm_jax._src.ops.fp8_matrix import Fp8Matrix
from glm_jax._src.ops.layer_slice import LayerSlice, Operand
from glm_jax._src.weights.description import Arrays, Group
from glm_jax._src.weights.placement import (
    PER_RANK,
    REPLICATED,
    abstract_shapes,
    device_zeros,
    join_ranks,
    local_ranks,
)
from glm_jax._src.weights.source import WeightSource

# Experts are packed this many at a time, so that temporaries stay small beside a full device.
_EXPERTS_PER_PASS = 8

# A module's packed arrays, by name.
ModuleWeights = Mapping[str, Operand]


class Place(NamedTuple):
    stack: int
    layer: int


class WeightStore:
    """Knows where each packed array lies. `shapes` are one rank's; the caller holds the stacks."""

    def __init__(self, config: ModelConfig, groups: Sequence[Group], abstract: WeightSource):
        """Reading every group from the `abstract` source checks all its tensors."""
        self.config, self.groups = config, list(groups)
        # For each group, by the name of its packed array.
        self.places: list[dict[str, Place]] = []
        # For each group, the weights that are read in FP8.
        self.fp8_keys: list[frozenset[str]] = []
        layers: dict[tuple[str, jax.ShapeDtypeStruct], int] = {}
        for group, tensors in zip(groups, jax.eval_shape(lambda: _read_all(groups, abstract))):
            self.fp8_keys.append(frozenset(k for k in tensors if isinstance(tensors[k], Fp8Matrix)))
            self.places.append({})
            for key in _pack.eval_shape(group.pack, config, tensors).items():
                layers[key] = layers.get(key, 0) + 1
                self.places[-1][key[0]] = Place(list(layers).index(key), layers[key] - 1)
        self.shapes = [
            jax.ShapeDtypeStruct((count, *like.shape), like.dtype)
            for (_, like), count in layers.items()
        ]

    def modules(self, stacks: Sequence[Any]) -> dict[str, ModuleWeights]:
        """Each module's layer of each of its stacks."""
        modules: dict[str, dict[str, Operand]] = collections.defaultdict(dict)
        for group, places in zip(self.groups, self.places):
            for name, (stack, layer) in places.items():
                modules[group.module][name] = LayerSlice(stacks[stack], np.int32(layer))
        return dict(modules)

    def load(
        self, source: Callable[[int], WeightSource], mesh: Mesh, on_group: Callable[[], object]
    ) -> list[jax.Array]:
        """Makes the stacks, and fills those of this process from the `source` of each rank."""
        stacks, ranks = self.allocate(mesh), local_ranks(mesh)
        sources = {device: source(rank) for rank, device in ranks.items()}
        for number in self._loading_order():
            group, by_rank = self.groups[number], []
            for device, own in sources.items():
                with jax.default_device(device):
                    by_rank.append(jax.device_put(group.read(own), device))
            self.write(stacks, number, join_ranks(by_rank, mesh))
            # Running ahead of the device would hold several layers' unpacked weights at once.
            if group.has_experts:
                jax.block_until_ready(stacks)
            on_group()
        return jax.block_until_ready(stacks)

    def _loading_order(self) -> list[int]:
        """One group of each kind goes first, to compile before the steps take every core."""
        kinds = [tuple(place.stack for place in places.values()) for places in self.places]
        return sorted(range(len(kinds)), key=lambda number: kinds.index(kinds[number]) < number)

    def allocate(self, mesh: Mesh) -> list[jax.Array]:
        return device_zeros(abstract_shapes(self.shapes, mesh, PER_RANK))

    def write(self, stacks: list[jax.Array], number: int, tensors: Mapping[str, Any]) -> None:
        """Packs the `PER_RANK` tensors of group `number` into their stacks, in place.

        The stacks that it touches are donated, and replaced in the list.
        """
        group, places = self.groups[number], self.places[number]
        own = {name: stacks[place.stack] for name, place in places.items()}
        layers = {name: np.int32(place.layer) for name, place in places.items()}
        sharding: Any = stacks[0].sharding
        write = _writer(group.pack, group.has_experts, self.config, sharding.mesh)
        for name, stack in write(own, layers, tensors).items():
            stacks[places[name].stack] = stack


def read_unstacked(config: ModelConfig, groups: Iterable[Group], source: WeightSource) -> Arrays:
    """The packed arrays of one module, for running it alone."""
    packed: Arrays = {}
    for group in groups:
        packed |= _pack(group.pack, config, group.read(source))
    return packed


def _read_all(groups: Iterable[Group], source: WeightSource) -> list[dict[str, Any]]:
    return [group.read(source) for group in groups]


@jax.jit(static_argnums=(0, 1))
def _pack(pack: Callable[..., Arrays], config: ModelConfig, tensors: Any) -> Arrays:
    return pack(config, **tensors)


@functools.lru_cache(maxsize=256)
def _writer(
    pack: Callable[..., Arrays], has_experts: bool, config: ModelConfig, mesh: Mesh
) -> Callable[..., Arrays]:
    def write(*arguments: Any) -> Arrays:
        return (_write_experts if has_experts else _write)(pack, config, *arguments)

    specs = (PER_RANK, REPLICATED, PER_RANK)
    sharded = jax.shard_map(write, mesh=mesh, in_specs=specs, out_specs=PER_RANK, check_vma=False)
    return jax.jit(
        sharded,
        donate_argnums=0,
        out_shardings=NamedSharding(mesh, PER_RANK),
        compiler_options=compiler_options(mesh.devices.flat[0].platform, "none"),
    )


def _write(
    pack: Callable[..., Arrays], config: ModelConfig, stacks: Arrays, layers: Any, tensors: Any
) -> Arrays:
    return {
        name: jax.lax.dynamic_update_index_in_dim(stacks[name], array, layers[name], 0)
        for name, array in pack(config, **tensors).items()
    }


def _write_experts(
    pack: Callable[..., Arrays], config: ModelConfig, stacks: Arrays, layers: Any, tensors: Any
) -> Arrays:
    size = math.gcd(config.n_routed_experts, _EXPERTS_PER_PASS)

    def write_some(turn: jax.Array, stacks: Arrays) -> Arrays:
        first = turn * size
        some = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, size), tensors)
        return {
            name: jax.lax.dynamic_update_slice(
                stacks[name], array[None], (layers[name], first, *[0] * (array.ndim - 1))
            )
            for name, array in pack(config, **some).items()
        }

    return jax.lax.fori_loop(0, config.n_routed_experts // size, write_some, stacks)
