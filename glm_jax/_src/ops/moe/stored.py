"""Routed experts as a checkpoint stores them, before they are packed."""

import dataclasses
from typing import Literal

import jax

ExpertFormat = Literal["nvfp4", "fp8", "dense"]

NVFP4_BLOCK = 16
# FP8 scales are handed over for blocks this small, so that every rank's slice is whole blocks.
FP8_BLOCK = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StoredExperts:
    """One projection of all E routed experts: this rank's [N, K] slice of each, still quantized.

    | format | `values`                          | `block_scales`            | `global_scales` |
    |--------|-----------------------------------|---------------------------|-----------------|
    | nvfp4  | uint8 [E, N, K/2], even k low     | E4M3 [E, N, K/16]         | float32 [E]     |
    | fp8    | E4M3 [E, N, K]                    | float32 [E, N/64, K/64]   | None            |
    | dense  | [E, N, K] in the activation dtype | None                      | None            |

    A weight is its value times its scales.
    """

    format: ExpertFormat = dataclasses.field(metadata={"static": True})
    values: jax.Array
    block_scales: jax.Array | None
    global_scales: jax.Array | None
