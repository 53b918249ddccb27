"""Where a module gets its parameters: one rank's view of a checkpoint, or of random weights."""

from typing import Literal, NamedTuple, Protocol

import jax
import numpy as np

# The axis of an [out, in] matrix that is cut into one equal run a rank. None keeps it whole.
Split = Literal[0, 1] | None
ExpertFormat = Literal["nvfp4", "fp8", "dense"]

NVFP4_BLOCK = 16
# FP8 scales are handed over for blocks this small, so that every rank's slice is whole blocks.
FP8_BLOCK = 64


class StoredExperts(NamedTuple):
    """One projection of all E routed experts: this rank's [N, K] slice of each, still quantized.

    | format | `values`                          | `block_scales`            | `global_scales` |
    |--------|-----------------------------------|---------------------------|-----------------|
    | nvfp4  | uint8 [E, N, K/2], even k low     | E4M3 [E, N, K/16]         | float32 [E]     |
    | fp8    | E4M3 [E, N, K]                    | float32 [E, N/64, K/64]   | None            |
    | dense  | [E, N, K] in the activation dtype | None                      | None            |

    A weight is its value times its scales.
    """

    format: ExpertFormat
    values: jax.Array
    block_scales: jax.Array | None
    global_scales: jax.Array | None


class WeightSource(Protocol):
    """Shapes are those of the whole tensor, and are checked. Results are this rank's slice."""

    @property
    def ranks(self) -> int:
        """The tensor-parallel size."""

    @property
    def dtype(self) -> np.dtype:
        """The activation dtype."""

    def scope(self, prefix: str) -> "WeightSource":
        """A source whose names follow `prefix` and a dot."""

    def matrix(self, name: str, shape: tuple[int, int], split: Split = None) -> jax.Array:
        """The module `name` (no `.weight`), in any stored format, decoded to `dtype`."""

    def vector(self, name: str, size: int) -> jax.Array:
        """The tensor `name` (in full, such as `k_norm.bias`), as float32."""

    def experts(
        self, projection: str, count: int, shape: tuple[int, int], split: Split
    ) -> StoredExperts:
        """`experts.E.<projection>` for every E.

        Within a layer the three projections come in one format: where the stored ones differ,
        all are decoded to `dense`.
        """
