from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.step.scoring import score


def test_rank_is_the_place_in_a_stable_sort_and_agrees_with_the_top():
    # Few distinct values, so most tokens are tied. Row i is scored for token i.
    logits = np.random.default_rng(0).integers(0, 5, (50, 50)).astype(np.float32)
    rows = np.arange(50)
    step = SimpleNamespace(hidden=jnp.asarray(logits), following=jnp.asarray(rows))
    _, top_ids, _, ranks = jax.jit(lambda: score(lambda hidden, _: hidden, step, rows, None))()
    order = np.argsort(-logits, kind="stable")
    np.testing.assert_array_equal(order[rows, ranks - 1], rows)
    np.testing.assert_array_equal(order[:, :20], top_ids)
