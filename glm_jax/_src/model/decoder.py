"""One rank's share of one pipeline stage: a range of layers, and what stands at its ends."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.model.execution import Execution
from glm_jax._src.model.layer import DecoderLayer, Stream
from glm_jax._src.model.mtp import MtpLayer
from glm_jax._src.model.vocabulary import Embedding, Head
from glm_jax._src.ops.attention.cache import LayerCache, TokenBatch
from glm_jax._src.weights.source import WeightSource


@dataclasses.dataclass(frozen=True)
class Span:
    """The part of the model that a stage holds."""

    config: ModelConfig
    layers: range
    has_mtp: bool

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == self.config.num_hidden_layers

    @property
    def cache_has_indexer(self) -> list[bool]:
        """One entry for each cache that the stage holds. The MTP layer's comes last."""
        return [self.config.layer_has_indexer[i] for i in self.layers] + [True] * self.has_mtp


class Decoded(NamedTuple):
    stream: Stream
    caches: list[LayerCache]
    # By layer number. What the caller leaves unused, XLA never stores.
    entering_states: dict[int, jax.Array]
    mlp_inputs: dict[int, jax.Array]


class Decoder(nnx.Module):
    def __init__(
        self,
        span: Span,
        source: WeightSource,
        on_layer: Callable[[nnx.Module], None] = lambda layer: None,
    ) -> None:
        """`on_layer` sees each layer once it is built, the MTP layer included."""
        config = span.config
        self.span = span
        self.layers = nnx.List[DecoderLayer]()
        for i in span.layers:
            layer = DecoderLayer(
                config,
                source.scope(f"model.layers.{i}"),
                has_indexer=config.layer_has_indexer[i],
                is_moe=config.layer_is_moe[i],
            )
            self.layers.append(layer)
            on_layer(layer)
        if span.has_mtp:
            self.mtp = MtpLayer(config, source.scope(f"model.layers.{config.num_hidden_layers}"))
            on_layer(self.mtp)
        if span.is_first or span.has_mtp:
            self.embedding = Embedding(config, source)
        if span.is_last:
            self.final_norm = nnx.Param(source.vector("model.norm.weight", config.hidden_size))
            self.head = Head(config, source)

    def embed(self, token_ids: jax.Array, execution: Execution) -> Stream:
        partial = self.embedding(token_ids, execution)
        return Stream(partial, jnp.zeros_like(partial), None)

    def __call__(
        self,
        stream: Stream,
        caches: Sequence[LayerCache],
        tokens: TokenBatch,
        execution: Execution,
        aux_layers: Sequence[int] = (),
    ) -> Decoded:
        decoded = Decoded(stream, list(caches), {}, {})
        for at, (number, layer) in enumerate(zip(self.span.layers, self.layers, strict=True)):
            if layer.attention.has_indexer:
                stream = stream._replace(topk_indices=None)
            leaves_stage = number == self.span.layers[-1] and not self.span.is_last
            defer = (
                execution.defers(len(tokens.positions))
                and not leaves_stage
                and number + 1 not in aux_layers
            )
            output = layer(stream, caches[at], tokens, execution=execution, defer=defer)
            stream, decoded.caches[at] = output.stream, output.cache
            decoded.entering_states[number] = output.entering_state
            decoded.mlp_inputs[number] = output.mlp_input
        return decoded._replace(stream=stream)

    def finish(self, stream: Stream, execution: Execution) -> jax.Array:
        """The normed state that the head and the MTP layer read."""
        eps = self.span.config.rms_norm_eps
        return execution.allreduce_norm(stream.partial, stream.residual, self.final_norm[...], eps)[
            0
        ]
