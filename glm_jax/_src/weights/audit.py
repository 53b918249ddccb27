"""Compares a checkpoint's headers with the model: nothing is missing, and nothing is left over.

A tensor that no weight reads, such as a bias or a smoothing scale, is maths that we would skip.
"""

import logging
import re
from collections.abc import Iterator

from glm_jax._src.core.errors import CheckpointError
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.weights import description, formats
from glm_jax._src.weights.shards import Checkpoint

logger = logging.getLogger(__name__)

_LAYER = re.compile(r"model\.layers\.(\d+)\.(self_attn\.indexer\.)?")
_HARMLESS = re.compile(
    r"""
    # For rounding activations and the cache, which we keep wider or scale by token.
    [._](input|output|activation|q|k|v|kv|prob)_(global_)?(scale|zero_point|scale_ub|amax)$
    | \.[kv]_proj\.[kv]_bias$ | _quantizer\._amax$
    # These repeat the config.
    | \.weight_shape$ | \.rotary_emb\.inv_freq$
    # The MTP layer's copies of the embedding and the head.
    | \d\.(embed_tokens|shared_head\.head)\.
    """,
    re.VERBOSE,
)


def check_tensors(checkpoint: Checkpoint, config: ModelConfig, *, has_mtp: bool) -> None:
    """Reads no data. Without `has_mtp`, the MTP layer is not looked at."""
    used = {
        name
        for group in description.model_groups(config, has_mtp=has_mtp)
        for weight in group.weights.values()
        for name in _tensors_of(checkpoint, weight)
    }
    unused = [
        name
        for name in checkpoint.names_under("")
        if name not in used and not _HARMLESS.search(name) and _runs(name, config, has_mtp)
    ]
    if inside := [name for name in unused if name.startswith(("model.", "lm_head."))]:
        others = f", and {len(inside) - 1} more tensors like it" if len(inside) > 1 else ""
        raise CheckpointError(
            f"the checkpoint {checkpoint.folder} holds {inside[0]}{others}, which glm-jax cannot "
            "apply; without that the model would give wrong tokens"
        )
    if unused:
        logger.warning("Ignoring %d tensor(s) beside the model, such as %s", len(unused), unused[0])


def _tensors_of(checkpoint: Checkpoint, weight: description.Weight) -> Iterator[str]:
    if isinstance(weight, description.Vector):
        yield formats.require(checkpoint[weight.name], formats.FLOAT_TYPES, (weight.size,)).name
        return
    if isinstance(weight, description.Matrix):
        modules = [weight.name]
    else:
        experts = range(weight.num_experts)
        modules = [f"{weight.block}.experts.{expert}.{weight.projection}" for expert in experts]
    for module in modules:
        stored = formats.find_matrix(checkpoint, module, weight.shape)
        yield from (t.name for t in (stored.values, stored.scales, stored.global_scale) if t)


def _runs(name: str, config: ModelConfig, has_mtp: bool) -> bool:
    """The config may leave out later layers, and give a layer's indexer no work."""
    if not (found := _LAYER.match(name)):
        return True
    layer = int(found[1])
    if layer >= config.num_hidden_layers:
        return has_mtp and layer == config.num_hidden_layers
    return not found[2] or config.layer_has_indexer[layer]
