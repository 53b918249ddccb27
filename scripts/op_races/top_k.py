"""The top 2048 of float32 scores, against the fastest of FlashInfer's radix and cluster kernels.

Ours also orders its winners and maps them through the page table. The peers need not.
"""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.ops.attention.cache import TokenBatch
from glm_jax._src.ops.attention.indexer import top_k_cuda
from op_races import harness, peer_files

TOPK, CALLS = 2048, 48
LENGTHS = (25_024, 94_016)
_RADIX_STATE_BYTES = 1 << 20


def race() -> list[harness.Row]:
    torch = harness.import_peer("torch", "torch")
    library = ctypes.CDLL(str(_build_flashinfer()))
    rng, rows = np.random.default_rng(0), []
    for length in LENGTHS:
        for tokens in harness.TOKENS:
            scores = rng.standard_normal((CALLS, tokens, length), np.float32)
            # As arguments of every call, the batch's arrays would make the host the slower side.
            batch = _last_positions(tokens, length)
            ours = functools.partial(top_k_cuda, tokens=batch, topk=TOPK)
            calls = jax.block_until_ready([(jax.device_put(one),) for one in scores])
            peer_calls = [(torch.from_dlpack(one),) for (one,) in calls]
            _check("our top-k", scores[0], np.asarray(jax.jit(ours)(*calls[0])))
            peer_times = {}
            for name, peer in _peers(torch, library, tokens, length).items():
                _check(name, scores[0], peer(*peer_calls[0]).cpu().numpy())
                peer_times[name] = harness.time_torch(peer, peer_calls)
            fastest = min(peer_times, key=peer_times.__getitem__)
            rows.append(
                {
                    "length": length,
                    "tokens": tokens,
                    "ours_us": harness.time_jax(ours, calls),
                    "peer": fastest,
                    "peer_us": peer_times[fastest],
                }
            )
    return rows


def _last_positions(tokens: int, length: int) -> TokenBatch:
    """Under this page table a position is its own cache row."""
    last, table = np.full(tokens, length - 1, np.int32), np.arange(length // PAGE_SIZE)[None]
    return TokenBatch(*map(jnp.asarray, (last, np.zeros_like(last), last, table.astype(np.int32))))


def _check(name: str, scores: np.ndarray, winners: np.ndarray) -> None:
    picked = np.sort(np.take_along_axis(scores, winners, 1))
    if not np.array_equal(picked, np.sort(scores)[:, -TOPK:]):
        raise AssertionError(f"{name} missed winners, so its time would mean nothing")


def _peers(torch: Any, library: Any, tokens: int, length: int) -> dict[str, Callable[[Any], Any]]:
    zeros = functools.partial(torch.zeros, dtype=torch.int32, device="cuda")
    winners, values = zeros(tokens, TOPK), zeros(tokens, TOPK)
    state, overflow = zeros(_RADIX_STATE_BYTES // 4), zeros(tokens, 4 * length)

    def call(function: Any, extras: tuple[Any, ...], scores: Any) -> Any:
        arguments = [
            one if isinstance(one, int) else ctypes.c_void_p(one.data_ptr())
            for one in (scores, winners, *extras, tokens, length, TOPK)
        ]
        if status := function(*arguments, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)):
            raise RuntimeError(f"FlashInfer's top-k failed with CUDA error {status}")
        return winners

    peers = {"FlashInfer radix": functools.partial(call, library.radix_top_k, (values, state))}
    for size in (2, 4, 8):
        peers[f"FlashInfer cluster of {size}"] = functools.partial(
            call, library.cluster_top_k, (overflow, size)
        )
    return peers


def _build_flashinfer() -> Path:
    """Compiles FlashInfer's kernels from the headers in its wheel, once for each version."""
    data = peer_files.locate("flashinfer-python", "flashinfer/data")
    version = harness.PEER_VERSIONS["flashinfer-python"]
    library = Path.home() / ".cache" / "glm-jax" / f"flashinfer-{version}-top-k.so"
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as stubs:
        # Included only for an error message on GPUs older than Hopper.
        (Path(stubs) / "tvm/ffi").mkdir(parents=True)
        (Path(stubs) / "tvm/ffi/error.h").touch()
        folders = ("include", "cccl/cub", "cccl/libcudacxx/include", "cccl/thrust")
        includes = [f"-I{stubs}", *(f"-I{data / folder}" for folder in folders)]
        flags = "-std=c++17 -O3 -use_fast_math --expt-relaxed-constexpr -Xcompiler -fPIC -shared"
        source = Path(__file__).with_name("flashinfer_top_k.cu")
        command = ["nvcc", *flags.split(), "-arch=native", *includes, source, "-o", library]
        subprocess.run(command, check=True)
    return library
