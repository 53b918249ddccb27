"""The public model's weights on their way in and out, by the description that the engine reads."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from glm_jax._src.core.errors import CheckpointError, ConfigError
from glm_jax._src.core.json_file import read_json_object
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.nn.layers import Linear
from glm_jax._src.nn.placement import Placement
from glm_jax._src.weights import audit, writer
from glm_jax._src.weights.checkpoint import CheckpointSource
from glm_jax._src.weights.description import ExpertMatrices, Vector, Weight, layer_name
from glm_jax._src.weights.names import Parameter, expert_module, parameters
from glm_jax._src.weights.placement import automatic
from glm_jax._src.weights.shards import Checkpoint

_COMPANION_FILES = (
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_USABLE_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a model came from. Hashable, since it is part of the module's static structure."""

    config: ModelConfig
    config_json: str
    folder: Path | None

    @classmethod
    def of_folder(cls, folder: Path) -> Self:
        text = json.dumps(read_json_object(folder / "config.json"))
        return cls(ModelConfig.from_folder(folder), text, folder.absolute())

    @classmethod
    def of_config(cls, raw: Mapping[str, Any]) -> Self:
        if not isinstance(raw, Mapping):
            raise ConfigError(
                f"config must be a dict, the contents of a config.json, not a {type(raw).__name__}"
            )
        return cls(ModelConfig.from_dict(raw), json.dumps(dict(raw)), None)

    def companions(self) -> dict[str, bytes]:
        """The files that go with the weights, by name."""
        paths = [self.folder / name for name in _COMPANION_FILES] if self.folder else []
        return {path.name: path.read_bytes() for path in paths if path.exists()}


def load(
    config: ModelConfig, checkpoint: Checkpoint, dtype: DTypeLike, placement: Placement
) -> dict[str, jax.Array]:
    """Each device reads only its own slices."""
    config.check_tensor_parallel(placement.ranks)
    has_mtp = config.num_nextn_predict_layers > 0 and checkpoint.has_prefix(
        f"{layer_name(config.num_hidden_layers)}."
    )
    audit.check_tensors(checkpoint, config, has_mtp=has_mtp)

    def read(weight: Weight, rank: int, dtype: np.dtype) -> jax.Array:
        source = CheckpointSource(checkpoint, rank, placement.ranks, dtype)
        if not isinstance(weight, ExpertMatrices):
            return weight.read(source).astype(dtype)
        names = (expert_module(weight, expert) for expert in range(weight.num_experts))
        return jnp.stack([source.matrix(name, weight.shape, weight.split) for name in names])

    def assemble(name: str, parameter: Parameter) -> jax.Array:
        kind, sharding = _dtype_of(name, dtype), placement.weight_sharding(parameter.split)
        if sharding is None or placement.mesh is None:
            return _join([read(part, 0, kind) for part in parameter.parts])
        mesh = automatic(placement.mesh)
        automatic_sharding, parts = NamedSharding(mesh, sharding.spec), []
        for part in parameter.parts:
            slices = []
            for device in sharding.addressable_devices:
                with jax.default_device(device):
                    slices.append(jax.device_put(read(part, placement.rank(device), kind), device))
            shape = Parameter((part,)).shape
            parts.append(
                jax.make_array_from_single_device_arrays(shape, automatic_sharding, slices)
            )
        with jax.set_mesh(mesh):
            joined = jax.jit(_join, out_shardings=automatic_sharding)(parts)
        return jax.device_put(joined, sharding)

    with jax.set_mesh(None):
        return {name: assemble(name, p) for name, p in parameters(config, has_mtp=has_mtp).items()}


def initialize(
    config: ModelConfig, dtype: DTypeLike, placement: Placement, rngs: nnx.Rngs
) -> dict[str, jax.Array]:
    """Matrices are normal with variance 1 / inputs, norms are 1, and biases 0."""
    if not isinstance(rngs, nnx.Rngs):
        raise ConfigError(f"rngs must be like nnx.Rngs(0), not a {type(rngs).__name__}")
    config.check_tensor_parallel(placement.ranks)
    weights = {}
    for name, parameter in parameters(config, has_mtp=config.num_nextn_predict_layers > 0).items():
        shape, kind = parameter.shape, _dtype_of(name, dtype)
        if isinstance(parameter.parts[0], Vector):
            value = jnp.full(shape, not name.endswith("bias"), kind)
        else:
            inputs = 1 if name == "model.embed_tokens.weight" else shape[-1]
            value = jax.random.normal(rngs.params(), shape, kind) * inputs**-0.5
        weights[name] = jax.device_put(value, placement.weight_sharding(parameter.split))
    return weights


def parameter_dtype(dtype: DTypeLike, param_dtype: DTypeLike | None) -> DTypeLike:
    """`param_dtype`, or else `dtype`. A cast to a quantized type would ruin the weights."""
    stored = dtype if param_dtype is None else param_dtype
    for name, kind in (("dtype", dtype), ("param_dtype", stored)):
        try:
            usable = jnp.dtype(kind) in _USABLE_DTYPES
        except TypeError:
            usable = False
        if not usable:
            raise ConfigError(f"{name} must be bfloat16, float16, float32 or float64, not {kind!r}")
    return stored


def _dtype_of(name: str, dtype: DTypeLike) -> np.dtype:
    return jnp.dtype(jnp.float32 if name.endswith("e_score_correction_bias") else dtype)


def _join(parts: list[jax.Array]) -> jax.Array:
    return parts[0] if len(parts) == 1 else jnp.concatenate(parts, axis=1)


class StateDict(Mapping[str, jax.Array]):
    """A view of a model's weights. An adapter is merged when its weight is looked up."""

    def __init__(self, model: Any, config: ModelConfig, *, has_mtp: bool) -> None:
        self._model, self.has_mtp = model, has_mtp
        self.parameters = parameters(config, has_mtp=has_mtp)

    def __iter__(self) -> Iterator[str]:
        return iter(self.parameters)

    def __len__(self) -> int:
        return len(self.parameters)

    def __getitem__(self, name: str) -> jax.Array:
        if name not in self.parameters:
            raise KeyError(name)
        *path, leaf = name.split(".")
        module = functools.reduce(
            lambda at, step: at[int(step)] if step.isdigit() else getattr(at, step),
            path,
            self._model,
        )
        return _merged(name, module, leaf)


def _merged(name: str, module: Any, leaf: str) -> jax.Array:
    if isinstance(module, nnx.LoRA) and isinstance(module.base_module, Linear | nnx.LoRA):
        base = _merged(name, module.base_module, leaf)
        change = jnp.matmul(module.lora_a[...], module.lora_b[...], precision="highest")
        return (base + change.T).astype(base.dtype)
    if not isinstance(variable := getattr(module, leaf, None), nnx.Variable):
        raise ConfigError(
            f"{name} belongs to a {type(module).__name__}, which has no {leaf}. Of adapters, only "
            "nnx.LoRA around a linear layer can be merged"
        )
    return variable[...]


def save(folder: Path, origin: Origin, state: StateDict, *, overwrite: bool) -> None:
    config = json.loads(origin.config_json)
    for key in ("quantization_config", "compression_config", "torch_dtype"):
        config.pop(key, None)
    config["dtype"] = state["model.embed_tokens.weight"].dtype.name
    config["tie_word_embeddings"] = False  # The head has trained as a weight of its own.
    if not state.has_mtp:  # Or a reader would take the layer from any older file in the folder.
        config["num_nextn_predict_layers"] = 0
    # One parameter at a time comes to the host, and leaves it with its shard.
    tensors = (
        tensor
        for name, parameter in state.parameters.items()
        for tensor in parameter.as_stored(name, np.asarray(state[name]))
    )
    try:
        companions = origin.companions()
        names = ("*.safetensors", "config.json", *companions)
        if not overwrite and (held := [path for name in names for path in folder.glob(name)]):
            raise CheckpointError(
                f"{folder} holds {held[0].name}; pass overwrite=True to replace its checkpoint"
            )
        writer.write_checkpoint(folder, config, tensors, companions=companions)
    except OSError as error:
        raise CheckpointError(f"cannot save to {folder}: {error}") from error
