"""A caller's named arrays as a source of weights: checked, and sorted into the groups that pack."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from glm_jax._src.core.errors import CheckpointError
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.weights.description import ExpertMatrices, Group, model_groups
from glm_jax._src.weights.names import Parameter, expert_module, parameter_name
from glm_jax._src.weights.placement import automatic
from glm_jax._src.weights.source import WeightSource

Array = jax.Array | np.ndarray
_FLOAT_TYPES = (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
_QUANTIZED = (
    "Give unquantized weights, which the engine quantizes; GlmForCausalLM.from_pretrained decodes "
    "a quantized checkpoint"
)


class Piece(NamedTuple):
    """Some or all tensors of one group, or of one expert of it. Each is whole, not a rank's."""

    group: Group
    expert: int
    tensors: dict[str, Array]


class _Target(NamedTuple):
    """What a name stands for."""

    group: int
    # -1 for all experts in one stack, and 0 where there are none.
    expert: int
    # In the group's `weights`. A stack of gate and up has two.
    keys: tuple[str, ...]
    shape: tuple[int, ...]


class ArraySource:
    """Lives as long as the engine, since an update may build on those before it."""

    def __init__(self, config: ModelConfig, original: WeightSource, *, has_mtp: bool) -> None:
        """`original` gives the whole tensors that the engine was loaded with."""
        self._groups = model_groups(config, has_mtp=config.num_nextn_predict_layers > 0)
        # The MTP layer comes last. An engine that does not draft checks it, and passes over it.
        self._num_used = len(model_groups(config, has_mtp=has_mtp))
        self._original = original
        self._targets = dict(_targets(self._groups))
        # The latest of each tensor that packing folds into another, on the host.
        self._unfolded: dict[Any, Array] = {}
        self._missing: dict[tuple[int, int, str], str] = {}

    @property
    def missing(self) -> list[str]:
        """The tensors that have not been given since `forget`."""
        return list(self._missing.values())

    def forget(self) -> None:
        """Notes that the engine's weights can no longer be trusted."""
        self._missing = {
            (target.group, target.expert, target.keys[0]): name
            for name, target in self._targets.items()
            if target.expert >= 0 and target.group < self._num_used
        }

    def check(self, weights: Any) -> Iterable[Any]:
        """Returns (name, array) pairs for `pieces`. A mapping is checked in full, right now."""
        if isinstance(weights, str | bytes) or not isinstance(weights, Iterable):
            raise CheckpointError(
                "weights must be a GlmForCausalLM, a mapping from names to arrays, or an iterator "
                f"of (name, array); got {weights!r:.80}"
            )
        if not isinstance(weights, Mapping):
            return weights
        targets = {name: self._target(name, weights[name]) for name in weights}
        in_order = sorted((target, name) for name, target in targets.items() if target)
        return ((name, weights[name]) for _, name in in_order)

    def pieces(self, pairs: Iterable[Any]) -> Iterator[Piece]:
        """Holds a tensor only until its group is complete, or one of another group comes."""
        held: dict[_Target, Array] = {}
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise CheckpointError(f"expected a (name, array) pair, not {pair!r:.80}")
            if (target := self._target(*pair)) is None:
                continue
            if held and next(iter(held))[:2] != target[:2]:
                yield from self._flush(held)
            # The caller may fill the same host buffer again.
            held[target] = pair[1].copy() if isinstance(pair[1], np.ndarray) else pair[1]
            del pair
            if sum(len(each.keys) for each in held) == len(self._groups[target.group].weights):
                yield from self._flush(held)
        if held:
            yield from self._flush(held)

    def _target(self, name: Any, value: Any) -> _Target | None:
        if isinstance(value, Mapping):
            raise CheckpointError(
                f"{name!r:.200} is nested, as in nnx.state(model). Give the model itself, or "
                "whole names, as in its state_dict()"
            )
        if (target := self._targets.get(name) if isinstance(name, str) else None) is None:
            hint = f". {_QUANTIZED}" if "scale" in str(name) or "packed" in str(name) else ""
            raise CheckpointError(f"the model has no weight {name!r:.200}{hint}")
        if not isinstance(value, jax.Array | np.ndarray) or isinstance(value, jax.core.Tracer):
            raise CheckpointError(
                f"{name} must be a JAX or numpy array, not {type(value).__name__}"
            )
        if isinstance(value, jax.Array) and (value.is_deleted() or not value.is_fully_addressable):
            raise CheckpointError(f"{name} has been donated, or is partly in another process")
        if value.dtype not in _FLOAT_TYPES:
            raise CheckpointError(f"{name} is {value.dtype}. {_QUANTIZED}")
        if value.shape != target.shape:
            raise CheckpointError(
                f"{name} has shape {list(value.shape)}, but the model's is {list(target.shape)}"
            )
        return target if target.group < self._num_used else None

    def _flush(self, held: dict[_Target, Array]) -> Iterator[Piece]:
        number, expert, _, shape = next(iter(held))
        group = self._groups[number]
        for each in range(shape[0]) if expert < 0 else [expert]:
            if expert < 0:
                tensors = {
                    key: _unstack(stack, each, part, len(target.keys))
                    for target, stack in held.items()
                    for part, key in enumerate(target.keys)
                }
            else:
                tensors = {target.keys[0]: value for target, value in held.items()}
            yield Piece(group, each, tensors | self._fold_partners(group, tensors))
            for key in tensors:
                self._missing.pop((number, each, key), None)
        held.clear()

    def _fold_partners(self, group: Group, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """A product cannot be taken apart again, so a factor that is not given comes from here."""
        needed: list[str] = []
        for factor, matrices in group.folds:
            for key in tensors.keys() & {factor, *matrices}:
                self._unfolded[group.weights[key]] = np.array(tensors[key])
                needed += matrices if key == factor else [factor]
        weights = {key: group.weights[key] for key in needed if key not in tensors}
        with jax.set_mesh(None):
            return {
                key: self._unfolded[w] if w in self._unfolded else w.read(self._original)  # type: ignore[misc]
                for key, w in weights.items()
            }


def _targets(groups: Iterable[Group]) -> Iterator[tuple[str, _Target]]:
    for number, group in enumerate(groups):
        by_parameter: dict[str, list[str]] = {}
        for key, weight in group.weights.items():
            by_parameter.setdefault(parameter_name(weight), []).append(key)
            if isinstance(weight, ExpertMatrices):
                for expert in range(weight.num_experts):
                    name = f"{expert_module(weight, expert)}.weight"
                    yield name, _Target(number, expert, (key,), weight.shape)
        for name, keys in by_parameter.items():
            shape = Parameter(tuple(group.weights[key] for key in keys)).shape
            yield name, _Target(number, -1 if group.has_experts else 0, tuple(keys), shape)


def _unstack(stack: Array, expert: int, part: int, parts: int) -> Array:
    if isinstance(stack, np.ndarray):
        return np.split(stack[expert], parts)[part]
    with jax.set_mesh(None):
        sharding: Any = stack.sharding
        if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
            # On explicit axes, JAX refuses to cut across shards.
            shards = [shard.data for shard in stack.addressable_shards]
            sharding = NamedSharding(automatic(cast(Mesh, sharding.mesh)), sharding.spec)
            stack = jax.make_array_from_single_device_arrays(stack.shape, sharding, shards)
        return _unstack_on_device(stack, expert, part, parts)


@jax.jit(static_argnums=(2, 3))
def _unstack_on_device(stack: jax.Array, expert: int, part: int, parts: int) -> jax.Array:
    return jnp.split(stack[expert], parts)[part]
