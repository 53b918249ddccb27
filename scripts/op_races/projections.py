"""BF16 projections against cuBLAS. Calls rotate over 1 GB of weights, so none finds its own in L2.

cuBLAS is called through torch, which spares it the microsecond that XLA adds to every call. XLA's
own product, which is what ours replaces, is timed too. Each runs alone here. In a step, ours also
fetches its weights while the kernel before it runs.
"""

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.ops.linear import linear_cuda, linear_reference
from op_races import harness

SHAPES = {
    "attention down": (2624, 6144),
    "query up": (4096, 2048),
    "attention output": (6144, 4096),
    "lm_head": (38720, 6144),
}


def race() -> list[harness.Row]:
    torch = harness.import_peer("torch", "torch")
    ours = linear_cuda
    xla = linear_reference
    rng, rows = np.random.default_rng(0), []
    for name, (n, k) in SHAPES.items():
        weights = [_random_matrix(seed, n, k) for seed in range(max(2**30 // (2 * n * k), 6))]
        for tokens in harness.TOKENS:
            x = jax.device_put(rng.standard_normal((tokens, k)).astype(jnp.bfloat16))
            calls = jax.block_until_ready([(x, w) for w in weights])
            peer_calls = [tuple(map(torch.from_dlpack, call)) for call in calls]
            expected = torch.nn.functional.linear(*peer_calls[0]).float().cpu()
            harness.check_close("our projection", jax.jit(ours)(*calls[0]), expected.numpy())
            rows.append(
                {
                    "shape": f"{name}, {n} x {k}",
                    "tokens": tokens,
                    "ours_us": harness.time_jax(ours, calls),
                    "xla_us": harness.time_jax(xla, calls),
                    "peer": "cuBLAS",
                    "peer_us": harness.time_torch(torch.nn.functional.linear, peer_calls),
                }
            )
    return rows


@jax.jit(static_argnums=(1, 2))
def _random_matrix(seed: int, n: int, k: int) -> jax.Array:
    return jax.random.uniform(jax.random.key(seed, impl="rbg"), (n, k), jnp.bfloat16, -1, 1)
