"""The architecture of a GLM-5.x model, read from its `config.json`."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from glm_jax._src.core.errors import ConfigError

MODEL_TYPE = "glm_moe_dsa"
PAGE_SIZE = 64

_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "q_lora_rank",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
    "index_n_heads",
    "index_head_dim",
    "index_topk",
    "intermediate_size",
    "moe_intermediate_size",
    "n_routed_experts",
    "num_experts_per_tok",
    "n_shared_experts",
    "max_position_embeddings",
)
_MAX_LAYERS = 4096

# Every published model has these values. Another would run, and give wrong tokens.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
    "rope_interleave": True,
    "indexer_rope_interleave": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "n_group": 1,
    "topk_group": 1,
    "moe_layer_freq": 1,
}


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """Sizes of the whole model, before any split over ranks. Names follow `config.json`."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    q_lora_rank: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    intermediate_size: int
    moe_intermediate_size: int
    n_routed_experts: int
    num_experts_per_tok: int
    n_shared_experts: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    routed_scaling_factor: float
    norm_topk_prob: bool
    # One entry a layer, the MTP layer not included.
    layer_has_indexer: tuple[bool, ...]
    layer_is_moe: tuple[bool, ...]
    num_nextn_predict_layers: int
    index_share_for_mtp_iteration: bool
    eos_token_ids: tuple[int, ...]
    # What the checkpoint declares. Only dummy weights and `--kv-cache-dtype auto` go by these:
    # a real matrix's format comes from its stored tensors.
    expert_format: Literal["nvfp4", "fp8", "dense"] = "dense"
    declares_fp8_cache: bool = False

    @classmethod
    def from_folder(cls, folder: str | Path) -> "ModelConfig":
        path = Path(folder) / "config.json"
        raw = read_json_object(path)
        # ModelOpt's older exports describe their formats only in this file.
        modelopt = path.with_name("hf_quant_config.json")
        if not raw.get("quantization_config") and modelopt.exists():
            raw["quantization_config"] = read_json_object(modelopt).get("quantization")
        try:
            return cls.from_dict(raw)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> "ModelConfig":
        raw = {key: value for key, value in raw.items() if value is not None}
        if raw.get("model_type") != MODEL_TYPE:
            raise ConfigError(
                f"model_type is {raw.get('model_type')!r}; glm-jax runs only {MODEL_TYPE!r}, "
                "the architecture of GLM-5 to GLM-5.3"
            )
        for key, supported in _FIXED.items():
            if raw.get(key, supported) != supported:
                raise _refuse(key, raw[key], f"{json.dumps(supported)}, the only supported value")

        sizes = {key: _whole_number(raw, key, least=1) for key in _SIZES}
        _check_sizes(sizes)
        layers = sizes["num_hidden_layers"]
        quantization = _section(raw, "quantization_config")
        return cls(
            **sizes,
            rms_norm_eps=_positive_number(raw, "rms_norm_eps"),
            rope_theta=_rope_theta(raw),
            routed_scaling_factor=_positive_number(raw, "routed_scaling_factor"),
            norm_topk_prob=_flag(raw, "norm_topk_prob", True),
            layer_has_indexer=_indexer_schedule(raw, layers),
            layer_is_moe=_moe_schedule(raw, layers),
            num_nextn_predict_layers=_whole_number(raw, "num_nextn_predict_layers", default=0),
            index_share_for_mtp_iteration=_flag(raw, "index_share_for_mtp_iteration", False),
            eos_token_ids=_eos_token_ids(raw),
            expert_format=_expert_format(quantization),
            declares_fp8_cache=_declares_fp8_cache(quantization),
        )

    def check_tensor_parallel(self, ranks: int) -> None:
        for name in (
            "num_attention_heads",
            "intermediate_size",
            "moe_intermediate_size",
            "vocab_size",
        ):
            if getattr(self, name) % ranks:
                raise ConfigError(
                    f"tensor-parallel size {ranks} does not divide {name} = {getattr(self, name)}"
                )


def read_json_object(path: Path) -> dict[str, Any]:
    """Reads one of a checkpoint's JSON files, in any Unicode encoding that an editor saves."""
    try:
        raw = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(raw, dict):
        raise ConfigError(f"{path} must hold a JSON object, not {type(raw).__name__}")
    return raw


def _refuse(key: str, value: Any, expected: str) -> ConfigError:
    if value is None:
        return ConfigError(f"{key} is missing")
    return ConfigError(f"{key} is {json.dumps(value, default=repr)[:80]}, but must be {expected}")


def _whole_number(
    raw: Mapping[str, Any], key: str, *, least: int = 0, default: int | None = None
) -> int:
    value = raw.get(key, default)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or not least <= value < 2**31:
        raise _refuse(key, value, f"a whole number from {least} to 2^31")
    return value


def _positive_number(raw: Mapping[str, Any], key: str) -> float:
    value: Any = raw.get(key)
    if type(value) not in (int, float) or not 0 < value < 1e38:
        raise _refuse(key, value, "a positive number")
    return float(value)


def _flag(raw: Mapping[str, Any], key: str, default: bool) -> bool:
    value = raw.get(key, default)
    if value not in (True, False):
        raise _refuse(key, value, "true or false")
    return bool(value)


def _section(raw: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = raw.get(key) or {}
    if not isinstance(value, Mapping):
        raise _refuse(key, value, "an object")
    return value


def _check_sizes(sizes: Mapping[str, int]) -> None:
    for key, limit, limit_name in (
        ("num_hidden_layers", _MAX_LAYERS, str(_MAX_LAYERS)),
        ("num_experts_per_tok", sizes["n_routed_experts"], "n_routed_experts"),
        ("qk_rope_head_dim", sizes["index_head_dim"], "index_head_dim"),
    ):
        if sizes[key] > limit:
            raise _refuse(key, sizes[key], f"at most {limit_name}")
    if sizes["qk_rope_head_dim"] % 2:
        raise _refuse("qk_rope_head_dim", sizes["qk_rope_head_dim"], "even")


def _rope_theta(raw: Mapping[str, Any]) -> float:
    # Before version 5, transformers wrote rope_theta and rope_scaling at the top level.
    rope = {**_section(raw, "rope_parameters"), **_section(raw, "rope_scaling")}
    for kind in (rope.get("rope_type"), rope.get("type")):
        if kind not in (None, "default"):
            raise _refuse("rope_type", kind, '"default", the only supported value')
    return _positive_number(rope if "rope_theta" in rope else raw, "rope_theta")


def _per_layer(key: str, kinds: Any, layers: int, meanings: Mapping[str, bool]) -> tuple[bool, ...]:
    # A longer list is fine: lowering num_hidden_layers is how one runs part of a model.
    if not isinstance(kinds, str | list | tuple) or len(kinds) < layers:
        raise _refuse(key, kinds, f"a list with an entry for each of the {layers} layers")
    for layer, kind in enumerate(kinds):
        if not isinstance(kind, str) or kind not in meanings:
            raise _refuse(f"{key}[{layer}]", kind, "one of " + ", ".join(meanings))
    return tuple(meanings[kind] for kind in kinds[:layers])


def _indexer_schedule(raw: Mapping[str, Any], layers: int) -> tuple[bool, ...]:
    key = next((key for key in ("indexer_types", "index_topk_pattern") if key in raw), None)
    if key is not None:
        meanings = {"full": True, "shared": False, "F": True, "S": False}
        schedule = _per_layer(key, raw[key], layers, meanings)
    else:
        key = "index_skip_topk_offset"
        period = max(_whole_number(raw, "index_topk_freq", default=1), 1)
        offset = _whole_number(raw, key, default=2)
        schedule = tuple(max(layer - offset + 1, 0) % period == 0 for layer in range(layers))
    if not schedule[0]:
        raise ConfigError(f"{key} gives layer 0 no indexer, and it has no earlier one to share")
    return schedule


def _moe_schedule(raw: Mapping[str, Any], layers: int) -> tuple[bool, ...]:
    if "mlp_layer_types" in raw:
        meanings = {"dense": False, "sparse": True}
        return _per_layer("mlp_layer_types", raw["mlp_layer_types"], layers, meanings)
    dense = _whole_number(raw, "first_k_dense_replace")
    return tuple(layer >= dense for layer in range(layers))


def _eos_token_ids(raw: Mapping[str, Any]) -> tuple[int, ...]:
    value = raw.get("eos_token_id", [])
    ids = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(type(id) is int and id >= 0 for id in ids):
        raise _refuse("eos_token_id", value, "a token id or a list of them")
    return ids


def _expert_format(quantization: Mapping[str, Any]) -> Literal["nvfp4", "fp8", "dense"]:
    # Each producer names its formats under other keys, and per module where they are mixed.
    # In every published mix the routed experts have the narrowest one.
    schemes = [
        quantization,
        *_section(quantization, "quantized_layers").values(),
        *_section(quantization, "config_groups").values(),
    ]
    names, widths = "", []
    for scheme in schemes:
        if isinstance(scheme, Mapping):
            names += " ".join(str(scheme.get(k)) for k in ("quant_method", "quant_algo", "format"))
            weights = _section(scheme, "weights")
            widths += [weights.get("num_bits")] if weights.get("type") == "float" else []
    if "nvfp4" in names.lower() or 4 in widths:
        return "nvfp4"
    return "fp8" if "fp8" in names.lower() or 8 in widths else "dense"


def _declares_fp8_cache(quantization: Mapping[str, Any]) -> bool:
    scheme = quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo")
    if isinstance(scheme, Mapping):
        return scheme.get("num_bits") == 8 and scheme.get("type") == "float"
    return str(scheme).upper() == "FP8"
