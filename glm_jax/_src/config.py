"""The architecture of a GLM-5.x model, read from its `config.json`."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from glm_jax._src.errors import ConfigError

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
    expert_format: str = "dense"
    declares_fp8_cache: bool = False

    @classmethod
    def from_folder(cls, folder: Path) -> "ModelConfig":
        path = folder / "config.json"
        try:
            raw = json.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read {path}: {error}") from None
        return cls.from_dict(raw)

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> "ModelConfig":
        if raw.get("model_type") != MODEL_TYPE:
            raise ConfigError(f"model_type is {raw.get('model_type')!r}, not {MODEL_TYPE!r}")
        layers = raw["num_hidden_layers"]
        freq = raw.get("index_topk_freq") or 1
        offset = raw.get("index_skip_topk_offset", 2)
        indexers = raw.get("indexer_types") or [
            "full" if max(i - offset + 1, 0) % freq == 0 else "shared" for i in range(layers)
        ]
        eos = raw.get("eos_token_id") or []
        return cls(
            **{name: raw[name] for name in _SIZES},
            rms_norm_eps=raw["rms_norm_eps"],
            rope_theta=float(raw["rope_parameters"]["rope_theta"]),
            routed_scaling_factor=raw["routed_scaling_factor"],
            norm_topk_prob=raw.get("norm_topk_prob", True),
            layer_has_indexer=tuple(kind == "full" for kind in indexers),
            layer_is_moe=tuple(i >= raw["first_k_dense_replace"] for i in range(layers)),
            num_nextn_predict_layers=raw.get("num_nextn_predict_layers", 0),
            index_share_for_mtp_iteration=raw.get("index_share_for_mtp_iteration", False),
            eos_token_ids=tuple(eos) if isinstance(eos, list) else (eos,),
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
