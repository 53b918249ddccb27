"""Sparse attention of 16 heads over 2048 of 25,000 positions, against vLLM's build of FlashMLA.

Every call gathers other rows of a cache far larger than L2. FlashMLA's FP8 decode kernel takes no
fewer than 64 heads, so the queries are padded beforehand, and its schedule is made once. Its BF16
kernel takes 16 heads.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.ops.attention.cache import decode_rows, encode_rows
from glm_jax._src.ops.attention.sparse_attention import (
    sparse_attention_cuda,
    sparse_attention_reference,
)
from op_races import harness, peer_files

HEADS, LATENT, WIDTH, SCALE = 16, 512, 576, 1 / 16
CONTEXT, TOPK, TOKENS_PER_REQUEST = 25_000, 2048, 4
PAGES, CALLS = 8192, 64


def race() -> list[harness.Row]:
    torch = harness.import_peer("torch", "torch")
    torch.ops.load_library(peer_files.locate("vllm", "vllm/_flashmla_C.abi3.so"))
    sizes = {"latent_size": LATENT, "scale": SCALE}
    ours = functools.partial(sparse_attention_cuda, **sizes)
    reference = jax.jit(functools.partial(sparse_attention_reference, **sizes))
    fp8, bf16 = jax.block_until_ready(_random_caches())
    rng, rows = np.random.default_rng(0), []
    for tokens in harness.TOKENS:
        queries = jax.device_put(rng.standard_normal((tokens, HEADS, WIDTH)).astype(jnp.bfloat16))
        selections = [jax.device_put(_random_selection(rng, tokens)) for _ in range(CALLS)]
        expected = jax.block_until_ready(reference(queries, fp8, selections[0]))
        peer_calls = [(torch.from_dlpack(topk_indices),) for topk_indices in selections]
        for cache, pages, make_peer in (("fp8", fp8, _fp8_peer), ("bfloat16", bf16, _bf16_peer)):
            calls = [(queries, pages, topk_indices) for topk_indices in selections]
            peer = make_peer(torch, torch.from_dlpack(queries), torch.from_dlpack(pages))
            theirs = peer(*peer_calls[0]).float().cpu().numpy().reshape(tokens, -1, LATENT)
            harness.check_close("FlashMLA", theirs[:, :HEADS], expected)
            harness.check_close("our attention", jax.jit(ours)(*calls[0]), expected)
            rows.append(
                {
                    "cache": cache,
                    "tokens": tokens,
                    "ours_us": harness.time_jax(ours, calls),
                    "peer": "FlashMLA",
                    "peer_us": harness.time_torch(peer, peer_calls),
                }
            )
    return rows


def _fp8_peer(torch: Any, queries: Any, pages: Any) -> Callable[[Any], Any]:
    padded = torch.nn.functional.pad(queries, (0, 0, 0, 64 - HEADS))
    padded, pages = padded.view(-1, TOKENS_PER_REQUEST, 64, WIDTH), pages.unsqueeze(2)
    schedule = [None, None]

    def call(topk_indices: Any) -> Any:
        topk_indices = topk_indices.view(-1, TOKENS_PER_REQUEST, TOPK)
        out, _, *schedule[:] = torch.ops._flashmla_C.sparse_decode_fwd(
            padded, pages, topk_indices, None, None, *schedule, None, None, None, LATENT, SCALE
        )
        return out

    return call


def _bf16_peer(torch: Any, queries: Any, pages: Any) -> Callable[[Any], Any]:
    keys = pages.view(torch.bfloat16).view(-1, 1, WIDTH)
    return lambda topk_indices: torch.ops._flashmla_C.sparse_prefill_fwd(
        queries, keys, topk_indices.unsqueeze(1), SCALE, LATENT, None, None, None
    )[0]


@jax.jit
def _random_caches() -> tuple[jax.Array, jax.Array]:
    """The same values in both formats."""
    rows = jax.random.normal(jax.random.key(0), (PAGES, PAGE_SIZE, WIDTH), jnp.bfloat16)
    fp8 = encode_rows(rows, LATENT, jnp.uint8)
    # FlashMLA reads a scale for each 128 values, where our rows have one scale and padding.
    fp8 = fp8.at[..., LATENT : LATENT + 16].set(jnp.tile(fp8[..., LATENT : LATENT + 4], 4))
    return fp8, encode_rows(decode_rows(fp8, LATENT), LATENT, jnp.uint16)


def _random_selection(rng: np.random.Generator, tokens: int) -> np.ndarray:
    rows = []
    for _ in range(tokens // TOKENS_PER_REQUEST):
        pages = rng.choice(PAGES, -(-CONTEXT // PAGE_SIZE), replace=False)
        for _ in range(TOKENS_PER_REQUEST):
            page, offset = np.divmod(np.sort(rng.choice(CONTEXT, TOPK, replace=False)), PAGE_SIZE)
            rows.append(pages[page] * PAGE_SIZE + offset)
    return np.array(rows, np.int32)
