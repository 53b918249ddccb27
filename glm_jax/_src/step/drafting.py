"""Runs the MTP layer over a step's rows, then on its own drafts."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from glm_jax._src.core.plan import Sizes
from glm_jax._src.model.decoder import Decoder
from glm_jax._src.model.execution import Execution
from glm_jax._src.ops.attention.cache import LayerCache
from glm_jax._src.step.batch import Batch, place_tokens
from glm_jax._src.step.state import LastStep
from glm_jax._src.step.verify import VerifyOutput


class Drafts(NamedTuple):
    token_ids: jax.Array  # [requests, drafts]
    hidden: jax.Array  # [requests, drafts, hidden]; what the head read for each
    cache: LayerCache


@jax.named_scope("draft")
def draft(
    model: Decoder,
    cache: LayerCache,
    batch: Batch,
    rows: LastStep,
    verified: VerifyOutput,
    vocab_limit: jax.Array,
    sizes: Sizes,
    execution: Execution,
) -> Drafts:
    # Rejected rows become padding, so that no expert is read for them.
    kept = rows.following >= 0
    tokens = dataclasses.replace(
        batch.tokens,
        positions=jnp.where(kept, batch.tokens.positions, -1),
        slot_mapping=jnp.where(kept, batch.tokens.slot_mapping, -1),
    )
    embedded = model.embedding(rows.following, execution)
    hidden, cache, topk_indices = model.mtp(embedded, rows.hidden, cache, tokens, None, execution)

    last = verified.last_rows
    positions = jnp.where(verified.counts > 0, tokens.positions[last], -1)
    shared = topk_indices[last] if model.span.config.index_share_for_mtp_iteration else None
    states = [hidden[last]]
    token_ids = [model.head.argmax(states[-1], vocab_limit, execution)]
    for ahead in range(1, sizes.num_speculative_tokens):
        tokens = place_tokens(
            jnp.where(positions >= 0, positions + ahead, -1),
            batch.slots,
            tokens.page_table,
            sizes.max_model_len,
            tokens_per_request=1,
        )
        embedded = model.embedding(token_ids[-1], execution)
        hidden, cache, _ = model.mtp(embedded, states[-1], cache, tokens, shared, execution)
        states.append(hidden)
        token_ids.append(model.head.argmax(hidden, vocab_limit, execution))
    return Drafts(jnp.stack(token_ids, 1), jnp.stack(states, 1), cache)
