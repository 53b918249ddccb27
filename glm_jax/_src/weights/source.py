"""Where a module gets its parameters: one rank's view of a checkpoint, or of random weights."""

from typing import Literal, Protocol

import jax
import numpy as np

from glm_jax._src.core.engine_config import DenseWeightDtype
from glm_jax._src.ops.fp8_matrix import Fp8Matrix
from glm_jax._src.ops.moe.stored import StoredExperts

# The axis of an [out, in] matrix that is cut into one equal run a rank. None keeps it whole.
Split = Literal[0, 1] | None


class WeightSource(Protocol):
    """Shapes are those of the whole tensor, and are checked. Results are this rank's slice."""

    @property
    def ranks(self) -> int:
        """The tensor-parallel size."""

    @property
    def dtype(self) -> np.dtype:
        """The activation dtype."""

    @property
    def dense_dtype(self) -> DenseWeightDtype:
        """The setting that `projection` follows."""

    def scope(self, prefix: str) -> "WeightSource":
        """A source whose names follow `prefix` and a dot."""

    def matrix(self, name: str, shape: tuple[int, int], split: Split = None) -> jax.Array:
        """The module `name` (no `.weight`), in any stored format, decoded to `dtype`."""

    def projection(
        self, name: str, shape: tuple[int, int], split: Split = None, by_block: bool = False
    ) -> jax.Array | Fp8Matrix:
        """As `matrix`, or in FP8 where `--dense-weight-dtype` has it so.

        With `by_block`, the rows of each `FP8_BLOCK` square of an FP8 slice share their scale.
        """

    def vector(self, name: str, size: int) -> jax.Array:
        """The tensor `name` (in full, such as `k_norm.bias`), as float32."""

    def experts(
        self, projection: str, count: int, shape: tuple[int, int], split: Split
    ) -> StoredExperts:
        """`experts.E.<projection>` for every E.

        Within a layer the three projections come in one format: where the stored ones differ,
        all are decoded to `dense`.
        """
