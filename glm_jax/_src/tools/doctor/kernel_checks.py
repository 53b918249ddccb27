"""Runs each block's CUDA kernels beside its reference, at one rank's shapes, on random weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.model.attention import Attention
from glm_jax._src.model.mlp import DenseMLP, MoE
from glm_jax._src.ops.attention import cache as paged_cache
from glm_jax._src.ops.kernels import REFERENCE, Kernels
from glm_jax._src.runner.layout import Layout
from glm_jax._src.weights import description
from glm_jax._src.weights.dummy import DummySource
from glm_jax._src.weights.store import read_unstacked

# Above 128 tokens the prefill kernels take over from the decode ones.
_DECODE_TOKENS, _PREFILL_TOKENS = 4, 192
# Several BF16 roundings apart. An FP8 cache adds roundings that can fall either way.
_LIMIT, _FP8_LIMIT = 0.03, 0.06
# Positions whose scores nearly tie may be picked by one side only.
_SELECTION_LIMIT = 0.1


class Deviation(NamedTuple):
    """How far a kernel is from its reference, and how far it may be."""

    error: float
    limit: float


def block_checks(layout: Layout, kernels: Kernels) -> dict[str, Callable[[], dict[str, Deviation]]]:
    """Each check runs on the default device, and gives a deviation for each of its results."""
    model = layout.model

    def one_of(ranks: int) -> DummySource:
        return DummySource(model, 0, ranks, jnp.dtype(jnp.bfloat16), False, layout.dense_dtype)

    source = one_of(layout.ranks)
    checks: dict[str, Callable[[], dict[str, Deviation]]] = {
        "projection": functools.partial(_projection, kernels, source)
    }
    if not all(model.layer_is_moe):
        checks["dense MLP"] = functools.partial(_dense_mlp, kernels, source)
    for phase, tokens in [("decode", _DECODE_TOKENS), ("prefill", _PREFILL_TOKENS)]:
        # A split step may attend with all ranks' heads.
        few_heads = model.num_attention_heads // layout.ranks < kernels.attention.head_tile
        heads = one_of(1) if few_heads and phase == "prefill" else source
        checks[f"attention, {phase}"] = functools.partial(
            _attention, kernels, heads, layout.kv_dtype, tokens
        )
        if any(model.layer_is_moe):
            checks[f"MoE, {phase}"] = functools.partial(_moe, kernels, source, tokens)
        if layout.drafts:
            mtp = source.scope(f"model.layers.{model.num_hidden_layers}")
            checks[f"MTP's MoE, {phase}"] = functools.partial(_moe, kernels, mtp, tokens)
    return checks


def _worst_row(actual: Any, expected: Any) -> float:
    """The largest relative error of a row. It is NaN if any value is."""
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    return float(
        np.max(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1))
    )


def _inputs(source: DummySource, tokens: int) -> np.ndarray:
    shape = (tokens, source.config.hidden_size)
    return np.random.default_rng(tokens).standard_normal(shape).astype(source.dtype)


def _block(kind: Any, groups: list[description.Group], source: DummySource) -> Any:
    return kind(source.config, read_unstacked(source.config, groups, source))


def _both(kernels: Kernels, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """The results with the kernels, then with the references."""
    return [
        jax.device_get(jax.jit(functools.partial(function, kernels=each))(*arguments))
        for each in (kernels, REFERENCE)
    ]


def _projection(kernels: Kernels, source: DummySource) -> dict[str, Deviation]:
    def run(x: jax.Array, weight: jax.Array, kernels: Kernels) -> jax.Array:
        return kernels.linear(x, weight)

    weights = read_unstacked(source.config, description.head_groups(source.config), source)
    results = _both(kernels, run, _inputs(source, _DECODE_TOKENS), weights["head"])
    return {"output": Deviation(_worst_row(*results), _LIMIT)}


def _dense_mlp(kernels: Kernels, source: DummySource) -> dict[str, Deviation]:
    block = _block(DenseMLP, description.dense_mlp_groups(source.config, "mlp"), source)
    results = _both(kernels, DenseMLP.__call__, block, _inputs(source, _DECODE_TOKENS))
    return {"output": Deviation(_worst_row(*results), _LIMIT)}


def _moe(kernels: Kernels, source: DummySource, tokens: int) -> dict[str, Deviation]:
    def run(block: MoE, x: jax.Array, kernels: Kernels) -> Any:
        valid = jnp.ones(tokens, bool)
        output, ids = block(x, valid, defer=False, kernels=kernels)
        return output.routed, output.shared_output, ids

    block = _block(MoE, description.moe_groups(source.config, "mlp"), source)
    kernel, reference = _both(kernels, run, block, _inputs(source, tokens))
    same_experts = np.all(np.sort(kernel[2]) == np.sort(reference[2]), axis=1)
    # A near tie may send one token to another expert. If all differ, all count.
    rows = same_experts | ~same_experts.any()
    return {
        "tokens routed otherwise": Deviation(1 - same_experts.mean(), 0.02),
        "routed experts": Deviation(_worst_row(kernel[0][rows], reference[0][rows]), _LIMIT),
        "shared expert": Deviation(_worst_row(kernel[1], reference[1]), _LIMIT),
    }


def _attention(
    kernels: Kernels, source: DummySource, kv_dtype: str, count: int
) -> dict[str, Deviation]:
    """New tokens at the end of a context of which the indexer must drop half."""
    config = source.config
    pages = -(-(2 * config.index_topk + count) // PAGE_SIZE)
    table = np.random.default_rng(0).permutation(pages).astype(np.int32)
    positions = np.arange(pages * PAGE_SIZE - count, pages * PAGE_SIZE, dtype=np.int32)
    rows = table[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    fields = jax.device_put((positions, np.zeros_like(positions), rows, table[None]))
    tokens = paged_cache.TokenBatch(*fields)
    if count == _DECODE_TOKENS:
        tokens = dataclasses.replace(tokens, tokens_per_request=count)

    @jax.jit
    def run(block: Attention, x: jax.Array, tokens: paged_cache.TokenBatch) -> Any:
        shapes = paged_cache.layer_cache_shapes(config, pages, kv_dtype, has_indexer=True)
        cache = paged_cache.random_layer_cache(config, shapes, jax.random.key(0, impl="rbg"))
        output, written, topk_indices = block(x, cache, tokens, None, kernels=kernels)
        _, due, due_selection = block(x, cache, tokens, None, kernels=REFERENCE)
        # With the kernel's selection, so that near ties in the indexer do not blur this.
        due_output, _, _ = block(x, cache, tokens, topk_indices, kernels=REFERENCE)

        def new_rows(stored: Any, width: int) -> jax.Array:
            return paged_cache.decode_rows(stored.reshape(-1, stored.shape[-1])[rows], width)

        widths = (config.kv_lora_rank, config.index_head_dim)
        caches = [[new_rows(*pair) for pair in zip(each, widths)] for each in (written, due)]
        return (output, due_output), *zip(*caches), (topk_indices, due_selection)

    block = _block(Attention, description.attention_groups(config, "self_attn", True), source)
    outputs, latents, keys, selections = jax.device_get(run(block, _inputs(source, count), tokens))
    missed = max(np.isin(due, picked, invert=True).mean() for picked, due in zip(*selections))
    limit = _FP8_LIMIT if kv_dtype == "fp8" else _LIMIT
    return {
        "output": Deviation(_worst_row(*outputs), limit),
        "cached latents": Deviation(_worst_row(*latents), limit),
        "cached indexer keys": Deviation(_worst_row(*keys), limit),
        "positions missed by the indexer": Deviation(float(missed), _SELECTION_LIMIT),
    }
