"""Samples at every verified row and keeps the drafts that the target model agrees with.

A draft is accepted when it equals the token that the target sampled at its position. That token
is the very draw of a run without drafts, so drafting changes neither the distribution nor the
text of a seeded request.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from glm_jax._src.step.batch import Batch
from glm_jax._src.step.sampling import position_key, sample
from glm_jax._src.step.state import Settings


class VerifyOutput(NamedTuple):
    """One row a request."""

    token_ids: jax.Array  # [requests, 1 + drafts]
    counts: jax.Array  # how many of `token_ids` hold; 0 for a chunk inside a prompt
    finite: jax.Array
    last_rows: jax.Array  # the last row that stays in the cache


def sampling_rows(batch: Batch, width: int) -> jax.Array:
    """[requests, width]: all rows of a decode, or the last row of a chunk again and again."""
    first, last = batch.first_rows[:, None], (batch.first_rows + batch.row_counts - 1)[:, None]
    return jnp.maximum(jnp.where(batch.is_decode[:, None], first + jnp.arange(width), last), 0)


@jax.named_scope("verify")
def verify(
    logits: jax.Array,
    batch: Batch,
    settings: Settings,
    synthetic_length: float | None,
    forbidden: jax.Array | None = None,
) -> VerifyOutput:
    """`logits` are those of `sampling_rows`, and `settings` has one row a request."""
    width = logits.shape[1]
    rows = sampling_rows(batch, width)
    positions = batch.tokens.positions[rows]
    drafts = batch.token_ids[rows[:, 1:]]
    token_ids = sample(logits, drafts, positions + 1, settings, forbidden)

    if synthetic_length is None:
        agrees = drafts == token_ids[:, :-1]
    else:
        forced = _forced_acceptance(synthetic_length, settings.seed, positions[:, 0])
        agrees = jnp.arange(width - 1) < forced[:, None]
    agrees &= batch.is_decode[:, None] & (positions[:, 1:] >= 0)
    accepted = jnp.where(agrees, width - 1, jnp.arange(width - 1)).min(1, initial=width - 1)
    column = jnp.arange(width)
    token_ids = jnp.where(column < accepted[:, None], jnp.pad(drafts, ((0, 0), (0, 1))), token_ids)

    samples = (batch.next_tokens < 0) & (batch.row_counts > 0)
    finite = (jnp.isfinite(logits).all(-1) | (column > accepted[:, None])).all(1)
    return VerifyOutput(
        token_ids, jnp.where(samples, accepted + 1, 0), finite, rows[:, 0] + accepted
    )


def following_tokens(batch: Batch, verified: VerifyOutput) -> jax.Array:
    """[T]: the token after each row, or -1 for padding and for rejected drafts."""
    row, request = jnp.arange(len(batch.token_ids)), batch.request_of_row
    last_rows = verified.last_rows[request]
    after_last = jnp.where(verified.counts > 0, last_tokens(verified), batch.next_tokens)
    following = jnp.where(row < last_rows, jnp.roll(batch.token_ids, -1), after_last[request])
    return jnp.where((row <= last_rows) & (batch.tokens.positions >= 0), following, -1)


def last_tokens(verified: VerifyOutput) -> jax.Array:
    column = jnp.maximum(verified.counts - 1, 0)
    return verified.token_ids[jnp.arange(len(column)), column]


def _forced_acceptance(length: float, seeds: jax.Array, positions: jax.Array) -> jax.Array:
    """Drafts to accept so that steps yield `length` tokens on average, with the least spread."""
    fraction, whole = math.modf(length - 1)
    draws = jax.vmap(lambda seed, at: jax.random.uniform(position_key(~seed, at)))(seeds, positions)
    return int(whole) + (draws < fraction)
