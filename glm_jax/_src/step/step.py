"""The step: prefill chunks, decoding and draft verification are all this one function."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from glm_jax._src.core.plan import Sizes
from glm_jax._src.core.xla_settings import Graphs
from glm_jax._src.model.decoder import Decoded, Decoder
from glm_jax._src.model.execution import Execution
from glm_jax._src.model.layer import Stream
from glm_jax._src.ops.attention.cache import KVCache
from glm_jax._src.ops.mask_mailbox import ORDER_WORDS, forbidden_tokens
from glm_jax._src.ops.moe.output import finalized
from glm_jax._src.step.batch import Batch, Bucket, unpack
from glm_jax._src.step.drafting import Drafts, draft
from glm_jax._src.step.sampling import processed_logprobs
from glm_jax._src.step.scoring import summarize
from glm_jax._src.step.state import Cursor, LastStep, SamplerState
from glm_jax._src.step.verify import following_tokens, last_tokens, sampling_rows, verify


@dataclasses.dataclass(frozen=True)
class Program:
    """All that is fixed when a step is traced."""

    bucket: Bucket
    sizes: Sizes
    execution: Execution
    aux_layers: tuple[int, ...] = ()
    synthetic_acceptance_length: float | None = None
    # What becomes of the last hidden states, if not `sample_and_draft`.
    finish: "Finish | None" = None
    graphs: Graphs = "default"
    returns_routes: bool = False
    # Whether the step scores its tokens itself, as the sampler saw them.
    processed_logprobs: bool = False


class State(NamedTuple):
    """Donated to each step."""

    cache: KVCache
    cursor: Cursor
    sampler: SamplerState | None


class Handoff(NamedTuple):
    """From one pipeline stage to the same rank of the next."""

    partial: jax.Array
    residual: jax.Array
    topk_indices: jax.Array | None
    aux_states: tuple[jax.Array, ...]
    cursor: Cursor
    routes: jax.Array | None = None


class Output(NamedTuple):
    # int32, a row a request: how many tokens it yielded, whether they are sound, 1 + drafts
    # tokens, then the next step's drafts.
    sampled: jax.Array
    aux_states: jax.Array | None = None  # [T, layers, hidden]
    routes: jax.Array | None = None  # int16 [T, layers, top_k]
    # With `processed_logprobs`: the fields of `Scores`, [requests, 1 + drafts, ...].
    scores: tuple[jax.Array, ...] | None = None
    # Whatever another `Program.finish` reports.
    extra: jax.Array | None = None
    # The step that each rank believes it ran.
    step_numbers: jax.Array | None = None


class Forward(NamedTuple):
    """What the layers made of a batch."""

    batch: Batch
    decoded: Decoded
    hidden: jax.Array  # [T, hidden]; after the final norm
    mask_order: jax.Array


Finish = Callable[[Program, Decoder, State, Forward], tuple[State, Output]]


def run_step(
    program: Program,
    model: Decoder,
    state: State,
    page_table: jax.Array,
    packed: jax.Array,
    incoming: Handoff | None,
) -> tuple[State, Output | Handoff]:
    """One rank's part of one stage's part of a step.

    `packed` holds the order for its token masks, then the batch, then the step's number.
    """
    execution = program.execution
    fields, number = packed[ORDER_WORDS:-1], packed[-1:]
    cursor = state.cursor if incoming is None else incoming.cursor
    batch = unpack(fields, program.bucket, cursor, page_table, program.sizes.max_model_len)
    aux_states: tuple[jax.Array, ...] = ()
    if incoming is None:
        stream = model.embed(batch.token_ids, execution)
    else:
        stream = Stream(incoming.partial, incoming.residual, incoming.topk_indices)
        aux_states = incoming.aux_states

    decoded = model(stream, state.cache, batch.tokens, execution, program.aux_layers)
    state = state._replace(cache=decoded.cache, cursor=cursor)
    aux_states += decoded.aux_states
    routes = _routes(model, decoded, incoming) if program.returns_routes else None
    if not model.span.is_last:
        partial, residual, topk_indices = decoded.stream
        handoff = Handoff(finalized(partial), residual, topk_indices, aux_states, cursor, routes)
        return state, handoff

    forward = Forward(batch, decoded, model.finish(decoded.stream, execution), packed)
    state, output = (program.finish or sample_and_draft)(program, model, state, forward)[:2]
    if execution.workspace is not None:
        # Exchanges pair up by order alone. Had a rank skipped one and carried on, they would all
        # have completed on the wrong data, and only this last one would show it.
        output = output._replace(step_numbers=execution.gather(number[None]).ravel())
    if model.span.layers.stop in program.aux_layers:
        aux_states += (forward.hidden,)
    if aux_states:
        order = [sorted(set(program.aux_layers)).index(layer) for layer in program.aux_layers]
        output = output._replace(aux_states=jnp.stack([aux_states[i] for i in order], 1))
    return state, output._replace(routes=routes)


def _routes(model: Decoder, decoded: Decoded, incoming: Handoff | None) -> jax.Array:
    """The experts of every layer up to this stage's last, with -1 for a dense layer."""
    shape = (len(decoded.stream.residual), model.span.config.num_experts_per_tok)
    own = [decoded.routed_experts.get(layer, jnp.full(shape, -1)) for layer in model.span.layers]
    routes = jnp.stack(own, 1).astype(jnp.int16)
    if incoming is None or incoming.routes is None:
        return routes
    return jnp.concatenate([incoming.routes, routes], 1)


def sample_and_draft(
    program: Program, model: Decoder, state: State, forward: Forward
) -> tuple[State, Output, Drafts | None]:
    batch, hidden = forward.batch, forward.hidden
    assert state.sampler is not None
    sizes, execution = program.sizes, program.execution
    settings, last_step = state.sampler
    own = jax.tree.map(lambda table: table[batch.slots], settings)
    # A padding request must not switch on the slower ways to sample.
    own = own._replace(temperature=jnp.where(batch.row_counts > 0, own.temperature, 0))

    rows = sampling_rows(batch, 1 + sizes.num_speculative_tokens)
    logits = model.head(hidden[rows.ravel()], execution).reshape(*rows.shape, -1)
    forbidden = None
    if sizes.takes_masks:
        forbidden = forbidden_tokens(forward.mask_order, hidden, logits.shape)
    verified = verify(logits, batch, own, program.synthetic_acceptance_length, forbidden)
    this_step = LastStep(hidden, following_tokens(batch, verified))

    cache, next_tokens, drafts = state.cache, last_tokens(verified)[:, None], None
    if sizes.num_speculative_tokens:
        mtp_cache = model.span.layer_cache(cache, model.span.layers.stop)
        drafts = draft(
            model, mtp_cache, batch, this_step, verified, own.vocab_limit, sizes, execution
        )
        cache = cache.updated(drafts.cache)
        next_tokens = jnp.concatenate([next_tokens, drafts.token_ids], 1)

    lengths = batch.starts + verified.last_rows - batch.first_rows + 1
    cursor = Cursor(
        state.cursor.lengths.at[batch.slots].set(lengths, mode="drop"),
        state.cursor.next_tokens.at[batch.slots].set(next_tokens, mode="drop"),
    )
    yielded = (jnp.arange(rows.shape[1]) < verified.counts[:, None]).astype(jnp.int32)
    history = settings.history.at[batch.slots[:, None], verified.token_ids].add(
        yielded, mode="drop"
    )
    sampler = SamplerState(
        settings._replace(history=history),
        jax.tree.map(_overwrite_start, last_step, this_step),
    )
    sampled = jnp.column_stack(
        [verified.counts, verified.finite, verified.token_ids, next_tokens[:, 1:]]
    )
    scores = None
    if program.processed_logprobs:
        positions = batch.tokens.positions[rows] + 1
        logprobs = processed_logprobs(
            logits, batch.token_ids[rows[:, 1:]], positions, own, forbidden
        )
        scores = jax.vmap(summarize)(logprobs, verified.token_ids)
    return State(cache, cursor, sampler), Output(sampled, scores=scores), drafts


def _overwrite_start(kept: jax.Array, new: jax.Array) -> jax.Array:
    # Not `.at[:n].set`: over the whole array, its empty index crashes XLA's partitioner.
    return jax.lax.dynamic_update_slice_in_dim(kept, new, 0, 0)
