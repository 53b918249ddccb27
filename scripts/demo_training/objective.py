"""The training loss, and the accuracy figures that come with it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from demo_training.batches import RECENT_TOKENS, Batch
from demo_training.student import LAYERS, VOCABULARY, Student
from glm_jax import GlmForCausalLM

DRAFTS = 3
LOOKUP_LAYER = 2  # Its indexer finds far evidence, and two of its heads copy from the prompt.
_FAR = RECENT_TOKENS + 8  # From here on a token should lose its place, unless it is evidence.


class Phase(NamedTuple):
    learning_rate: float  # A share of the peak.
    quantized: bool


class Report(NamedTuple):
    losses: dict[str, jax.Array]
    wrong: jax.Array  # bool [rows, T]: a reply token that is not the model's first choice.
    draft_rates: jax.Array  # [DRAFTS]: how often all drafts up to this one are right.
    expert_load: jax.Array  # [layers after the first, experts]: the share of tokens that pick each.


def _mean(values: jax.Array, weights: jax.Array) -> jax.Array:
    return (values * weights).sum() / jnp.maximum(weights.sum(), 1)


def round_to_nvfp4(weight: jax.Array) -> jax.Array:
    """The values that a stack of [out, in] matrices has once it is stored as NVFP4."""
    blocks = weight.reshape(*weight.shape[:-1], -1, 16)
    block_max = jnp.abs(blocks).max(-1, keepdims=True)
    matrix_scale = block_max.max((-3, -2), keepdims=True) / (6 * 448)
    scale = jax.lax.reduce_precision(block_max / (6 * matrix_scale), 8, 3) * matrix_scale
    value = jnp.clip(blocks / scale, -6, 6)
    spacing = jnp.where(jnp.abs(value) < 2, 0.5, jnp.where(jnp.abs(value) < 4, 1.0, 2.0))
    return (jnp.round(value / spacing) * spacing * scale).reshape(weight.shape)


def _with_quantized_experts(glm: GlmForCausalLM, enabled: bool) -> GlmForCausalLM:
    """Rounds on the way forward only. The MTP layer stays unquantized."""
    glm = nnx.clone(glm)
    for layer in glm.model.layers[1:LAYERS]:
        experts = layer.mlp.experts
        for weight, matrices in ((experts.gate_up_proj, 2), (experts.down_proj, 1)):
            count, rows, columns = weight.shape
            fixed = jax.lax.stop_gradient(weight[...]).reshape(count, matrices, -1, columns)
            error = (round_to_nvfp4(fixed) - fixed).reshape(count, rows, columns)
            weight[...] += jnp.where(enabled, error, 0)
    return glm


def _ranking_loss(scores: jax.Array, keep: jax.Array, drop: jax.Array) -> jax.Array:
    """Per query. Led by the worst score on each side, since that is what a top-k gets wrong."""
    worst_kept = jax.nn.logsumexp(jnp.where(keep, -scores, -1e4), axis=-1)
    worst_dropped = jax.nn.logsumexp(jnp.where(drop, scores, -1e4), axis=-1)
    return jax.nn.softplus(worst_kept) + jax.nn.softplus(worst_dropped)


def loss(student: Student, batch: Batch, phase: Phase) -> tuple[jax.Array, Report]:
    glm = _with_quantized_experts(student.glm, phase.quantized)
    columns = jnp.arange(batch.tokens.shape[1])
    back = columns[:, None] - columns
    visible = (back >= 0) & (batch.example[:, :, None] == batch.example[:, None])
    distance = batch.positions[:, :, None] - batch.positions[:, None]
    recent, far = visible & (distance < RECENT_TOKENS), visible & (distance >= _FAR)
    is_evidence = batch.is_evidence[:, None] > 0
    wanted = recent | (visible & is_evidence & (batch.seeks_evidence[..., None] > 0))

    def predict(logits: jax.Array, ahead: int) -> tuple[jax.Array, jax.Array]:
        targets = jnp.roll(batch.tokens[: len(logits)], -ahead, axis=1)
        surprise = optax.softmax_cross_entropy(logits, jax.nn.one_hot(targets, VOCABULARY))
        return surprise, logits.argmax(-1) == targets

    shown = {"output_routed_experts": True, "output_index_scores": True}
    trunk = glm(
        batch.tokens,
        position_ids=batch.positions,
        segment_ids=batch.example,
        output_hidden_states=True,
        output_attentions=True,
        **shown,
    )
    predicts_reply = jnp.roll(batch.is_reply, -1, axis=1)
    surprise, right = predict(trunk.logits, 1)
    losses = {"reply": _mean(surprise, predicts_reply * (1 + 3 * (batch.copy_distance > 0)))}

    # Drafting is the easier job, so a quarter of the rows is enough for it.
    few = slice(max(1, len(batch.tokens) // 4))
    drafts = glm.draft(
        batch.tokens[few],
        trunk.hidden_states[-1][few],
        position_ids=batch.positions[few],
        segment_ids=batch.example[few],
        num_drafts=DRAFTS,
        **shown,
    )
    counted, accepted, draft_losses, draft_rates = predicts_reply[few], jnp.array(True), [], []
    for ahead, draft in enumerate(drafts, start=2):
        counted *= jnp.roll(batch.is_reply[few], -ahead, axis=1)
        surprise, draft_right = predict(draft.logits, ahead)
        accepted &= draft_right
        draft_losses.append(_mean(surprise, counted))
        draft_rates.append(_mean(accepted, counted))
    losses["draft"] = 0.1 * sum(draft_losses, jnp.zeros(()))

    query_weights = (batch.example > 0) * (1 + 3 * predicts_reply + 12 * batch.seeks_evidence)
    for name, weight, scores, keep, drop in [
        ("index_recent", 0.03, trunk.index_scores[0], recent, far),
        ("index_lookup", 0.1, trunk.index_scores[LOOKUP_LAYER], wanted, far & ~is_evidence),
        ("index_draft", 0.01, drafts[0].index_scores[0], wanted[few], (far & ~is_evidence)[few]),
    ]:
        ranking = _ranking_loss(scores, keep, drop)
        losses[name] = weight * _mean(ranking, query_weights[: len(ranking)])

    # Left alone, a copying head appears only after a plateau of unpredictable length.
    is_source = back == batch.copy_distance[..., None] - 1
    on_source = (trunk.attentions[LOOKUP_LAYER][:, :2] * is_source[:, None]).sum(-1).mean(1)
    losses["copy"] = 0.1 * _mean(-jnp.log(on_source + 1e-4), batch.copy_distance > 0)

    # Matching a question to its fact needs the name on both sides, and neither side gains from
    # carrying it alone. One probe for both makes them carry it, and in the same way.
    entering = trunk.hidden_states[LOOKUP_LAYER].astype(jnp.float32)
    entering *= jax.lax.rsqrt((entering**2).mean(-1, keepdims=True) + 1e-5)
    guesses = entering @ student.name_probe[...].T
    names = jax.nn.one_hot(batch.latest_name - 1, guesses.shape[-1])
    matters = (batch.latest_name > 0) * (1 + 4 * (batch.is_evidence + batch.seeks_evidence))
    losses["name"] = 0.2 * _mean(optax.softmax_cross_entropy(guesses, names), matters)

    loads = [
        jax.nn.one_hot(routes, glm.config.n_routed_experts).sum(-2).mean((0, 1))
        for routes in (trunk.routed_experts[:, :, 1:], drafts[0].routed_experts)
    ]
    wrong = ~right & (predicts_reply > 0)
    report = Report(losses, wrong, jnp.stack(draft_rates), jnp.concatenate(loads))
    return sum(losses.values(), jnp.zeros(())), report
