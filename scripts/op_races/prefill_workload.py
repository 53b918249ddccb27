"""What the prefill races share: an agent's turn on a long context, split over four ranks."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.model_config import PAGE_SIZE, ModelConfig
from glm_jax._src.ops import native
from glm_jax._src.ops.attention.cache import decode_rows, encode_rows
from glm_jax._src.ops.kernels import HOPPER, PORTABLE, Kernels

CONFIG = ModelConfig.from_folder(Path(__file__).parents[1] / "glm-5.2-nvfp4")
CACHED, NEW_TOKENS = 142_000, (4096, 600)
PAGES = -(-(CACHED + max(NEW_TOKENS)) // PAGE_SIZE)
RANKS, TILE = 4, 8
# Each call has a layer of its own.
CALLS = 4


def kernel_sets() -> dict[str, Kernels]:
    """Those that this GPU runs."""
    return ({"hopper": HOPPER} if native.runs_hopper_kernels() else {}) | {"portable": PORTABLE}


def own_positions(new_tokens: int) -> np.ndarray:
    """The share of rank 0, which is the largest."""
    new = np.arange(new_tokens, dtype=np.int32)
    return CACHED + new[new // TILE % RANKS == 0]


def random_caches(width: int, quantized: int) -> tuple[list[jax.Array], list[jax.Array]]:
    """The pages of each call, in FP8 and with the same values in BF16."""

    # Two programs, or XLA would drop the rounding to FP8 on the way to BF16.
    @jax.jit
    def draw(seed: int) -> jax.Array:
        key = jax.random.key(seed, impl="rbg")
        rows = jax.random.normal(key, (PAGES, PAGE_SIZE, width), jnp.bfloat16)
        return encode_rows(rows, quantized, jnp.uint8)

    @jax.jit
    def widen(pages: jax.Array) -> jax.Array:
        return encode_rows(decode_rows(pages, quantized), quantized, jnp.uint16)

    fp8 = [draw(seed) for seed in range(CALLS)]
    return fp8, [widen(pages) for pages in fp8]
