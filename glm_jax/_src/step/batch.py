"""A step's requests as one int32 buffer: how the host packs it and the device reads it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.core.plan import StepPlan
from glm_jax._src.ops.attention.cache import TokenBatch
from glm_jax._src.step.state import Cursor

_REQUEST_FIELDS = 5


class Bucket(NamedTuple):
    """The shape that a step is compiled for."""

    requests: int
    tokens: int
    # Set where every request has this many rows, which lets the kernels share more work.
    tokens_per_request: int | None = None

    @property
    def packed_size(self) -> int:
        return _REQUEST_FIELDS * self.requests + 2 * self.tokens


class RowRange(NamedTuple):
    """One request's consecutive rows in a step."""

    slot: int
    first_row: int
    rows: int


class Batch(NamedTuple):
    tokens: TokenBatch
    token_ids: jax.Array  # [T]
    request_of_row: jax.Array  # [T]
    # Each of the rest is [requests].
    slots: jax.Array  # past the last slot for padding, so that writes are dropped
    starts: jax.Array
    first_rows: jax.Array
    row_counts: jax.Array
    is_decode: jax.Array
    next_tokens: jax.Array  # -1 where the step samples


def lay_out(plan: StepPlan, decode_rows: int) -> list[RowRange]:
    """Decodes come first, then chunks, each in the plan's order."""
    sizes = [(slot, decode_rows) for slot in plan.decodes]
    sizes += [(chunk.slot, len(chunk.token_ids)) for chunk in plan.chunks]
    runs, row = [], 0
    for slot, rows in sizes:
        runs.append(RowRange(slot, row, rows))
        row += rows
    return runs


def pack(plan: StepPlan, runs: list[RowRange], bucket: Bucket) -> np.ndarray:
    packed = np.full(bucket.packed_size, -1, np.int32)
    requests = packed[: -2 * bucket.tokens].reshape(bucket.requests, _REQUEST_FIELDS)
    token_ids, request_of_row = packed[-2 * bucket.tokens :].reshape(2, bucket.tokens)
    for index, run in enumerate(runs):
        rows = slice(run.first_row, run.first_row + run.rows)
        requests[index, :3] = run
        request_of_row[rows] = index
        if index >= len(plan.decodes):
            chunk = plan.chunks[index - len(plan.decodes)]
            requests[index, 3:] = chunk.start, -1 if chunk.next_token is None else chunk.next_token
            token_ids[rows] = chunk.token_ids
    return packed


@jax.named_scope("batch")
def unpack(
    packed: jax.Array, bucket: Bucket, cursor: Cursor, page_table: jax.Array, max_model_len: int
) -> Batch:
    """Decodes take their start and their tokens from the cursor."""
    requests = packed[: -2 * bucket.tokens].reshape(bucket.requests, _REQUEST_FIELDS)
    token_ids, request = packed[-2 * bucket.tokens :].reshape(2, bucket.tokens)
    slots, first_rows, row_counts, starts, next_tokens = requests.T
    slots = jnp.where(slots < 0, len(page_table), slots)
    is_decode = starts < 0
    starts = jnp.where(is_decode, cursor.lengths[slots], starts)

    offsets = jnp.arange(bucket.tokens) - first_rows[request]
    positions = jnp.where(request >= 0, starts[request] + offsets, -1)
    tokens = place_tokens(
        positions, slots[request], page_table, max_model_len, bucket.tokens_per_request
    )
    token_ids = jnp.where(is_decode[request], cursor.next_tokens[tokens.slots, offsets], token_ids)
    token_ids = jnp.where(tokens.positions >= 0, token_ids, -1)
    return Batch(
        tokens, token_ids, request, slots, starts, first_rows, row_counts, is_decode, next_tokens
    )


def place_tokens(
    positions: jax.Array,
    slots: jax.Array,
    page_table: jax.Array,
    max_model_len: int,
    tokens_per_request: int | None,
) -> TokenBatch:
    """Finds each token's cache row. Drafts that run past the limit become padding."""
    valid = (positions >= 0) & (positions < max_model_len)
    slots = jnp.minimum(slots, len(page_table) - 1)
    page, offset = jnp.divmod(jnp.maximum(positions, 0), PAGE_SIZE)
    slot_mapping = page_table[slots, page] * PAGE_SIZE + offset
    return TokenBatch(
        jnp.where(valid, positions, -1),
        slots,
        jnp.where(valid, slot_mapping, -1),
        page_table,
        tokens_per_request,
    )
