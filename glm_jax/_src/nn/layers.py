"""The blocks of the public model. Attributes have transformers' names, and matrices are [out, in].

Each constructor takes its parameters from `weights`, whose names start after its own.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.nn import functional
from glm_jax._src.ops.attention.rope import rope_angles, rotate
from glm_jax._src.ops.comm.allreduce_norm import rms_norm

Weights = Mapping[str, jax.Array]


def scope(weights: Weights, name: str) -> Weights:
    prefix = f"{name}."
    return {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}


class Tokens(NamedTuple):
    """Where the tokens stand. Both are int32 [batch, seq]."""

    positions: jax.Array
    segments: jax.Array  # A token sees only those with its own number. Padding has -1.


class Options(NamedTuple):
    """What a call returns beside the logits."""

    output_hidden_states: bool
    output_routed_experts: bool
    output_attentions: bool
    output_index_scores: bool


class Memory(NamedTuple):
    """What a layer attended to. Layers with no indexer reuse `chosen`, and chained drafts all."""

    chosen: jax.Array | None = None  # int32 [batch, seq, index_topk]
    keys: jax.Array | None = None
    index_keys: jax.Array | None = None


class Record(NamedTuple):
    """What a layer can show of its work. See `CausalLMOutput`."""

    routed_experts: jax.Array | None = None
    attentions: jax.Array | None = None
    index_scores: jax.Array | None = None


class Buffer(nnx.Variable):
    """A weight that has no gradient, so that optimizers over `nnx.Param` leave it alone."""


class Linear(nnx.Module):
    def __init__(self, weights: Weights, name: str, *, float32_output: bool = False) -> None:
        self.weight = nnx.Param(weights[f"{name}.weight"])
        self.out_features, self.in_features = self.weight.shape
        self.float32_output = float32_output

    def __call__(self, x: jax.Array) -> jax.Array:
        dtype = jnp.float32 if self.float32_output else x.dtype
        return jnp.matmul(x, self.weight[...].astype(x.dtype).T, preferred_element_type=dtype)


class Embedding(nnx.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        self.weight = nnx.Param(weights[f"{name}.weight"])

    def __call__(self, token_ids: jax.Array) -> jax.Array:
        """NaN for an id outside the vocabulary."""
        return self.weight[...].at[token_ids].get(mode="fill", wrap_negative_indices=False)


class RMSNorm(nnx.Module):
    def __init__(self, weights: Weights, name: str, eps: float) -> None:
        self.weight = nnx.Param(weights[f"{name}.weight"])
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.weight[...], self.eps)


class LayerNorm(nnx.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        self.weight = nnx.Param(weights[f"{name}.weight"])
        self.bias = nnx.Param(weights[f"{name}.bias"])

    def __call__(self, x: jax.Array) -> jax.Array:
        centered = x - x.mean(-1, keepdims=True, dtype=jnp.float32)
        return (rms_norm(centered, self.weight[...], 1e-6) + self.bias[...]).astype(x.dtype)


def _rope(config: ModelConfig, x: jax.Array, tokens: Tokens) -> jax.Array:
    """Turns the leading `qk_rope_head_dim` numbers of `x` [batch, seq, ..., width]."""
    angles = jax.vmap(rope_angles, (0, None, None))(
        tokens.positions, config.qk_rope_head_dim, config.rope_theta
    )
    return jax.vmap(rotate)(x, angles).astype(x.dtype)


def _append(earlier: jax.Array | None, keys: jax.Array) -> jax.Array:
    return keys if earlier is None else jnp.concatenate([earlier, keys], axis=1)


class Indexer(nnx.Module):
    """Picks the `index_topk` positions that a token attends to. No gradient passes the choice."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.config = config
        self.wq_b = Linear(weights, "wq_b")
        self.wk = Linear(weights, "wk")
        self.k_norm = LayerNorm(weights, "k_norm")
        self.weights_proj = Linear(weights, "weights_proj", float32_output=True)

    def __call__(
        self, x: jax.Array, query_latent: jax.Array, tokens: Tokens, memory: Memory, scored: bool
    ) -> tuple[Memory, jax.Array | None]:
        config, heads, width = self.config, self.config.index_n_heads, self.config.index_head_dim
        query = _rope(config, self.wq_b(query_latent).reshape(*x.shape[:2], heads, width), tokens)
        keys = _append(memory.index_keys, _rope(config, self.k_norm(self.wk(x)), tokens))
        head_weights = self.weights_proj(x) * (heads * width) ** -0.5
        chosen = functional.select_keys(
            query, head_weights, keys, tokens.segments, config.index_topk
        )
        scores = functional.index_scores(query, head_weights, keys) if scored else None
        return memory._replace(chosen=chosen, index_keys=keys), scores


class Attention(nnx.Module):
    """Multi-head latent attention, absorbed: all heads attend to the one latent of each token."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.config = config
        self.q_a_proj = Linear(weights, "q_a_proj")
        self.q_a_layernorm = RMSNorm(weights, "q_a_layernorm", config.rms_norm_eps)
        self.q_b_proj = Linear(weights, "q_b_proj")
        self.kv_a_proj_with_mqa = Linear(weights, "kv_a_proj_with_mqa")
        self.kv_a_layernorm = RMSNorm(weights, "kv_a_layernorm", config.rms_norm_eps)
        self.kv_b_proj = Linear(weights, "kv_b_proj")
        self.o_proj = Linear(weights, "o_proj")
        indexer = scope(weights, "indexer")
        self.indexer = Indexer(config, indexer) if indexer else None

    def __call__(
        self, x: jax.Array, tokens: Tokens, memory: Memory, options: Options
    ) -> tuple[jax.Array, Memory, Record]:
        """With no `memory.chosen`, the indexer runs. With `memory.keys` too, those are all."""
        config, heads = self.config, self.config.num_attention_heads
        nope, width = config.qk_nope_head_dim, config.kv_lora_rank
        query_latent = self.q_a_layernorm(self.q_a_proj(x))
        if memory.chosen is None or memory.keys is None:
            latent, key_rope = jnp.split(self.kv_a_proj_with_mqa(x), [width], -1)
            keys = [self.kv_a_layernorm(latent), _rope(config, key_rope, tokens)]
            memory = memory._replace(keys=_append(memory.keys, jnp.concatenate(keys, -1)))
        scores = None
        if memory.chosen is None:
            assert self.indexer is not None
            memory, scores = self.indexer(
                x, query_latent, tokens, memory, options.output_index_scores
            )

        # The module is called rather than read, so that an adapter around it takes effect.
        up = self.kv_b_proj(jnp.eye(width, dtype=x.dtype)).reshape(width, heads, -1)
        query = self.q_b_proj(query_latent).reshape(*x.shape[:2], heads, -1)
        absorbed = jnp.einsum("bshn,lhn->bshl", query[..., :nope], up[..., :nope])
        mixed, attentions = functional.sparse_attention(
            jnp.concatenate([absorbed, _rope(config, query[..., nope:], tokens)], -1),
            memory.keys,
            memory.chosen,
            query.shape[-1] ** -0.5,
            width,
            options.output_attentions,
        )
        values = jnp.einsum("bshl,lhv->bshv", mixed, up[..., nope:]).reshape(*x.shape[:2], -1)
        return self.o_proj(values), memory, Record(attentions=attentions, index_scores=scores)


class MLP(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.gate_proj = Linear(weights, "gate_proj")
        self.up_proj = Linear(weights, "up_proj")
        self.down_proj = Linear(weights, "down_proj")

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Router(nnx.Module):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.config = config
        self.weight = nnx.Param(weights["weight"])
        self.e_score_correction_bias = Buffer(weights["e_score_correction_bias"])

    def __call__(self, x: jax.Array, replay: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """Each token's experts, and their weights. The weights of replayed ones are computed."""
        config, weight = self.config, self.weight[...].astype(x.dtype)
        scores = jax.nn.sigmoid(jnp.matmul(x, weight.T, preferred_element_type=jnp.float32))
        biased = scores + self.e_score_correction_bias[...]
        experts = jnp.sort(jax.lax.top_k(biased, config.num_experts_per_tok)[1])
        if replay is not None:
            experts = jnp.where((replay >= 0).all(-1, keepdims=True), replay, experts)
        weights = jnp.take_along_axis(scores, experts, -1)
        if config.norm_topk_prob:
            weights /= weights.sum(-1, keepdims=True) + 1e-20
        return experts, weights * config.routed_scaling_factor


class Experts(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.gate_up_proj = nnx.Param(weights["gate_up_proj"])  # [experts, 2 x width, hidden]
        self.down_proj = nnx.Param(weights["down_proj"])  # [experts, hidden, width]

    def __call__(
        self, x: jax.Array, experts: jax.Array, weights: jax.Array, batch_shards: int
    ) -> jax.Array:
        # Each shard of the batch sorts its own tokens, so that none crosses between devices.
        shards = (each.reshape(batch_shards, -1, each.shape[-1]) for each in (x, experts, weights))
        by_shard = jax.vmap(functional.routed_experts, (0, 0, 0, None, None))
        return by_shard(*shards, self.gate_up_proj[...], self.down_proj[...]).reshape(x.shape)


class MoE(nnx.Module):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.gate = Router(config, scope(weights, "gate"))
        self.experts = Experts(scope(weights, "experts"))
        self.shared_experts = MLP(scope(weights, "shared_experts"))

    def __call__(
        self, x: jax.Array, replay: jax.Array | None, batch_shards: int
    ) -> tuple[jax.Array, jax.Array]:
        experts, weights = self.gate(x, replay)
        routed = self.experts(x, experts, weights, batch_shards)
        return routed + self.shared_experts(x), experts


class DecoderLayer(nnx.Module):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        mlp = scope(weights, "mlp")
        self.top_k = config.num_experts_per_tok
        self.is_moe = "gate.weight" in mlp
        self.input_layernorm = RMSNorm(weights, "input_layernorm", config.rms_norm_eps)
        self.self_attn = Attention(config, scope(weights, "self_attn"))
        self.post_attention_layernorm = RMSNorm(
            weights, "post_attention_layernorm", config.rms_norm_eps
        )
        self.mlp: nnx.Module = MoE(config, mlp) if self.is_moe else MLP(mlp)

    def __call__(
        self,
        hidden: jax.Array,
        tokens: Tokens,
        memory: Memory,
        replay: jax.Array | None,
        options: Options,
        batch_shards: int,
    ) -> tuple[jax.Array, Memory, Record]:
        x = self.input_layernorm(hidden)
        attended, memory, record = self.self_attn(x, tokens, memory, options)
        hidden += attended.astype(hidden.dtype)
        x = self.post_attention_layernorm(hidden)
        if self.is_moe:
            x, experts = self.mlp(x, replay, batch_shards)
        else:
            x, experts = self.mlp(x), jnp.full((*x.shape[:2], self.top_k), -1, jnp.int32)
        experts = jnp.where(tokens.segments[..., None] < 0, -1, experts)
        return hidden + x.astype(hidden.dtype), memory, record._replace(routed_experts=experts)


class SharedHead(nnx.Module):
    """The MTP layer's final norm. The head that it shares is `lm_head`."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.norm = RMSNorm(weights, "norm", config.rms_norm_eps)


class MtpLayer(DecoderLayer):
    """The multi-token prediction layer: a decoder layer with a way in and a way out."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        self.enorm = RMSNorm(weights, "enorm", config.rms_norm_eps)
        self.hnorm = RMSNorm(weights, "hnorm", config.rms_norm_eps)
        self.eh_proj = Linear(weights, "eh_proj")
        self.shared_head = SharedHead(config, scope(weights, "shared_head"))

    def join(self, embedded: jax.Array, hidden: jax.Array, tokens: Tokens) -> jax.Array:
        """The layer's input, from a normed state and the embedding of the token after it."""
        embedded = jnp.where(tokens.positions[..., None] == 0, 0, embedded)
        pair = jnp.concatenate([self.enorm(embedded), self.hnorm(hidden)], -1)
        return self.eh_proj(pair).astype(hidden.dtype)
