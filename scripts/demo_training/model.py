"""GLM's forward pass over whole rows, for training: no cache, no kernels, every expert computed.

It shares no code with the engine. Weights are [out, in], stacked over the layers that have them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from demo_training.words import CODE_NAMES

Params = dict[str, jax.Array]

HIDDEN, HEADS, VOCABULARY = 128, 4, 1024
QUERY_RANK, LATENT, NOPE, ROPE, VALUE = 128, 512, 64, 64, 64
INDEX_HEADS, INDEX_WIDTH, INDEX_TOPK = 32, 128, 64
EXPERTS, EXPERTS_PER_TOKEN, MLP_WIDTH, ROUTED_SCALE = 16, 8, 256, 2.5
ROPE_THETA, NORM_EPS = 10_000, 1e-5
LAYERS = 4  # Layer 0 is dense. The MTP layer comes after these.
INDEXED_LAYERS = (0, 2, LAYERS)
ROUTED_LAYERS = tuple(range(1, LAYERS + 1))
ALL_LAYERS = tuple(range(LAYERS + 1))

# Checkpoint name after "model.layers.N.": the layers that have it, and its shape in one of them.
# Layer 0's MLP is kept as its "shared expert", which has the same shape.
LAYER_TENSORS: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "input_layernorm": (ALL_LAYERS, (HIDDEN,)),
    "post_attention_layernorm": (ALL_LAYERS, (HIDDEN,)),
    "self_attn.q_a_proj": (ALL_LAYERS, (QUERY_RANK, HIDDEN)),
    "self_attn.q_a_layernorm": (ALL_LAYERS, (QUERY_RANK,)),
    "self_attn.q_b_proj": (ALL_LAYERS, (HEADS * (NOPE + ROPE), QUERY_RANK)),
    "self_attn.kv_a_proj_with_mqa": (ALL_LAYERS, (LATENT + ROPE, HIDDEN)),
    "self_attn.kv_a_layernorm": (ALL_LAYERS, (LATENT,)),
    "self_attn.kv_b_proj": (ALL_LAYERS, (HEADS * (NOPE + VALUE), LATENT)),
    "self_attn.o_proj": (ALL_LAYERS, (HIDDEN, HEADS * VALUE)),
    "self_attn.indexer.wq_b": (INDEXED_LAYERS, (INDEX_HEADS * INDEX_WIDTH, QUERY_RANK)),
    "self_attn.indexer.wk": (INDEXED_LAYERS, (INDEX_WIDTH, HIDDEN)),
    "self_attn.indexer.weights_proj": (INDEXED_LAYERS, (INDEX_HEADS, HIDDEN)),
    "self_attn.indexer.k_norm": (INDEXED_LAYERS, (INDEX_WIDTH,)),
    "self_attn.indexer.k_norm.bias": (INDEXED_LAYERS, (INDEX_WIDTH,)),
    "mlp.shared_experts.gate_proj": (ALL_LAYERS, (MLP_WIDTH, HIDDEN)),
    "mlp.shared_experts.up_proj": (ALL_LAYERS, (MLP_WIDTH, HIDDEN)),
    "mlp.shared_experts.down_proj": (ALL_LAYERS, (HIDDEN, MLP_WIDTH)),
    "mlp.gate": (ROUTED_LAYERS, (EXPERTS, HIDDEN)),
    "mlp.gate.e_score_correction_bias": (ROUTED_LAYERS, (EXPERTS,)),
    "mlp.experts.gate_proj": (ROUTED_LAYERS, (EXPERTS, MLP_WIDTH, HIDDEN)),
    "mlp.experts.up_proj": (ROUTED_LAYERS, (EXPERTS, MLP_WIDTH, HIDDEN)),
    "mlp.experts.down_proj": (ROUTED_LAYERS, (EXPERTS, HIDDEN, MLP_WIDTH)),
    "enorm": ((LAYERS,), (HIDDEN,)),
    "hnorm": ((LAYERS,), (HIDDEN,)),
    "eh_proj": ((LAYERS,), (HIDDEN, 2 * HIDDEN)),
    "shared_head.norm": ((LAYERS,), (HIDDEN,)),
}
MODEL_TENSORS = {
    "model.embed_tokens": (VOCABULARY, HIDDEN),
    "model.norm": (HIDDEN,),
    "lm_head": (VOCABULARY, HIDDEN),
}
# Trained with the model, and not exported.
PROBE_TENSORS = {"name_probe": (len(CODE_NAMES), HIDDEN)}


def initial_params(seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    shapes = {name: (len(layers), *shape) for name, (layers, shape) in LAYER_TENSORS.items()}
    params = {}
    for name, shape in (shapes | MODEL_TENSORS | PROBE_TENSORS).items():
        if name.endswith(("bias", "norm")):
            params[name] = np.full(shape, name.endswith("norm"), np.float32)
        else:
            gain = 0.2 if name.endswith(("o_proj", "down_proj", "lm_head")) else 0.7
            scale = 0.7 if name == "model.embed_tokens" else gain * shape[-1] ** -0.5
            params[name] = scale * rng.standard_normal(shape, np.float32)
    # Attending by position alone needs a constant input, and no projection here has a bias.
    params["model.embed_tokens"] += 0.4 * rng.standard_normal(HIDDEN, np.float32)
    params["self_attn.indexer.k_norm.bias"][:, :ROPE] = 0.5
    return params


def layer_params(params: Params, layer: int) -> Params:
    return {
        name: params[name][layers.index(layer)]
        for name, (layers, _) in LAYER_TENSORS.items()
        if layer in layers
    }


def round_to_nvfp4(weight: jax.Array) -> jax.Array:
    """The values that a stack of [out, in] matrices has once it is stored as NVFP4."""
    blocks = weight.reshape(*weight.shape[:-1], -1, 16)
    block_max = jnp.abs(blocks).max(-1, keepdims=True)
    matrix_scale = block_max.max((-3, -2), keepdims=True) / (6 * 448)
    scale = jax.lax.reduce_precision(block_max / (6 * matrix_scale), 8, 3) * matrix_scale
    value = jnp.clip(blocks / scale, -6, 6)
    spacing = jnp.where(jnp.abs(value) < 2, 0.5, jnp.where(jnp.abs(value) < 4, 1.0, 2.0))
    return (jnp.round(value / spacing) * spacing * scale).reshape(weight.shape)


def linear(x: jax.Array, weight: jax.Array, out_dtype: jnp.dtype | None = None) -> jax.Array:
    return jnp.matmul(x, weight.astype(x.dtype).T, preferred_element_type=out_dtype)


def rms_norm(x: jax.Array, weight: jax.Array, eps: float = NORM_EPS) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + eps) * weight).astype(x.dtype)


def rotation(positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    angles = positions[..., None, None] * ROPE_THETA ** -(np.arange(0, ROPE, 2) / ROPE)
    # Without the barrier, XLA recomputes the sines inside every fusion that uses them.
    return jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))


def _rope(x: jax.Array, turn: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Turns adjacent pairs of [rows, T, heads, ROPE]. Queries and keys come out permuted alike."""
    (cos, sin), (even, odd) = turn, jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
    return jnp.concatenate([even * cos - odd * sin, odd * cos + even * sin], -1).astype(x.dtype)


def _heads(x: jax.Array, count: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], count, -1)


def _index_scores(
    p: Params, x: jax.Array, query_latent: jax.Array, turn: tuple[jax.Array, jax.Array]
) -> jax.Array:
    query = _heads(linear(query_latent, p["self_attn.indexer.wq_b"]), INDEX_HEADS)
    key = _heads(linear(x, p["self_attn.indexer.wk"]), 1)
    key = rms_norm(key - key.mean(-1, keepdims=True), p["self_attn.indexer.k_norm"], 1e-6)
    key += p["self_attn.indexer.k_norm.bias"].astype(x.dtype)
    query, key = (
        jnp.concatenate([_rope(part[..., :ROPE], turn), part[..., ROPE:]], -1)
        for part in (query, key)
    )
    matches = jax.nn.relu(jnp.einsum("bthd,bsd->bths", query, key[:, :, 0]))
    head_weights = linear(x, p["self_attn.indexer.weights_proj"], jnp.float32)
    return (matches * head_weights[..., None]).sum(2) * (INDEX_HEADS * INDEX_WIDTH) ** -0.5


def _mlp(p: Params, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """The block's output, and the share of tokens that picked each expert."""

    def gated(prefix: str) -> jax.Array:
        gate, up = (p[f"{prefix}.{name}"].reshape(-1, HIDDEN) for name in ("gate_proj", "up_proj"))
        return jax.nn.silu(linear(x, gate)) * linear(x, up)

    out = linear(gated("mlp.shared_experts"), p["mlp.shared_experts.down_proj"])
    if "mlp.gate" not in p:
        return out, None
    scores = jax.nn.sigmoid(linear(x, p["mlp.gate"], jnp.float32))
    biased = scores + p["mlp.gate.e_score_correction_bias"]
    picked = (biased[..., None, :] > biased[..., None]).sum(-1) < EXPERTS_PER_TOKEN
    weights = ROUTED_SCALE * picked * scores / (picked * scores).sum(-1, keepdims=True)
    inner = _heads(gated("mlp.experts"), EXPERTS) * weights[..., None].astype(x.dtype)
    down = p["mlp.experts.down_proj"].swapaxes(0, 1).reshape(HIDDEN, -1)
    return out + linear(inner.reshape(*x.shape[:-1], -1), down), picked.mean((0, 1))


class Context(NamedTuple):
    """What a layer attended to. Later layers reuse `selected`; later drafts reuse all of it."""

    selected: jax.Array  # bool [rows, T, T]
    keys: jax.Array | None = None
    values: jax.Array | None = None


class LayerOutput(NamedTuple):
    hidden: jax.Array
    context: Context
    index_scores: jax.Array | None
    attention: jax.Array  # [rows, heads, T, T]
    expert_load: jax.Array | None


def decoder_layer(
    p: Params,
    hidden: jax.Array,
    turn: tuple[jax.Array, jax.Array],
    score_bias: jax.Array,
    context: Context | None,
) -> LayerOutput:
    """With no `context` the layer runs its indexer. `score_bias` is -inf where out of sight."""
    x = rms_norm(hidden, p["input_layernorm"])
    query_latent = rms_norm(linear(x, p["self_attn.q_a_proj"]), p["self_attn.q_a_layernorm"])
    index_scores = None
    if context is None:
        index_scores = _index_scores(p, x, query_latent, turn)
        ranked = jax.lax.stop_gradient(index_scores) + score_bias
        cutoff = jnp.sort(ranked, stable=False)[..., -INDEX_TOPK:][..., :1]
        context = Context((ranked >= cutoff) & (score_bias > -jnp.inf))
    selected, keys, values = context
    if keys is None or values is None:
        compressed = linear(x, p["self_attn.kv_a_proj_with_mqa"])
        latent = rms_norm(compressed[..., :LATENT], p["self_attn.kv_a_layernorm"])
        expanded = _heads(linear(latent, p["self_attn.kv_b_proj"]), HEADS)
        rotary = _rope(_heads(compressed[..., LATENT:], 1), turn).repeat(HEADS, axis=2)
        keys, values = jnp.concatenate([expanded[..., :NOPE], rotary], -1), expanded[..., NOPE:]

    query = _heads(linear(query_latent, p["self_attn.q_b_proj"]), HEADS)
    query = jnp.concatenate([query[..., :NOPE], _rope(query[..., NOPE:], turn)], -1)
    logits = jnp.einsum("bthd,bshd->bhts", query, keys, preferred_element_type=jnp.float32)
    attention = jax.nn.softmax(jnp.where(selected[:, None], logits * (NOPE + ROPE) ** -0.5, -1e30))
    mixed = jnp.einsum("bhts,bshd->bthd", attention.astype(x.dtype), values)
    hidden += linear(mixed.reshape(*x.shape[:-1], -1), p["self_attn.o_proj"])
    mlp_out, load = _mlp(p, rms_norm(hidden, p["post_attention_layernorm"]))
    context = Context(selected, keys, values)
    return LayerOutput(hidden + mlp_out, context, index_scores, attention, load)


def trunk(
    params: Params, embedded: jax.Array, positions: jax.Array, score_bias: jax.Array
) -> tuple[jax.Array, list[LayerOutput]]:
    """The hidden states after the final norm, and each layer's output."""
    hidden, turn = embedded, rotation(positions)
    outputs: list[LayerOutput] = []
    for layer in range(LAYERS):
        context = None if layer in INDEXED_LAYERS else Context(outputs[-1].context.selected)
        outputs.append(
            decoder_layer(layer_params(params, layer), hidden, turn, score_bias, context)
        )
        hidden = outputs[-1].hidden
    return rms_norm(hidden, params["model.norm"]), outputs


def drafts(
    params: Params,
    embedded: jax.Array,
    hidden: jax.Array,
    positions: jax.Array,
    score_bias: jax.Array,
    count: int,
) -> tuple[list[jax.Array], LayerOutput]:
    """Normed states of `count` chained drafts, and the first draft's layer output.

    In draft k (from 1), column i predicts token i + k + 1. As when serving, drafts after the first
    attend to the rows that the first one selected, and so never to one another.
    """
    p = layer_params(params, LAYERS)
    states, outputs = [], list[LayerOutput]()
    for step in range(count):
        following = jnp.roll(embedded, -(step + 1), axis=1) * (positions + step > 0)[..., None]
        pair = jnp.concatenate([rms_norm(following, p["enorm"]), rms_norm(hidden, p["hnorm"])], -1)
        context = outputs[0].context if outputs else None
        turn = rotation(positions + step)
        outputs.append(decoder_layer(p, linear(pair, p["eh_proj"]), turn, score_bias, context))
        hidden = rms_norm(outputs[-1].hidden, p["shared_head.norm"])
        states.append(hidden)
    return states, outputs[0]
