"""The bytes that one rank must read in a verify step, by the part of the model that reads them."""

import collections

from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.model.mlp import MoE
from glm_jax._src.runner.budget import nbytes
from glm_jax._src.runner.layout import Layout
from glm_jax._src.tools.bench.workload import VERIFIED_TOKENS


def step_bytes(
    layout: Layout, requests: int, context: int, distinct_experts: float
) -> dict[str, float]:
    """A request's tokens are taken to select the same cache rows, which is the best case."""
    config = layout.model
    attended = requests * min(context + VERIFIED_TOKENS, config.index_topk)
    total: dict[str, float] = collections.defaultdict(float)
    for span, model in layout.abstract_models.items():
        for layer, page in zip(model.layers, layout.cache_shapes(span, 1), strict=False):
            total["attention weights"] += nbytes(layer.attention)
            total["latents"] += attended * nbytes(page.latents) / PAGE_SIZE
            total["indexer keys"] += requests * context * nbytes(page.index_keys) / PAGE_SIZE
            if isinstance(layer.mlp, MoE):
                routed = nbytes((layer.mlp.gate_up, layer.mlp.down))
                total["routed experts"] += routed * distinct_experts / config.n_routed_experts
                total["router and shared expert"] += nbytes(layer.mlp) - routed
            else:
                total["dense MLP"] += nbytes(layer.mlp)
        if span.is_last:
            total["head"] += nbytes(model.head)
    return dict(total)
