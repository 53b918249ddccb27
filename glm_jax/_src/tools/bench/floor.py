"""The bytes that one rank must read in a verify step, by the part of the model that reads them."""

import collections
import math

import jax

from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.ops.layer_slice import Operand
from glm_jax._src.runner.layout import Layout
from glm_jax._src.tools.bench.workload import VERIFIED_TOKENS
from glm_jax._src.weights.description import layer_name


def step_bytes(
    layout: Layout, requests: int, context: int, distinct_experts: float
) -> dict[str, float]:
    """A request's tokens are taken to select the same cache rows, which is the best case."""
    config = layout.model
    attended = requests * min(context + VERIFIED_TOKENS, config.index_topk)
    total: dict[str, float] = collections.defaultdict(float)
    for span, store in layout.stores.items():
        latents, index_keys = layout.cache_shapes(span, 1)
        indexers = sum(config.layer_has_indexer[number] for number in span.layers)
        total["latents"] += attended * len(span.layers) * _layer_bytes(latents) / PAGE_SIZE
        if index_keys is not None:
            keys = requests * context * indexers
            total["indexer keys"] += keys * _layer_bytes(index_keys) / PAGE_SIZE
        modules = store.modules(store.shapes)
        for number in span.layers:
            attention, mlp = (modules[f"{layer_name(number)}.{m}"] for m in ("self_attn", "mlp"))
            total["attention weights"] += sum(map(_bytes, attention.values()))
            if config.layer_is_moe[number]:
                routed = _bytes(mlp["expert_gate_up"]) + _bytes(mlp["expert_down"])
                total["routed experts"] += routed * distinct_experts / config.n_routed_experts
                total["router and shared expert"] += sum(map(_bytes, mlp.values())) - routed
            else:
                total["dense MLP"] += sum(map(_bytes, mlp.values()))
        if span.is_last:
            total["head"] += _bytes(modules["lm_head"]["head"])
    return dict(total)


def _bytes(array: Operand) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _layer_bytes(stack: jax.Array) -> int:
    return _bytes(stack) // stack.shape[0]
