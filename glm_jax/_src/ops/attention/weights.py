"""The parameters of one rank's attention block, as both the reference and the kernels read them."""

from typing import NamedTuple

from glm_jax._src.ops.layer_slice import Operand

INDEX_KEY_NORM_EPS = 1e-6


class AttentionWeights(NamedTuple):
    """Matrices are [out, in], or packed FP8 but for `kv_up`.

    Parts in brackets exist only in a layer with an indexer.
    """

    # q_a_proj, kv_a_proj_with_mqa, (wk, weights_proj), stacked.
    down: Operand
    # q_b_proj, (wq_b), stacked, with the columns multiplied by q_a_layernorm's weight. What is
    # left of that norm is a factor per token, so nothing need run between the two projections.
    query_up: Operand
    # kv_b_proj as [heads, nope + v, latent]: each head's Wk, then its Wv.
    kv_up: Operand
    output: Operand
    # Float32: kv_a_layernorm's weight, (k_norm's weight, k_norm's bias).
    norms: Operand
    # q_a_layernorm's weight, where `query_up` is FP8 and so has not been multiplied by it.
    query_gains: Operand | None = None
