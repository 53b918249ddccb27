"""Divides a device's memory at start, so that nothing runs out while serving."""

import dataclasses
import logging
import os
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from glm_jax._src.core.engine_config import GIB, EngineConfig
from glm_jax._src.core.errors import ConfigError
from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.core.plan import Sizes
from glm_jax._src.model.decoder import Span
from glm_jax._src.runner.layout import Layout
from glm_jax._src.runner.offload import STAGING_BYTES
from glm_jax._src.step.scoring import ROWS_PER_CALL

logger = logging.getLogger(__name__)

_CPU_CACHE_BYTES = GIB
# A small model need not fill a large GPU: this many full contexts a slot is plenty to reuse.
_CONTEXTS_PER_SLOT = 4
# The indexer's tiles of scores, the workspaces of cuBLAS, and the allocator's gaps.
_FIXED_WORK_BYTES = 3 * GIB // 2


@dataclasses.dataclass(frozen=True)
class Budget:
    """Bytes on each device of the fullest stage."""

    sizes: Sizes
    weights: int
    cache: int
    # Temporaries of the largest step, the slots' state, and staging for host offload.
    work: int
    # That staging alone, which no step can use.
    staging: int
    # None on CPU.
    available: int | None

    def describe(self) -> str:
        limit = "" if self.available is None else f" of {self.available / GIB:.2f} GiB"
        return (
            f"memory a rank: {self.weights / GIB:.2f} GiB weights + {self.cache / GIB:.2f} GiB "
            f"cache + {self.work / GIB:.2f} GiB working{limit}; the cache holds "
            f"{self.sizes.cache_tokens():,} tokens, a request at most "
            f"{self.sizes.max_model_len:,}"
        )


def plan_budget(config: EngineConfig, layout: Layout, available: int | None) -> Budget:
    """`available` is the memory of each GPU, or None on CPU. Raises if the model cannot fit."""
    on_gpu, model = available is not None, layout.model
    slots = config.max_num_seqs or (32 if on_gpu else 8)
    batched = config.max_num_batched_tokens or (4096 if on_gpu else 256)
    if batched <= layout.drafts:
        raise ConfigError(
            f"--max-num-batched-tokens {batched} cannot hold a token and {layout.drafts} drafts"
        )
    longest = config.max_model_len or model.max_position_embeddings
    if longest > model.max_position_embeddings:
        raise ConfigError(
            f"--max-model-len {longest} is above the model's max_position_embeddings, "
            f"{model.max_position_embeddings}"
        )

    weights = {span: nbytes(layout.stores[span].shapes) for span in layout.spans}
    page = {span: nbytes(layout.cache_shapes(span, 1)) for span in layout.spans}
    staging = STAGING_BYTES if on_gpu and config.kv_offloading_size else 0
    work = _work_bytes(config, layout, slots, batched, on_gpu) + staging

    def pages_that_fit(span: Span) -> int:
        if available is None:
            return _CPU_CACHE_BYTES // (sum(page.values()) * layout.ranks)
        return (available - weights[span] - work) // page[span]

    fullest = min(layout.spans, key=pages_that_fit)
    fit = pages_that_fit(fullest)
    if config.kv_cache_tokens is not None:
        pages = _pages(config.kv_cache_tokens)
    else:
        pages = min(fit, _CONTEXTS_PER_SLOT * slots * _pages(longest), (2**31 - 1) // PAGE_SIZE)
        pages = max(pages, _pages(config.max_model_len or 1))
    if available is not None and pages > fit:
        raise ConfigError(
            f"the model does not fit: each GPU needs {weights[fullest] / GIB:.2f} GiB of weights, "
            f"{work / GIB:.2f} GiB of working memory and {pages * page[fullest] / GIB:.2f} GiB "
            f"for a cache of {pages * PAGE_SIZE:,} tokens, but has {available / GIB:.2f} GiB at "
            f"--gpu-memory-utilization {config.gpu_memory_utilization}, which leaves room for "
            f"{max(fit, 0) * PAGE_SIZE:,} tokens; use more GPUs, a shorter --max-model-len or "
            "--kv-cache-dtype fp8"
        )
    if (config.max_model_len or 0) > pages * PAGE_SIZE:
        raise ConfigError(
            f"--max-model-len {config.max_model_len} does not fit in "
            f"--kv-cache-tokens {config.kv_cache_tokens}"
        )
    sizes = Sizes(min(longest, pages * PAGE_SIZE), slots, batched, layout.drafts, pages)
    return Budget(sizes, weights[fullest], pages * page[fullest], work, staging, available)


def available_bytes(config: EngineConfig, devices: np.ndarray) -> int | None:
    """What the engine may take on the tightest GPU of any rank."""
    if devices.flat[0].platform == "cpu":
        return None
    # jax's pool is this share of the GPU. In a caller's program it was set before we came.
    pool_share = float(
        os.environ.get("XLA_CLIENT_MEM_FRACTION")
        or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
        or 0.75
    )
    share = min(1.0, config.gpu_memory_utilization / pool_share)
    stats = [d.memory_stats() for d in devices.flat if d.process_index == jax.process_index()]
    free = min(int(s["bytes_limit"] * share) - s["bytes_in_use"] for s in stats)
    # Coarse steps keep the cache's shape, and with it the compiled programs, from run to run.
    steps = np.int32(free >> 26)
    if jax.process_count() > 1:
        steps = multihost_utils.process_allgather(steps).min()
    return int(steps) << 26


def nbytes(shapes: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def _work_bytes(
    config: EngineConfig, layout: Layout, slots: int, batched: int, on_gpu: bool
) -> int:
    """An upper estimate. `Runner` checks it against what the compiler reports."""
    model = layout.model
    head_values = model.num_attention_heads // layout.ranks * 2 * model.kv_lora_rank
    rows_per_token = model.num_experts_per_tok + 8 + 2 * len(config.aux_hidden_state_layers)
    token = (rows_per_token * model.hidden_size + 2 * head_values) * layout.dtype.itemsize
    token += 2 * 4 * model.index_topk
    # Each bucket stores what enters and leaves its step. Together they come to twice the largest.
    stored = len(config.aux_hidden_state_layers) * model.hidden_size * layout.dtype.itemsize
    if len(layout.spans) > 1:
        stored = 2 * (stored + 2 * model.hidden_size * layout.dtype.itemsize + 4 * model.index_topk)
    if config.enable_return_routed_experts:
        stored += 4 * model.num_hidden_layers * model.num_experts_per_tok
    token += 2 * stored
    # Float32 rows over the vocabulary: the sampler's stages, and each slot's two tables.
    vocabulary_rows = 6 * max(slots * (1 + layout.drafts), ROWS_PER_CALL) + 4 * slots
    total = batched * token + vocabulary_rows * 4 * model.vocab_size
    if on_gpu:
        total += _FIXED_WORK_BYTES
    return total
