"""The engine keeps the BF16 bound on the portable CUDA kernels, as the emulator runs them.

This is the path from a checkpoint's bytes through packing and the kernels, checked without a GPU.
"""

import jax
import pytest

from glm_jax._src.ops import native
from glm_jax._src.ops.kernels import PORTABLE
from tests.support.parity import error_ratios
from tests.support.references import load_case, reverse_top_k, write_case

pytestmark = pytest.mark.emulated


@pytest.fixture(autouse=True)
def handlers(monkeypatch):
    """Makes an engine on the CPU take the CUDA kernels. Returns the handlers that it calls."""
    called = set()
    monkeypatch.setattr("glm_jax._src.runner.runner.choose_kernels", lambda *_: PORTABLE)
    monkeypatch.setattr(native, "require_cuda", called.add)
    jax.clear_caches()
    return called


# Chunks of up to 128 tokens take the decode kernels, and longer ones the prefill kernels.
@pytest.mark.parametrize(
    ("recipe", "cache", "chunk"),
    [
        ("modelopt-nvfp4", "fp8", 128),
        ("fp8-block", "bfloat16", 128),
        ("modelopt-nvfp4", "bfloat16", 192),
        ("fp8-block", "bfloat16", 192),
    ],
)
def test_error_is_within_the_bound(tmp_path, handlers, recipe, cache, chunk):
    stored = load_case(f"kernels-{recipe}", tmp_path)
    options = {"ranks": 2, "max_num_batched_tokens": chunk, "decode": chunk <= 128}
    ratios = error_ratios(tmp_path, stored, cache, **options)
    assert max(ratios.values()) < 2, ratios
    assert {"glm_attention", "glm_moe_decode", "glm_gated_mlp"} <= handlers
    assert ("glm_prefill_attention" in handlers) == (chunk > 128)
    assert ("glm_widen" in handlers) == (recipe == "fp8-block")


def test_reversed_top_k_breaks_the_bound(tmp_path):
    stored = load_case("kernels-modelopt-nvfp4", tmp_path)
    write_case("kernels-modelopt-nvfp4", tmp_path, edit=reverse_top_k)
    ratios = error_ratios(tmp_path, stored, "bfloat16", decode=False, ranks=2)
    assert ratios["prompt, below"] < 2 < ratios["prompt, beyond"], ratios
