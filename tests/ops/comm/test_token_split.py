"""How tokens are dealt out, and what a lone rank does in place of the exchanges."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glm_jax._src.ops.comm.token_split import TokenSplit
from tests.support.exchange import tp_mesh


@given(st.sampled_from([2, 4, 8]), st.sampled_from([1, 6, 8]), st.integers(1, 5000), st.data())
@settings(max_examples=8, deadline=None, derandomize=True)
def test_ranks_get_whole_tiles_and_nearly_equal_causal_loads(ranks, tile, tokens, data):
    split, real = TokenSplit("tp", ranks, tokens, tile), data.draw(st.integers(1, tokens))
    lengths = np.where(np.arange(tokens) < real, np.arange(tokens) + 1, 0)
    dealt, back = jax.jit(lambda x: (split.deal(x), split.collect(split.deal(x))))(lengths)
    np.testing.assert_array_equal(back, lengths)

    shares = np.reshape(dealt, (ranks, split.rows))
    counts, loads = (shares > 0).sum(1), shares.sum(1)
    assert counts[0] == counts.max() <= counts.min() + tile
    assert loads.max() - loads.min() <= tile * real
    tiles = shares.reshape(-1, tile)
    assert np.all((np.diff(tiles) == 1) | (tiles[:, 1:] == 0))


@pytest.mark.parametrize("exchange", ["sum", "by_token"])
def test_a_lone_rank_reads_all_that_it_would_send(exchange):
    split = TokenSplit("tp", ranks=4, tokens=32, tile=8)
    run = jax.shard_map(
        getattr(split, exchange),
        mesh=tp_mesh(1),
        in_specs=jax.P(),
        out_specs=jax.P(),
        check_vma=False,
    )
    x = np.arange(1, 32 * 3 + 1, dtype=np.float32).reshape(32, 3)
    result = jax.jit(run)(x)
    assert result.shape[-2] == 8 and result.sum() == x.sum()
