"""The embedding and the head. Each rank holds one run of the vocabulary."""

import jax
import jax.numpy as jnp
from flax import nnx

from glm_jax._src.model.execution import Execution
from glm_jax._src.ops.layer_slice import gather
from glm_jax._src.weights.store import ModuleWeights


class Embedding(nnx.Module):
    def __init__(self, weights: ModuleWeights) -> None:
        self.table = nnx.data(weights["embedding"])

    @jax.named_scope("embedding")
    def __call__(self, token_ids: jax.Array, execution: Execution) -> jax.Array:
        """This rank's partial: zeros for the tokens of other ranks, and for -1."""
        owner, row = jnp.divmod(token_ids, self.table.shape[0])
        return jnp.where(execution.plays(owner)[:, None], gather(self.table, row), 0)


class Head(nnx.Module):
    def __init__(self, weights: ModuleWeights) -> None:
        self.weight = nnx.data(weights["head"])

    @jax.named_scope("head")
    def __call__(self, hidden: jax.Array, execution: Execution) -> jax.Array:
        """Float32 logits over the whole vocabulary, the same on every rank."""
        return execution.gather(self._own_logits(hidden, execution)).reshape(len(hidden), -1)

    @jax.named_scope("head")
    def argmax(self, hidden: jax.Array, limit: jax.Array, execution: Execution) -> jax.Array:
        """Each row's best token below its `limit`. Ranks exchange only their winners."""
        logits = self._own_logits(hidden, execution)
        first = execution.rank * logits.shape[1]
        logits = jnp.where(first + jnp.arange(logits.shape[1]) < limit[:, None], logits, -jnp.inf)
        # Token ids are exact in float32.
        winner = jnp.stack([logits.max(1), (first + logits.argmax(1)).astype(jnp.float32)], 1)
        winners = execution.gather(winner)
        best_rank = winners[..., 0].argmax(1)
        return winners[jnp.arange(len(hidden)), best_rank, 1].astype(jnp.int32)

    def _own_logits(self, hidden: jax.Array, execution: Execution) -> jax.Array:
        return execution.kernels.linear(hidden, self.weight, jnp.float32)
