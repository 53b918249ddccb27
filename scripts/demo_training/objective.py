"""The training loss, and the accuracy figures that come with it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from demo_training import model
from demo_training.batches import RECENT_TOKENS, Batch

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
    expert_load: jax.Array


def _mean(values: jax.Array, weights: jax.Array) -> jax.Array:
    return (values * weights).sum() / jnp.maximum(weights.sum(), 1)


def _with_quantized_experts(params: model.Params, enabled: bool) -> model.Params:
    """Rounds on the way forward only. The MTP layer, last in each stack, stays unquantized."""
    rounded = dict(params)
    in_trunk = (jnp.array(model.ROUTED_LAYERS) < model.LAYERS)[:, None, None, None]
    for name, weight in params.items():
        if name.startswith("mlp.experts."):
            fixed = jax.lax.stop_gradient(weight)
            error = model.round_to_nvfp4(fixed) - fixed
            rounded[name] = weight + jnp.where(enabled & in_trunk, error, 0)
    return rounded


def _ranking_loss(scores: jax.Array, keep: jax.Array, drop: jax.Array) -> jax.Array:
    """Per query. Led by the worst score on each side, since that is what a top-k gets wrong."""
    worst_kept = jax.nn.logsumexp(jnp.where(keep, -scores, -1e4), axis=-1)
    worst_dropped = jax.nn.logsumexp(jnp.where(drop, scores, -1e4), axis=-1)
    return jax.nn.softplus(worst_kept) + jax.nn.softplus(worst_dropped)


def loss(params: model.Params, batch: Batch, phase: Phase) -> tuple[jax.Array, Report]:
    params = _with_quantized_experts(params, phase.quantized)
    columns = jnp.arange(batch.tokens.shape[1])
    back = columns[:, None] - columns
    visible = (back >= 0) & (batch.example[:, :, None] == batch.example[:, None])
    distance = batch.positions[:, :, None] - batch.positions[:, None]
    recent, far = visible & (distance < RECENT_TOKENS), visible & (distance >= _FAR)
    is_evidence = batch.is_evidence[:, None] > 0
    wanted = recent | (visible & is_evidence & (batch.seeks_evidence[..., None] > 0))
    score_bias = jnp.where(visible, 0.0, -jnp.inf)

    def predict(hidden: jax.Array, ahead: int) -> tuple[jax.Array, jax.Array]:
        logits = model.linear(hidden, params["lm_head"], jnp.float32)
        targets = jnp.roll(batch.tokens[: len(hidden)], -ahead, axis=1)
        surprise = optax.softmax_cross_entropy(logits, jax.nn.one_hot(targets, model.VOCABULARY))
        return surprise, logits.argmax(-1) == targets

    # A product with one-hot rows has a far cheaper gradient than a gather has.
    one_hot = jax.nn.one_hot(batch.tokens, model.VOCABULARY, dtype=jnp.bfloat16)
    embedded = model.linear(one_hot, params["model.embed_tokens"].T)
    hidden, layers = model.trunk(params, embedded, batch.positions, score_bias)
    predicts_reply = jnp.roll(batch.is_reply, -1, axis=1)
    surprise, right = predict(hidden, 1)
    losses = {"reply": _mean(surprise, predicts_reply * (1 + 3 * (batch.copy_distance > 0)))}

    # Drafting is the easier job, so a quarter of the rows is enough for it.
    few = slice(max(1, len(hidden) // 4))
    states, draft_layer = model.drafts(
        params, embedded[few], hidden[few], batch.positions[few], score_bias[few], DRAFTS
    )
    counted, accepted, draft_losses, draft_rates = predicts_reply[few], jnp.array(True), [], []
    for ahead, state in enumerate(states, start=2):
        counted *= jnp.roll(batch.is_reply[few], -ahead, axis=1)
        surprise, draft_right = predict(state, ahead)
        accepted &= draft_right
        draft_losses.append(_mean(surprise, counted))
        draft_rates.append(_mean(accepted, counted))
    losses["draft"] = 0.1 * sum(draft_losses, jnp.zeros(()))

    query_weights = (batch.example > 0) * (1 + 3 * predicts_reply + 12 * batch.seeks_evidence)
    for name, weight, output, keep, drop in [
        ("index_recent", 0.03, layers[0], recent, far),
        ("index_lookup", 0.1, layers[LOOKUP_LAYER], wanted, far & ~is_evidence),
        ("index_draft", 0.01, draft_layer, wanted[few], (far & ~is_evidence)[few]),
    ]:
        assert output.index_scores is not None
        ranking = _ranking_loss(output.index_scores, keep, drop)
        losses[name] = weight * _mean(ranking, query_weights[: len(ranking)])

    # Left alone, a copying head appears only after a plateau of unpredictable length.
    is_source = back == batch.copy_distance[..., None] - 1
    on_source = (layers[LOOKUP_LAYER].attention[:, :2] * is_source[:, None]).sum(-1).mean(1)
    losses["copy"] = 0.1 * _mean(-jnp.log(on_source + 1e-4), batch.copy_distance > 0)

    # Matching a question to its fact needs the name on both sides, and neither side gains from
    # carrying it alone. One probe for both makes them carry it, and in the same way.
    entering = model.rms_norm(layers[LOOKUP_LAYER - 1].hidden, jnp.ones(()))
    guesses = model.linear(entering, params["name_probe"], jnp.float32)
    names = jax.nn.one_hot(batch.latest_name - 1, guesses.shape[-1])
    matters = (batch.latest_name > 0) * (1 + 4 * (batch.is_evidence + batch.seeks_evidence))
    losses["name"] = 0.2 * _mean(optax.softmax_cross_entropy(guesses, names), matters)

    loads = [layer.expert_load for layer in [*layers, draft_layer] if layer.expert_load is not None]
    report = Report(losses, ~right & (predicts_reply > 0), jnp.stack(draft_rates), jnp.stack(loads))
    return sum(losses.values(), jnp.zeros(())), report
