"""Settles what will run where, from the settings and the checkpoint's headers alone."""

import dataclasses
import functools
import itertools
import logging
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.engine_config import DenseWeightDtype, EngineConfig
from glm_jax._src.core.errors import ConfigError
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.model.decoder import Span
from glm_jax._src.ops.attention.cache import KVCache, kv_cache_shapes
from glm_jax._src.weights.arrays import ArraySource
from glm_jax._src.weights.audit import check_tensors
from glm_jax._src.weights.checkpoint import CheckpointSource
from glm_jax._src.weights.dummy import DummySource
from glm_jax._src.weights.resolve import find_engine_model
from glm_jax._src.weights.shards import Checkpoint
from glm_jax._src.weights.source import WeightSource
from glm_jax._src.weights.store import WeightStore

logger = logging.getLogger(__name__)

DEFAULT_DRAFTS = 3


@dataclasses.dataclass(frozen=True)
class Layout:
    folder: Path
    model: ModelConfig
    # None for dummy weights.
    checkpoint: Checkpoint | None
    ranks: int
    dtype: np.dtype
    kv_dtype: str
    dense_dtype: DenseWeightDtype
    drafts: int
    spans: tuple[Span, ...]

    @classmethod
    def settle(cls, config: EngineConfig) -> "Layout":
        is_dummy = config.load_format == "dummy"
        folder = find_engine_model(config)
        model = ModelConfig.from_folder(folder.path)
        model.check_tensor_parallel(config.tensor_parallel_size)
        for layer in config.aux_hidden_state_layers:
            if layer not in range(model.num_hidden_layers + 1):
                raise ConfigError(
                    f"aux_hidden_state_layers names layer {layer!r}, "
                    f"but the model has layers 0 to {model.num_hidden_layers - 1}, and "
                    f"{model.num_hidden_layers} stands for its final state"
                )
        checkpoint = None if is_dummy else Checkpoint(folder)
        drafts = _count_drafts(config, model, checkpoint)
        if checkpoint is not None:
            check_tensors(checkpoint, model, has_mtp=drafts > 0)
        return cls(
            folder.path,
            model,
            checkpoint,
            config.tensor_parallel_size,
            jnp.dtype(config.dtype),
            _kv_dtype(config, model),
            config.dense_weight_dtype,
            drafts,
            _split_layers(model, config.pipeline_parallel_size, has_mtp=drafts > 0),
        )

    def source(self, rank: int, *, abstract: bool = False) -> WeightSource:
        view = (rank, self.ranks, self.dtype, abstract, self.dense_dtype)
        if self.checkpoint is None:
            return DummySource(self.model, *view)
        return CheckpointSource(self.checkpoint, *view)

    def array_source(self) -> ArraySource:
        whole = dataclasses.replace(self, ranks=1, dense_dtype="bfloat16").source(0)
        return ArraySource(self.model, whole, has_mtp=self.drafts > 0)

    @functools.cached_property
    def stores(self) -> dict[Span, WeightStore]:
        """Where one rank of each stage keeps its weights. Making them checks every tensor."""
        source = self.source(0, abstract=True)
        return {span: WeightStore(self.model, span.weight_groups(), source) for span in self.spans}

    def cache_shapes(self, span: Span, num_pages: int) -> KVCache:
        return kv_cache_shapes(self.model, num_pages, self.kv_dtype, span.cache_has_indexer)


def _count_drafts(config: EngineConfig, model: ModelConfig, checkpoint: Checkpoint | None) -> int:
    prefix = f"model.layers.{model.num_hidden_layers}."
    has_layer = model.num_nextn_predict_layers > 0 and (
        checkpoint is None or checkpoint.has_prefix(prefix)
    )
    drafts = config.num_speculative_tokens
    if drafts is None:
        drafts = DEFAULT_DRAFTS if has_layer else 0
        if model.num_nextn_predict_layers and not has_layer:
            logger.warning(
                "config.json declares an MTP layer, and %s* is absent: no drafts", prefix
            )
    if drafts and not has_layer:
        raise ConfigError(
            f"--num-speculative-tokens {drafts} needs the MTP layer ({prefix}*), "
            "which this model does not have"
        )
    length = config.synthetic_acceptance_length
    if length is not None and not 1 <= length <= drafts + 1:
        raise ConfigError(
            f"--synthetic-acceptance-length must be from 1 to {drafts + 1} "
            f"with {drafts} drafts, not {length}"
        )
    return drafts


def _kv_dtype(config: EngineConfig, model: ModelConfig) -> str:
    if config.kv_cache_dtype != "auto":
        return config.kv_cache_dtype
    return "fp8" if model.declares_fp8_cache and config.dtype != "float32" else config.dtype


def _split_layers(model: ModelConfig, stages: int, *, has_mtp: bool) -> tuple[Span, ...]:
    layers = model.num_hidden_layers
    if stages > layers:
        raise ConfigError(f"--pipeline-parallel-size {stages} is more than the {layers} layers")
    # Rounded up, since the last stage also holds the head and the MTP layer.
    edges = [-(-layers * stage // stages) for stage in range(stages + 1)]
    return tuple(
        Span(model, range(start, stop), has_mtp and stop == layers)
        for start, stop in itertools.pairwise(edges)
    )
