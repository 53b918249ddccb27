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
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The fields of `Scores`, for the tokens that follow `rows`."""
    logprobs = jax.nn.log_softmax(head(last_step.hidden[rows], execution))
    own = logprobs[jnp.arange(len(rows)), last_step.following[rows]]
    top_logprobs, top_ids = jax.lax.top_k(logprobs, MAX_LOGPROBS)
    return own, top_ids, top_logprobs
