"""The embedding and the head. Each rank holds one run of the vocabulary."""

import jax
import jax.numpy as jnp
from flax import nnx

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.model.execution import Execution
from glm_jax._src.ops.linear import linear
from glm_jax._src.weights.source import WeightSource


class Embedding(nnx.Module):
    def __init__(self, config: ModelConfig, source: WeightSource) -> None:
        shape = (config.vocab_size, config.hidden_size)
        self.table = nnx.Param(source.matrix("model.embed_tokens", shape, split=0))

    @jax.named_scope("embedding")
    def __call__(self, token_ids: jax.Array, execution: Execution) -> jax.Array:
        """This rank's partial: zeros for the tokens of other ranks, and for -1."""
        table = self.table[...]
        owner, row = jnp.divmod(token_ids, len(table))
        mine = owner >= 0 if execution.is_looped_back else owner == execution.rank
        return jnp.where(mine[:, None], table[row], 0)


class Head(nnx.Module):
    def __init__(self, config: ModelConfig, source: WeightSource) -> None:
        shape = (config.vocab_size, config.hidden_size)
        self.weight = nnx.Param(source.matrix("lm_head", shape, split=0))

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
        return linear(hidden, self.weight[...], backend=execution.backend, out_dtype=jnp.float32)
