"""What `config.json` may hold. A field's description completes "but must be ..." in an error."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

import pydantic
from pydantic import BeforeValidator, Field

from glm_jax._src.core.errors import ConfigError

MODEL_TYPE = "glm_moe_dsa"
_MAX_LAYERS = 4096

# Every published model has these values. Another would run, and give wrong tokens.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleave": True,
    "indexer_rope_interleave": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "n_group": 1,
    "topk_group": 1,
    "moe_layer_freq": 1,
    "swiglu_limit": None,
    "swiglu_alpha": None,
    "llama_4_scaling": None,
}
# Where a key is given, those that it overrides are not read.
_OVERRIDES = {
    "indexer_types": ("index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"),
    "index_topk_pattern": ("index_topk_freq", "index_skip_topk_offset"),
    "mlp_layer_types": ("first_k_dense_replace",),
}

_whole = BeforeValidator(lambda v: int(v) if isinstance(v, float) and v.is_integer() else v)
_Count = Annotated[
    int, Field(strict=True, ge=0, lt=2**31, description="a whole number from 0 to 2^31"), _whole
]
_Size = Annotated[
    int, Field(strict=True, ge=1, lt=2**31, description="a whole number from 1 to 2^31"), _whole
]
_Positive = Annotated[float, Field(strict=True, gt=0, lt=1e38, description="a positive number")]
_Flag = Annotated[
    bool,
    Field(strict=True, description="true or false"),
    BeforeValidator(lambda v: bool(v) if v in (0, 1) else v),
]
_Section = Annotated[
    dict[str, Any], Field(description="an object"), BeforeValidator(lambda v: v or {})
]
_TokenIds = Annotated[
    tuple[Annotated[int, Field(strict=True, ge=0)], ...],
    Field(description="a token id or a list of them"),
    BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v]),
]
_IndexerKind = Literal["full", "shared", "F", "S"]
_MlpKind = Literal["dense", "sparse"]
_PER_LAYER = "a list with an entry for each layer"
_IndexerKinds = Annotated[
    tuple[_IndexerKind, ...] | None,
    Field(description=_PER_LAYER),
    BeforeValidator(lambda v: tuple(v) if isinstance(v, str) else v),
]


class ConfigFile(pydantic.BaseModel):
    """The keys that glm-jax reads, under their names in the file."""

    vocab_size: _Size
    hidden_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    q_lora_rank: _Size
    kv_lora_rank: _Size
    qk_nope_head_dim: _Size
    qk_rope_head_dim: _Size
    v_head_dim: _Size
    index_n_heads: _Size
    index_head_dim: _Size
    index_topk: _Size
    intermediate_size: _Size
    moe_intermediate_size: _Size
    n_routed_experts: _Size
    num_experts_per_tok: _Size
    n_shared_experts: _Size
    max_position_embeddings: _Size
    rms_norm_eps: _Positive
    rope_parameters: _Section = {}
    rope_scaling: _Section = {}
    rope_theta: _Positive
    routed_scaling_factor: _Positive
    norm_topk_prob: _Flag = True
    indexer_types: _IndexerKinds = None
    index_topk_pattern: _IndexerKinds = None
    index_topk_freq: _Count = 1
    index_skip_topk_offset: _Count = 2
    mlp_layer_types: tuple[_MlpKind, ...] | None = Field(None, description=_PER_LAYER)
    first_k_dense_replace: _Count = 0
    num_nextn_predict_layers: _Count = 0
    index_share_for_mtp_iteration: _Flag = False
    eos_token_id: _TokenIds = ()
    quantization_config: _Section = {}

    @classmethod
    def parse(cls, raw: Mapping[str, Any]) -> Self:
        """Raises a `ConfigError` that names the first unusable key and its value."""
        raw = {key: value for key, value in raw.items() if value is not None}
        _check_architecture(raw)
        for key, overridden in _OVERRIDES.items():
            if key in raw:
                raw = {k: value for k, value in raw.items() if k not in overridden}
        # Before version 5, transformers wrote rope_theta and rope_scaling at the top level.
        for rope in (raw.get("rope_parameters"), raw.get("rope_scaling")):
            if isinstance(rope, Mapping) and "rope_theta" in rope:
                raw["rope_theta"] = rope["rope_theta"]
        try:
            file = cls.model_validate(raw)
        except pydantic.ValidationError as error:
            raise _explain(raw, *error.errors()[0]["loc"]) from None
        file._check_relations()
        return file

    def _check_relations(self) -> None:
        for key, limit, limit_name in (
            ("num_hidden_layers", _MAX_LAYERS, str(_MAX_LAYERS)),
            ("num_experts_per_tok", self.n_routed_experts, "n_routed_experts"),
            ("qk_rope_head_dim", self.index_head_dim, "index_head_dim"),
        ):
            if getattr(self, key) > limit:
                raise refuse(key, getattr(self, key), f"at most {limit_name}")
        if self.qk_rope_head_dim % 2:
            raise refuse("qk_rope_head_dim", self.qk_rope_head_dim, "even")
        rope = self.rope_parameters | self.rope_scaling
        for kind in (rope.get("rope_type"), rope.get("type")):
            if kind not in (None, "default"):
                raise refuse("rope_type", kind, '"default", the only supported value')
        layers = self.num_hidden_layers
        for key in _OVERRIDES:
            kinds = getattr(self, key)
            # A longer list is fine: lowering num_hidden_layers is how one runs part of a model.
            if kinds is not None and len(kinds) < layers:
                raise refuse(key, kinds, f"a list with an entry for each of the {layers} layers")
        if not {"mlp_layer_types", "first_k_dense_replace"} & self.model_fields_set:
            raise ConfigError("first_k_dense_replace is missing")


def refuse(key: str, value: Any, expected: str) -> ConfigError:
    if value is None:
        return ConfigError(f"{key} is missing")
    return ConfigError(f"{key} is {json.dumps(value, default=repr)[:80]}, but must be {expected}")


def _check_architecture(raw: Mapping[str, Any]) -> None:
    if raw.get("model_type") != MODEL_TYPE:
        raise ConfigError(
            f"model_type is {raw.get('model_type')!r}; glm-jax runs only {MODEL_TYPE!r}, "
            "the architecture of GLM-5 to GLM-5.3"
        )
    for key, supported in _FIXED.items():
        if raw.get(key, supported) != supported:
            raise refuse(key, raw[key], f"{json.dumps(supported)}, the only supported value")


def _explain(raw: Mapping[str, Any], key: Any, *entry: Any) -> ConfigError:
    if entry and key in _OVERRIDES:
        kinds = get_args(_MlpKind if key == "mlp_layer_types" else _IndexerKind)
        return refuse(f"{key}[{entry[0]}]", raw[key][entry[0]], "one of " + ", ".join(kinds))
    return refuse(key, raw.get(key), str(ConfigFile.model_fields[key].description))
