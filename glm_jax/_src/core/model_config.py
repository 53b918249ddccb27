"""The architecture of a GLM-5.x model, read from its `config.json`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from glm_jax._src.core.config_schema import ConfigFile, refuse
from glm_jax._src.core.errors import ConfigError
from glm_jax._src.core.json_file import read_json_object

PAGE_SIZE = 64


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
        raw = read_json_object(path, error=ConfigError)
        # ModelOpt's older exports describe their formats only in this file.
        modelopt = path.with_name("hf_quant_config.json")
        if not raw.get("quantization_config") and modelopt.exists():
            described = read_json_object(modelopt, error=ConfigError)
            raw["quantization_config"] = described.get("quantization")
        try:
            return cls.from_dict(raw)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> "ModelConfig":
        file = ConfigFile.parse(raw)
        return cls(
            **file.model_dump(include={field.name for field in dataclasses.fields(cls)}),
            layer_has_indexer=_indexer_schedule(file),
            layer_is_moe=_moe_schedule(file),
            eos_token_ids=file.eos_token_id,
            expert_format=_expert_format(file.quantization_config),
            declares_fp8_cache=_declares_fp8_cache(file.quantization_config),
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


def _indexer_schedule(file: ConfigFile) -> tuple[bool, ...]:
    layers = range(file.num_hidden_layers)
    if kinds := file.indexer_types or file.index_topk_pattern:
        key = "indexer_types" if file.indexer_types else "index_topk_pattern"
        schedule = tuple(kinds[layer] in ("full", "F") for layer in layers)
    else:
        key = "index_skip_topk_offset"
        period, offset = max(file.index_topk_freq, 1), file.index_skip_topk_offset
        schedule = tuple(max(layer - offset + 1, 0) % period == 0 for layer in layers)
    if not schedule[0]:
        raise ConfigError(f"{key} gives layer 0 no indexer, and it has no earlier one to share")
    return schedule


def _moe_schedule(file: ConfigFile) -> tuple[bool, ...]:
    layers = range(file.num_hidden_layers)
    if file.mlp_layer_types:
        return tuple(file.mlp_layer_types[layer] == "sparse" for layer in layers)
    return tuple(layer >= file.first_k_dense_replace for layer in layers)


def _section(raw: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = raw.get(key) or {}
    if not isinstance(value, Mapping):
        raise refuse(key, value, "an object")
    return value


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
