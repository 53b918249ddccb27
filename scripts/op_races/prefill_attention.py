"""Sparse attention of a rank's share of a chunk with all 64 heads, against FlashMLA's prefill.

That kernel takes only a BF16 cache. Ours is also timed on FP8 pages of the same values.
"""

import functools
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.ops.attention.block import Queries
from glm_jax._src.ops.attention.sparse_attention import sparse_attention_reference
from op_races import harness, peer_files
from op_races import prefill_workload as workload

HEADS, LATENT, WIDTH, SCALE, TOPK = 64, 512, 576, 1 / 16, 2048
CHECKED_TOKENS = 16


def race() -> list[harness.Row]:
    torch = harness.import_peer("torch", "torch")
    torch.ops.load_library(peer_files.locate("vllm", "vllm/_flashmla_C.abi3.so"))

    def peer(queries: Any, keys: Any, topk_indices: Any) -> Any:
        return torch.ops._flashmla_C.sparse_prefill_fwd(
            queries, keys, topk_indices, SCALE, LATENT, None, None, None
        )[0]

    reference = functools.partial(sparse_attention_reference, latent_size=LATENT, scale=SCALE)
    fp8, bf16 = workload.random_caches(WIDTH, LATENT)
    rng, rows = np.random.default_rng(0), []
    for new_tokens in workload.NEW_TOKENS:
        positions = workload.own_positions(new_tokens)
        count = len(positions)
        absorbed = rng.standard_normal((count, HEADS, WIDTH), np.float32).astype(jnp.bfloat16)
        # Ours takes the heads as the ranks' exchange leaves them, and the peer by token.
        shares = einops.rearrange(absorbed, "t (s h) c -> s t h c", s=workload.RANKS)
        queries = jax.device_put(Queries(shares, np.ones(count, np.float32)))
        peer_queries = torch.from_dlpack(jax.device_put(absorbed).block_until_ready())
        selections = [jax.device_put(_random_selection(rng, positions)) for _ in bf16]
        checked = np.linspace(0, count - 1, CHECKED_TOKENS).astype(int)
        expected = jax.jit(reference)(absorbed[checked], fp8[0], np.asarray(selections[0])[checked])

        peer_calls = [
            (
                peer_queries,
                torch.from_dlpack(pages).view(torch.bfloat16).view(-1, 1, WIDTH),
                torch.from_dlpack(topk_indices).unsqueeze(1),
            )
            for pages, topk_indices in jax.block_until_ready(list(zip(bf16, selections)))
        ]
        harness.check_close("FlashMLA", peer(*peer_calls[0])[checked].float().cpu(), expected)
        peer_us = harness.time_torch(peer, peer_calls)
        for cache, layers in (("fp8", fp8), ("bfloat16", bf16)):
            row: harness.Row = {"new_tokens": new_tokens, "queries": count, "cache": cache}
            calls = [(queries, *layer) for layer in zip(layers, selections, strict=True)]
            for name, kernels in workload.kernel_sets().items():
                ours = functools.partial(kernels.attention.attend, config=workload.CONFIG)
                attended = np.asarray(jax.jit(ours)(*calls[0]))
                attended = einops.rearrange(attended, "s t h c -> t (s h) c")
                harness.check_close(f"our {name} attention", attended[checked], expected)
                row[f"{name}_us"] = harness.time_jax(ours, calls)
            rows.append(row | {"peer": "FlashMLA, BF16", "peer_us": peer_us})
    return rows


def _random_selection(rng: np.random.Generator, positions: np.ndarray) -> np.ndarray:
    """Each token picks on its own, which is the worst case for L2."""
    picked = np.sort([rng.choice(last + 1, TOPK, replace=False) for last in positions])
    page, offset = np.divmod(picked, PAGE_SIZE)
    return (rng.permutation(workload.PAGES)[page] * PAGE_SIZE + offset).astype(np.int32)
