"""Quantizes and packs a caller's tensors on the device, and writes them over a store's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.core.xla_settings import compiler_options
from glm_jax._src.ops.moe.packing import format_of
from glm_jax._src.ops.moe.stored import ExpertFormat, StoredExperts
from glm_jax._src.weights import quantize
from glm_jax._src.weights.arrays import Array, Piece
from glm_jax._src.weights.description import Arrays, Vector, Weight
from glm_jax._src.weights.placement import AXIS, PER_RANK, REPLICATED
from glm_jax._src.weights.source import Split
from glm_jax._src.weights.store import WeightStore

# Running further ahead of the device would hold too many of the caller's tensors at once.
_EXPERTS_IN_FLIGHT = 8
# In no float type is any of its bytes zero.
_MARK = 1.1


class _Kind(NamedTuple):
    """All that a program depends on. Groups of one kind share it, whatever tensors are given."""

    pack: Callable[..., Arrays]
    config: ModelConfig
    splits: tuple[tuple[str, Split], ...]
    expert_format: ExpertFormat | None
    fp8_keys: frozenset[str]
    ranks: int
    dtype: np.dtype
    mesh: Mesh


class Rewriter:
    def __init__(self, store: WeightStore, mesh: Mesh, ranks: int, dtype: np.dtype) -> None:
        self._store, self._mesh, self._ranks, self._dtype = store, mesh, ranks, dtype
        self._numbers = {group.first_weight: n for n, group in enumerate(store.groups)}
        # A tensor that is not given is stood in for, in the type that it had the last time.
        self._last_dtypes: dict[tuple[_Kind, str], np.dtype] = {}

    def write(self, stacks: list[jax.Array], piece: Piece) -> None:
        """Donates the stacks that it touches, and replaces them in the list."""
        group, given = piece.group, piece.tensors
        if (number := self._numbers.get(group.first_weight)) is None:
            return  # It belongs to another pipeline stage.
        places = dict(sorted(self._store.places[number].items()))
        own = {name: stacks[place.stack] for name, place in places.items()}
        splits = {key: getattr(weight, "split", None) for key, weight in group.weights.items()}
        kind = _Kind(
            group.pack,
            self._store.config,
            tuple(splits.items()),
            format_of(own["expert_down"]) if group.has_experts else None,
            self._store.fp8_keys[number],
            self._ranks,
            self._dtype,
            self._mesh,
        )
        tensors = {}
        for key, weight in group.weights.items():
            sharding = NamedSharding(self._mesh, _spec(splits[key]))
            dtype = self._last_dtypes.get((kind, key), self._dtype)
            tensors[key] = _send(given[key] if key in given else _zeros(weight, dtype), sharding)
            self._last_dtypes[kind, key] = tensors[key].dtype
        layers = [place.layer for place in places.values()]
        numbers = np.array([piece.expert, *layers, *(key in given for key in splits)], np.int32)
        written = _program(kind)(own, numbers, tensors)
        for name, stack in written.items():
            stacks[places[name].stack] = stack
        if piece.expert % _EXPERTS_IN_FLIGHT == 0:
            jax.block_until_ready(written)


def _zeros(weight: Weight, dtype: np.dtype) -> np.ndarray:
    return np.zeros(weight.size if isinstance(weight, Vector) else weight.shape, dtype)


def _spec(split: Split) -> PartitionSpec:
    return REPLICATED if split is None else PartitionSpec(*[None] * split, AXIS)


def _send(x: Array, sharding: NamedSharding) -> jax.Array:
    """JAX would go by way of the host between shards of different shapes, but not from a whole."""
    source: Any = getattr(x, "sharding", None)
    # An update sends 60,000 tensors, and `device_put` is slow even where nothing moves.
    if source == sharding:
        return cast(jax.Array, x)
    if sharding.num_devices == 1 and source == SingleDeviceSharding(*sharding.device_set):
        return jax.make_array_from_single_device_arrays(x.shape, sharding, [cast(jax.Array, x)])
    is_spread = isinstance(source, NamedSharding) and source.num_devices > 1
    if is_spread and source.shard_shape(x.shape) != sharding.shard_shape(x.shape):
        x = jax.device_put(x, NamedSharding(source.mesh, REPLICATED)).addressable_data(0)
    return jax.device_put(x, sharding)


@functools.lru_cache(maxsize=256)
def _program(kind: _Kind) -> Callable[..., Arrays]:
    splits = dict(kind.splits)
    specs = {key: _spec(split) for key, split in splits.items()}

    def own(key: str, x: jax.Array) -> jax.Array:
        """Under `--single-rank`, one device stands for the first of several."""
        if (axis := splits[key]) is None:
            return x
        return jax.lax.slice_in_dim(x, 0, x.shape[axis] // kind.ranks * kind.mesh.size, axis=axis)

    def rewrite(stacks: Arrays, numbers: jax.Array, tensors: Arrays) -> Arrays:
        # These scales depend on more than one rank's slice.
        scales: Arrays = {}
        scale_specs: Any = REPLICATED
        if kind.expert_format == "nvfp4":
            scales = {key: quantize.largest_size(x) for key, x in tensors.items()}
        elif kind.expert_format == "fp8":
            scales = {key: own(key, quantize.fp8_scales(x)) for key, x in tensors.items()}
            scale_specs = specs
        return jax.shard_map(
            functools.partial(_rewrite_rank, kind),
            mesh=kind.mesh,
            in_specs=(PER_RANK, REPLICATED, specs, scale_specs),
            out_specs=PER_RANK,
            check_vma=False,
        )(stacks, numbers, {key: own(key, x) for key, x in tensors.items()}, scales)

    return jax.jit(
        rewrite,
        donate_argnums=0,
        out_shardings=NamedSharding(kind.mesh, PER_RANK),
        compiler_options=compiler_options(kind.mesh.devices.flat[0].platform, "none"),
    )


def _rewrite_rank(
    kind: _Kind, stacks: Arrays, numbers: jax.Array, tensors: Arrays, scales: Arrays
) -> Arrays:
    """`numbers` holds the expert, each stack's layer, and whether each tensor is given."""
    stored = {key: _as_stored(kind, key, x, scales.get(key)) for key, x in tensors.items()}
    packed = kind.pack(kind.config, **stored)
    # Packing only moves values about. So packing marks in their place shows where each one lands.
    marks = {
        key: jax.tree.map(functools.partial(_mark, is_given), stored[key])
        for (key, _), is_given in zip(kind.splits, numbers[1 + len(stacks) :], strict=True)
    }
    marked = kind.pack(kind.config, **marks)
    written = {}
    for (name, stack), layer in zip(sorted(stacks.items()), numbers[1:]):
        new, corner = packed[name][None], (layer, numbers[0], *[0] * (stack.ndim - 2))
        if len(tensors) > 1:
            new = _merge(marked[name][None], new, jax.lax.dynamic_slice(stack, corner, new.shape))
        written[name] = jax.lax.dynamic_update_slice(stack, new, corner)
    return written


def _as_stored(kind: _Kind, key: str, x: jax.Array, scale: Any) -> Any:
    """As a `WeightSource` would hand it over."""
    if key in kind.fp8_keys:
        return quantize.to_fp8_matrix(x.astype(kind.dtype))
    if kind.expert_format is None:
        return x.astype(jnp.float32 if x.ndim == 1 else kind.dtype)
    if kind.expert_format == "nvfp4":
        expert = StoredExperts("nvfp4", *quantize.to_nvfp4(x, scale))
    elif kind.expert_format == "fp8":
        expert = StoredExperts("fp8", quantize.to_fp8(x, scale), scale, None)
    else:
        expert = StoredExperts("dense", x.astype(kind.dtype), None, None)
    return jax.tree.map(lambda part: part[None], expert)


def _mark(is_given: jax.Array, like: jax.Array) -> jax.Array:
    value = is_given * (0xFF if like.dtype == jnp.uint8 else np.float32(_MARK))
    return jnp.full(like.shape, value.astype(like.dtype))


def _merge(marked: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    if new.dtype != jnp.uint32:
        return jnp.where(marked != 0, new, old)
    # A word of quantized experts may hold bytes of both gate and up.
    mask = jnp.zeros_like(marked)
    for byte in np.array([0xFF, 0xFF00, 0xFF0000, 0xFF000000], np.uint32):
        mask |= jnp.where(marked & byte != 0, byte, np.uint32(0))
    return new & mask | old & ~mask
