"""Log-probabilities of the last step's rows. A program of its own, so a step never pays for it."""

import jax
import jax.numpy as jnp

from glm_jax._src.core.sampling_params import MAX_LOGPROBS
from glm_jax._src.model.execution import Execution
from glm_jax._src.model.vocabulary import Head
from glm_jax._src.step.state import LastStep

ROWS_PER_CALL = 32


def score(
    head: Head, last_step: LastStep, rows: jax.Array, execution: Execution
) -> tuple[jax.Array, ...]:
    """The fields of `Scores`, for the tokens that follow `rows`."""
    logprobs = jax.nn.log_softmax(head(last_step.hidden[rows], execution))
    return summarize(logprobs, last_step.following[rows])


def summarize(logprobs: jax.Array, tokens: jax.Array) -> tuple[jax.Array, ...]:
    own = logprobs[jnp.arange(len(tokens)), tokens]
    top_logprobs, top_ids = jax.lax.top_k(logprobs, MAX_LOGPROBS)
    # A tie goes to the lower id, as in `top_k`.
    is_lower_id = jnp.arange(logprobs.shape[1]) < tokens[:, None]
    ahead = jnp.where(is_lower_id, logprobs >= own[:, None], logprobs > own[:, None])
    return own, top_ids, top_logprobs, 1 + ahead.sum(1, dtype=jnp.int32)
