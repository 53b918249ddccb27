"""Refuses a quantization config that asks for maths which the loader does not do.

A matrix's format comes from its tensors. But some settings leave no mark on them, such as a
rotation at run time, and others are better refused before any header is read. The keys are those
of ModelOpt, compressed-tensors and transformers' FP8.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from glm_jax._src.core.errors import CheckpointError
from glm_jax._src.core.json_file import read_json_object

logger = logging.getLogger(__name__)

_TILE = ([128, 128],)
_OFF: tuple[Any, ...] = (False, 0, {}, [])
# The values that we can run. A key that is absent or null is fine.
_SETTINGS: dict[str, tuple[Any, ...]] = {
    "quant_method": (
        *("fp8", "fbgemm_fp8", "compressed-tensors", "compressed_tensors"),
        *("modelopt", "modelopt_fp4", "modelopt_mixed"),
    ),
    "quant_algo": (
        *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo"),
        *("nvfp4", "w4a16_nvfp4", "mixed_precision"),
    ),
    "format": (
        *("dense", "float-quantized", "naive-quantized"),
        *("nvfp4-pack-quantized", "mixed-precision", "fakequant"),
    ),
    "fmt": ("e4m3",),
    "expert_dtype": ("fp8",),
    "weight_block_size": _TILE,
    "pre_quant_scale": _OFF,
    "has_zero_point": _OFF,
    "lora_rank": _OFF,
    "moe_sparsity_config": _OFF,
}
_WEIGHTS: dict[str, tuple[Any, ...]] = {
    "type": ("float",),
    "num_bits": (4, 8),
    "strategy": ("tensor", "channel", "block", "group", "tensor_group"),
    "block_structure": _TILE,
    "sub_block_structure": _OFF,
    "symmetric": (True,),
    "dynamic": _OFF,
    "actorder": (False, "weight", "static"),
    "has_zero_point": _OFF,
    "pre_quant_scale": _OFF,
}
# These say which modules are quantized, who did it, or how to round activations and the cache.
_OTHER_KEYS = frozenset(
    """config_groups quantized_layers transform_config sparsity_config group_size scale_fmt
    ignore ignored_layers exclude_modules modules_to_not_convert modules_to_convert dequantize
    producer version quantization_status global_compression_ratio run_compressed
    activation_scheme activation_scale_ub kv_cache_scheme kv_cache_quant_algo
    kv_cache_quantized_layers""".split()  # noqa: SIM905
)

_Rule = tuple[str, Any, tuple[Any, ...]]


def check_quantization(folder: Path, config: Mapping[str, Any]) -> None:
    """`config` is what the `config.json` of `folder` holds."""
    modelopt = read_json_object(folder / "hf_quant_config.json", optional=True)
    for file, raw, key in (
        ("config.json", config, "quantization_config"),
        ("config.json", config, "compression_config"),
        ("hf_quant_config.json", modelopt, "quantization"),
    ):
        section = _mapping(raw.get(key))
        for place, value, supported in _rules(key, section):
            if value is not None and _folded(value) not in supported:
                raise CheckpointError(
                    f"{folder / file}: {place} is {json.dumps(value)[:80]}, which glm-jax cannot "
                    "run; it reads BF16, FP8 and NVFP4 weights with nothing but their scales"
                )
        given = {name for name, value in section.items() if value}
        if unknown := sorted(given - _SETTINGS.keys() - _OTHER_KEYS):
            logger.warning("%s: glm-jax does not know %s.%s", folder / file, key, unknown)


def _rules(place: str, section: Mapping[str, Any]) -> Iterator[_Rule]:
    """Yields each setting's place, its value and the values that we can run."""
    for key, supported in _SETTINGS.items():
        yield f"{place}.{key}", section.get(key), supported
    weights = _mapping(section.get("weights"))
    for key, supported in _WEIGHTS.items():
        yield f"{place}.weights.{key}", weights.get(key), supported
    if weights.get("num_bits") == 4:
        yield f"{place}.weights.group_size", weights.get("group_size"), (16,)
    for key in ("config_groups", "quantized_layers"):
        for name, inner in _mapping(section.get(key)).items():
            yield from _rules(f"{place}.{key}.{name}", _mapping(inner))

    sparsity = _mapping(section.get("sparsity_config"))
    yield f"{place}.sparsity_config.format", sparsity.get("format"), ("dense",)
    transforms = _mapping(_mapping(section.get("transform_config")).get("config_groups"))
    for name, transform in transforms.items():
        uses = _mapping(transform).get("apply")
        for use in uses if isinstance(uses, list) else ():
            # A transform of a weight is part of the stored weight already.
            location = _mapping(use).get("location")
            where = f"{place}.transform_config.{name}.location"
            yield where, location, ("weight_input", "weight_output")


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _folded(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
