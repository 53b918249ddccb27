"""Other ends for the step, in place of sampling and drafting."""

import jax
import jax.numpy as jnp

from glm_jax._src.model.decoder import Decoder
from glm_jax._src.step.step import Forward, Output, Program, State


def stop_at_logits(
    program: Program, model: Decoder, state: State, forward: Forward
) -> tuple[State, Output]:
    """Reports each row's best token in place of a sample."""
    return state, _summary(program, forward, model.head(forward.hidden, program.execution))


def stop_before_head(
    program: Program, model: Decoder, state: State, forward: Forward
) -> tuple[State, Output]:
    """As `stop_at_logits`, with the hidden states for logits."""
    return state, _summary(program, forward, forward.hidden)


def count_experts(
    program: Program, model: Decoder, state: State, forward: Forward
) -> tuple[State, Output]:
    """As `stop_at_logits`. Its `extra` is how many distinct experts each MoE layer picked."""
    state, output = stop_at_logits(program, model, state, forward)
    picks = jnp.stack([ids.ravel() for ids in forward.decoded.routed_experts.values()])
    experts = jnp.arange(model.span.config.n_routed_experts)
    return state, output._replace(extra=(picks[..., None] == experts).any(1).sum(1))


def _summary(program: Program, forward: Forward, logits: jax.Array) -> Output:
    logits = logits.reshape(program.bucket.requests, -1, logits.shape[-1])
    finite = jnp.isfinite(logits).all((1, 2))
    return Output(jnp.column_stack([forward.batch.row_counts, finite, logits.argmax(-1)]))
