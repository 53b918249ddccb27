"""One rank's share of one pipeline stage: a range of layers, and what stands at its ends."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.model.execution import Execution
from glm_jax._src.model.layer import DecoderLayer, Stream
from glm_jax._src.model.mtp import MtpLayer
from glm_jax._src.model.vocabulary import Embedding, Head
from glm_jax._src.ops.attention.cache import KVCache, LayerCache, TokenBatch
from glm_jax._src.weights.description import Group, embedding_group, head_groups, layer_groups
from glm_jax._src.weights.store import ModuleWeights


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
    def has_embedding(self) -> bool:
        return self.is_first or self.has_mtp

    @property
    def cache_has_indexer(self) -> list[bool]:
        """One entry for each layer of the stage's cache. The MTP layer's comes last."""
        return [self.config.layer_has_indexer[i] for i in self.layers] + [True] * self.has_mtp

    def layer_cache(self, cache: KVCache, number: int) -> LayerCache:
        """The part of `cache` that layer `number` of the whole model uses."""
        at, has_indexer = number - self.layers.start, self.cache_has_indexer
        return cache.layer(at, sum(has_indexer[:at]) if has_indexer[at] else None)

    def weight_groups(self) -> list[Group]:
        groups = [embedding_group(self.config)] if self.has_embedding else []
        for number in range(self.layers.start, self.layers.stop + self.has_mtp):
            groups += layer_groups(self.config, number)
        return groups + (head_groups(self.config) if self.is_last else [])


class Decoded(NamedTuple):
    stream: Stream
    cache: KVCache
    # The state that entered each of the stage's `aux_layers`, in their order in the model.
    aux_states: tuple[jax.Array, ...]
    # By layer number. What the caller leaves unused, XLA never stores.
    routed_experts: dict[int, jax.Array]


class Decoder(nnx.Module):
    def __init__(self, span: Span, weights: Mapping[str, ModuleWeights]) -> None:
        """`weights` has the packed arrays of `span.weight_groups()`, by module."""
        config = span.config
        self.span = span
        if span.has_embedding:
            self.embedding = Embedding(weights["model.embed_tokens"])
        self.layers = nnx.List([DecoderLayer(config, weights, number) for number in span.layers])
        if span.is_last:
            self.final_norm = nnx.data(weights["model"]["final_norm"])
            self.head = Head(weights["lm_head"])
        if span.has_mtp:
            self.mtp = MtpLayer(config, weights)

    def embed(self, token_ids: jax.Array, execution: Execution) -> Stream:
        partial = self.embedding(token_ids, execution)
        return Stream(partial, jnp.zeros_like(partial), None)

    def __call__(
        self,
        stream: Stream,
        cache: KVCache,
        tokens: TokenBatch,
        execution: Execution,
        aux_layers: Sequence[int] = (),
    ) -> Decoded:
        run = functools.partial(self._run_layers, stream, cache, tokens, execution, aux_layers)
        return execution.joined(run, len(tokens.positions))

    def _run_layers(
        self,
        stream: Stream,
        cache: KVCache,
        tokens: TokenBatch,
        execution: Execution,
        aux_layers: Sequence[int],
    ) -> Decoded:
        span, count, aux_states, routed_experts = self.span, len(tokens.positions), [], {}
        split = execution.split(count, tokens.tokens_per_request)
        stream, tokens = stream.dealt(split), tokens.dealt(split)
        for number, layer in zip(span.layers, self.layers, strict=True):
            if span.config.layer_has_indexer[number]:
                stream = stream._replace(topk_indices=None)
            leaves_stage = number == span.layers[-1] and not span.is_last
            defer = (
                execution.defers(count)
                and not leaves_stage
                and (number + 1 not in aux_layers or number == span.layers[-1])
            )
            own_cache = span.layer_cache(cache, number)
            output = layer(stream, own_cache, tokens, execution=execution, split=split, defer=defer)
            stream, cache = output.stream, cache.updated(output.cache)
            if number in aux_layers:
                aux_states.append(output.entering_state)
            if output.routed_experts is not None:
                routed_experts[number] = split.collect(output.routed_experts)
        stream, states = stream.collected(split, aux_states)
        return Decoded(stream, cache, states, routed_experts)

    def finish(self, stream: Stream, execution: Execution) -> jax.Array:
        """The normed state that the head and the MTP layer read."""
        eps = self.span.config.rms_norm_eps
        return execution.normed_sum(stream.partial, stream.residual, self.final_norm, eps)
