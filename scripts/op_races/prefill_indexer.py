"""Indexer scores of a rank's share of a chunk, against vLLM's build of DeepGEMM.

DeepGEMM takes only FP8. It is handed its keys already gathered and its queries already rounded,
where ours reads shuffled pages and rounds as it goes. Our whole `select`, with top-k, is timed too.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.ops.attention import kernels as portable
from glm_jax._src.ops.attention.block import IndexQueries
from glm_jax._src.ops.attention.cache import TokenBatch
from glm_jax._src.ops.attention.indexer import pack_queries
from glm_jax._src.ops.hopper import indexer as hopper
from op_races import harness, peer_files
from op_races import prefill_workload as workload

HEADS, WIDTH, TOPK = 32, 128, 2048
CHECKED_TOKENS = 4
# The scoring half of each set's `select`.
SCORE = {hopper.select: hopper.score, portable.select: portable.score}


def race() -> list[harness.Row]:
    torch = harness.import_peer("torch", "torch")
    deep_gemm = peer_files.import_bundled("vllm", "vllm/third_party/deep_gemm")
    rng, rows = np.random.default_rng(0), []
    table = rng.permutation(workload.PAGES).astype(np.int32)
    fp8, bf16 = workload.random_caches(WIDTH, WIDTH)
    keys = np.asarray(bf16[0]).view(jnp.bfloat16)[table].reshape(-1, WIDTH).astype(np.float32)
    peer_calls = [_gathered(torch, pages, table) for pages in fp8]
    for new_tokens in workload.NEW_TOKENS:
        positions = workload.own_positions(new_tokens)
        count = len(positions)
        # Every format holds these values exactly, so all contenders owe the same scores.
        codes = (48 * rng.standard_normal((count, HEADS, WIDTH))).clip(-256, 256)
        codes = codes.astype(jnp.float8_e4m3fn)
        queries = codes.astype(np.float32) / 256
        weights = rng.standard_normal((count, HEADS), np.float32)
        checked = np.linspace(0, count - 1, CHECKED_TOKENS).astype(int)
        expected = {
            token: weights[token] @ np.maximum(queries[token] @ keys[: positions[token] + 1].T, 0)
            for token in checked
        }

        peer = _peer(torch, deep_gemm, codes, weights / 256, positions)
        _check_scores("DeepGEMM", peer(*peer_calls[0])[checked].cpu().numpy(), expected)
        peer_us = harness.time_torch(peer, peer_calls)
        slots = np.zeros_like(positions)
        tokens = TokenBatch(*jax.device_put((positions, slots, slots - 1, table[None])))
        for cache, layers in (("fp8", fp8), ("bfloat16", bf16)):
            row: harness.Row = {"new_tokens": new_tokens, "queries": count, "cache": cache}
            packed = jax.jit(pack_queries, static_argnums=1)(queries, layers[0].dtype)
            calls = [(IndexQueries(packed, jax.device_put(weights)), one, tokens) for one in layers]
            for name, kernels in workload.kernel_sets().items():
                select = functools.partial(kernels.attention.select, config=workload.CONFIG)
                score = functools.partial(SCORE[select.func], config=workload.CONFIG)
                scores = torch.from_dlpack(jax.jit(score)(*calls[0]).block_until_ready())
                _check_scores(f"our {name} scoring", scores[checked].cpu().numpy(), expected)
                picked = np.asarray(jax.jit(select)(*calls[0]))[checked]
                _check_selection(f"our {name} selection", picked, table, expected)
                row[f"{name}_us"] = harness.time_jax(score, calls)
                row[f"{name}_with_top_k_us"] = harness.time_jax(select, calls)
            rows.append(row | {"peer": "DeepGEMM, FP8", "peer_us": peer_us})
    return rows


def _gathered(torch: Any, pages: jax.Array, table: np.ndarray) -> tuple[Any, Any]:
    """The codes and the scales of the keys, in order of position."""
    rows = torch.from_dlpack(pages.block_until_ready())[table].flatten(0, 1)
    codes, scales = rows[:, :WIDTH].contiguous(), rows[:, WIDTH : WIDTH + 4].contiguous()
    return codes.view(torch.float8_e4m3fn), scales.view(torch.float32).flatten()


def _peer(
    torch: Any, deep_gemm: Any, codes: np.ndarray, weights: np.ndarray, positions: np.ndarray
) -> Any:
    queries, weights, starts, ends = (
        torch.from_numpy(array).cuda()
        for array in (codes.view(np.uint8), weights, np.zeros_like(positions), positions + 1)
    )
    queries, longest = (queries.view(torch.float8_e4m3fn), None), int(positions.max()) + 1
    return lambda *keys: deep_gemm.fp8_fp4_mqa_logits(queries, keys, weights, starts, ends, longest)


def _check_scores(what: str, scores: np.ndarray, expected: dict[int, np.ndarray]) -> None:
    for row, due in zip(scores, expected.values(), strict=True):
        harness.check_close(what, row[: len(due)], due)


def _check_selection(
    what: str, picked: np.ndarray, table: np.ndarray, expected: dict[int, np.ndarray]
) -> None:
    positions = np.argsort(table)[picked // PAGE_SIZE] * PAGE_SIZE + picked % PAGE_SIZE
    for row, due in zip(positions, expected.values(), strict=True):
        harness.check_close(what, np.sort(due[row]), np.sort(due)[-TOPK:], 0.001)
