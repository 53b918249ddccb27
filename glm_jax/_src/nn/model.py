"""GLM-5.x as a Flax NNX module."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from glm_jax._src.core.errors import ConfigError
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.nn import pretrained
from glm_jax._src.nn.inputs import Inputs, prepare_inputs
from glm_jax._src.nn.layers import (
    DecoderLayer,
    Embedding,
    Linear,
    Memory,
    MtpLayer,
    Options,
    Record,
    RMSNorm,
    Weights,
    scope,
)
from glm_jax._src.nn.placement import Placement
from glm_jax._src.weights.resolve import find_model
from glm_jax._src.weights.shards import Checkpoint


class CausalLMOutput(NamedTuple):
    """What was not asked for is None."""

    logits: jax.Array  # float32 [batch, seq, vocab]
    # The state entering each layer, then the last one after its norm: [batch, seq, hidden] each.
    hidden_states: tuple[jax.Array, ...] | None = None
    # int32 [batch, seq, layers, top_k], with -1 for dense layers and padding.
    routed_experts: jax.Array | None = None
    # For each layer, float32 [batch, heads, seq, seq].
    attentions: tuple[jax.Array, ...] | None = None
    # For each layer, float32 [batch, seq, seq] before masking; None where it shares a selection.
    index_scores: tuple[jax.Array | None, ...] | None = None


def _true_float32(method: Callable[..., Any]) -> Callable[..., Any]:
    """A GPU would round float32 operands to 10 bits. The caller's own setting still holds."""

    @functools.wraps(method)
    def wrapper(model: "GlmForCausalLM", *arguments: Any) -> Any:
        precision = jax.default_matmul_precision.value
        exact = "highest" if model.dtype == jnp.float32 else None
        with jax.default_matmul_precision(precision or exact):
            return method(model, *arguments)

    return wrapper


class GlmModel(nnx.Module):
    """The MTP layer, if there is one, is the last of `layers`, as in a checkpoint."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.embed_tokens = Embedding(weights, "embed_tokens")
        self.layers = nnx.List(
            DecoderLayer(config, scope(weights, f"layers.{number}"))
            for number in range(config.num_hidden_layers)
        )
        if mtp := scope(weights, f"layers.{config.num_hidden_layers}"):
            self.layers.append(MtpLayer(config, mtp))
        self.norm = RMSNorm(weights, "norm", config.rms_norm_eps)


class GlmForCausalLM(nnx.Module):
    """The whole model, with transformers' parameter names. Make one with a `from_` method.

    Attributes:
        config: the model's sizes, under their names in `config.json`.
        dtype: the type of the activations.
        gradient_checkpointing: set it, and a gradient keeps only each layer's input.
    """

    def __init__(
        self, origin: pretrained.Origin, weights: Weights, dtype: DTypeLike, placement: Placement
    ) -> None:
        self.config = origin.config
        self.dtype = jnp.dtype(dtype)
        self.gradient_checkpointing = False
        self.model = GlmModel(self.config, scope(weights, "model"))
        self.lm_head = Linear(weights, "lm_head", float32_output=True)
        self._origin, self._placement = origin, placement

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        dtype: DTypeLike = jnp.bfloat16,
        param_dtype: DTypeLike | None = None,
        mesh: jax.sharding.Mesh | None = None,
        tp_axis: str | None = "tp",
        revision: str | None = None,
    ) -> Self:
        """Loads a folder, a Hugging Face id or the demo, and decodes its quantized weights.

        Parameters have `param_dtype`, or else `dtype`. They are split along `tp_axis` of `mesh`,
        and the batch along its other axes.
        """
        stored = pretrained.parameter_dtype(dtype, param_dtype)
        folder = find_model(None if model is None else os.fspath(model), revision)
        origin, placement = pretrained.Origin.of_folder(folder.path), Placement(mesh, tp_axis)
        weights = pretrained.load(origin.config, Checkpoint(folder), stored, placement)
        return cls(origin, weights, dtype, placement)

    @classmethod
    def from_config(
        cls,
        config: Mapping[str, Any],
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.bfloat16,
        param_dtype: DTypeLike | None = None,
        mesh: jax.sharding.Mesh | None = None,
        tp_axis: str | None = "tp",
    ) -> Self:
        """An untrained model, from the contents of a `config.json`."""
        stored = pretrained.parameter_dtype(dtype, param_dtype)
        origin, placement = pretrained.Origin.of_config(config), Placement(mesh, tp_axis)
        weights = pretrained.initialize(origin.config, stored, placement, rngs)
        return cls(origin, weights, dtype, placement)

    def state_dict(self) -> pretrained.StateDict:
        """Every weight by its name in transformers, with `nnx.LoRA` adapters merged in."""
        return pretrained.StateDict(self, self.config, has_mtp=self._has_mtp)

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes `state_dict()` as an unquantized checkpoint, with the source's tokenizer."""
        pretrained.save(Path(folder), self._origin, self.state_dict(), overwrite=overwrite)

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        routed_experts: ArrayLike | None = None,
        output_hidden_states: bool = False,
        output_routed_experts: bool = False,
        output_attentions: bool = False,
        output_index_scores: bool = False,
    ) -> CausalLMOutput:
        """Column i of the logits predicts token i + 1.

        Args:
            input_ids: [batch, seq]. The next three have this shape too.
            attention_mask: 0 on padding, wherever it stands.
            position_ids: by default, each segment's tokens count up from 0.
            segment_ids: for packed rows. A token sees only tokens with its own number.
            routed_experts: [batch, seq, layers, top_k], to use in place of the routers' choices.
                A token with -1 there is routed as usual.
        """
        inputs = prepare_inputs(
            self.config, input_ids, attention_mask, position_ids, segment_ids, routed_experts
        )
        options = Options(
            output_hidden_states, output_routed_experts, output_attentions, output_index_scores
        )
        return self._placement.run(GlmForCausalLM._forward, self, inputs, options)

    def draft(
        self,
        input_ids: ArrayLike,
        hidden: jax.Array,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        num_drafts: int = 1,
        output_hidden_states: bool = False,
        output_routed_experts: bool = False,
        output_attentions: bool = False,
        output_index_scores: bool = False,
    ) -> list[CausalLMOutput]:
        """Runs the MTP layer `num_drafts` times, as the engine does when every draft is right.

        `hidden` is `hidden_states[-1]` of a call on the same inputs. In result k, counted from 1,
        column i has seen the tokens up to i + k, and predicts token i + k + 1. So a sequence's
        last k columns mean nothing.
        """
        if not self._has_mtp:
            raise ConfigError("this model has no MTP layer to draft with")
        inputs = prepare_inputs(
            self.config, input_ids, attention_mask, position_ids, segment_ids, hidden=hidden
        )
        options = Options(
            output_hidden_states, output_routed_experts, output_attentions, output_index_scores
        )
        return self._placement.run(GlmForCausalLM._draft, self, inputs, options, num_drafts)

    @property
    def _has_mtp(self) -> bool:
        return len(self.model.layers) > self.config.num_hidden_layers

    @_true_float32
    def _forward(self, inputs: Inputs, options: Options) -> CausalLMOutput:
        hidden = self.model.embed_tokens(inputs.token_ids).astype(self.dtype)
        entering, records, memory = [], [], Memory()
        for number, has_indexer in enumerate(self.config.layer_has_indexer):
            entering.append(hidden)
            memory = Memory() if has_indexer else Memory(chosen=memory.chosen)
            replay = None if inputs.routes is None else inputs.routes[:, :, number]
            hidden, memory, record = self._layer(
                number, hidden, inputs.tokens, memory, replay, options=options
            )
            records.append(record)
        return self._output([*entering, self.model.norm(hidden)], records, options)

    @_true_float32
    def _draft(self, inputs: Inputs, options: Options, count: int) -> list[CausalLMOutput]:
        number, mtp = self.config.num_hidden_layers, self.model.layers[-1]
        assert inputs.hidden is not None and isinstance(mtp, MtpLayer)
        hidden, memory, outputs = inputs.hidden.astype(self.dtype), Memory(), []
        for step in range(count):
            following = self.model.embed_tokens(jnp.roll(inputs.token_ids, -step - 1, axis=1))
            tokens = inputs.tokens._replace(positions=inputs.tokens.positions + step)
            entering = mtp.join(following.astype(self.dtype), hidden, tokens)
            if not self.config.index_share_for_mtp_iteration:
                memory = memory._replace(chosen=None)
            hidden, memory, record = self._layer(
                number, entering, tokens, memory, None, options=options
            )
            hidden = mtp.shared_head.norm(hidden)
            outputs.append(self._output([entering, hidden], [record], options))
        return outputs

    def _layer(self, number: int, *arrays: Any, options: Options) -> tuple[Any, Memory, Record]:
        def call(layer: Any, hidden: jax.Array, *rest: Any) -> Any:
            return layer(hidden, *rest, options, self._placement.batch_shards(len(hidden)))

        wrapped = jax.checkpoint(call) if self.gradient_checkpointing else call
        return wrapped(self.model.layers[number], *arrays)

    def _output(
        self, states: Sequence[jax.Array], records: Sequence[Record], options: Options
    ) -> CausalLMOutput:
        experts, attentions, index_scores = zip(*records)
        return CausalLMOutput(
            self.lm_head(states[-1]),
            tuple(states) if options.output_hidden_states else None,
            jnp.stack(experts, axis=2) if options.output_routed_experts else None,
            attentions if options.output_attentions else None,
            index_scores if options.output_index_scores else None,
        )
