"""The ways a matrix is stored, told apart by its tensors and never by the config.

Published configs list their quantized modules wrongly or not at all; the tensors cannot be wrong.
"""

import enum
import math
from typing import Literal, NamedTuple

from glm_jax._src.core.errors import CheckpointError
from glm_jax._src.weights.shards import Checkpoint, Tensor

NVFP4_GROUP = 16
FP8_TILE = 128
FLOAT_TYPES = ("BF16", "F16", "F32")


class Format(enum.Enum):
    DENSE = "dense"
    FP8_BLOCK = "FP8 by block"
    FP8_CHANNEL = "FP8 by output channel"
    FP8_TENSOR = "FP8 by tensor"
    MODELOPT_NVFP4 = "ModelOpt NVFP4"
    COMPRESSED_TENSORS_NVFP4 = "compressed-tensors NVFP4"

    @property
    def is_nvfp4(self) -> bool:
        return self in (Format.MODELOPT_NVFP4, Format.COMPRESSED_TENSORS_NVFP4)


class StoredMatrix(NamedTuple):
    """The tensors of one matrix. Each scale covers `block` rows and columns of it."""

    format: Format
    values: Tensor
    scales: Tensor | None = None
    block: tuple[int, int] = (0, 0)
    global_scale: Tensor | None = None


def find_matrix(checkpoint: Checkpoint, name: str, shape: tuple[int, int]) -> StoredMatrix:
    """Finds the tensors of the module `name` and checks them against the config's `shape`."""
    values = _find_values(checkpoint, name)
    if values.dtype == "U8" or values.name.endswith("_packed"):
        return _find_nvfp4(checkpoint, name, values, shape)
    require(values, (*FLOAT_TYPES, "F8_E4M3"), shape)
    if values.dtype == "F8_E4M3":
        return _find_fp8(checkpoint, name, values)
    return StoredMatrix(Format.DENSE, values)


def expert_format(checkpoint: Checkpoint, name: str) -> Literal["nvfp4", "fp8", "dense"]:
    """How the device can hold this expert. The FP8 kernels have no scale for each row."""
    values = _find_values(checkpoint, name)
    if values.dtype == "F8_E4M3" and len(values.shape) == 2:
        by_channel = _find_fp8(checkpoint, name, values).format is Format.FP8_CHANNEL
        return "dense" if by_channel else "fp8"
    return "nvfp4" if values.dtype == "U8" else "dense"


def _find_values(checkpoint: Checkpoint, name: str) -> Tensor:
    """The tensor that holds the weights of the module `name`, or their codes."""
    packed = f"{name}.weight_packed"
    if packed in checkpoint or f"{name}.weight_global_scale" in checkpoint:
        return checkpoint[packed]
    return checkpoint[f"{name}.weight"]


def require(tensor: Tensor, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> Tensor:
    """Returns `tensor` if it has one of `dtypes` and one of `shapes`."""
    if tensor.dtype not in dtypes:
        raise CheckpointError(
            f"{tensor.name} in {tensor.shard} is {tensor.dtype}, where {' or '.join(dtypes)} is "
            "expected; the supported formats are BF16, FP8 and NVFP4"
        )
    if tensor.shape not in shapes:
        raise CheckpointError(
            f"{tensor.name} in {tensor.shard} has shape {list(tensor.shape)}, "
            f"but config.json implies {list(shapes[0])}"
        )
    return tensor


def _find_nvfp4(
    checkpoint: Checkpoint, name: str, values: Tensor, shape: tuple[int, int]
) -> StoredMatrix:
    rows, columns = shape
    modelopt = values.name.endswith(".weight")
    format = Format.MODELOPT_NVFP4 if modelopt else Format.COMPRESSED_TENSORS_NVFP4
    require(values, ("U8",), (rows, columns // 2))
    scales = checkpoint[f"{name}.weight_scale"]
    require(scales, ("F8_E4M3",), (rows, -(-columns // NVFP4_GROUP)))
    overall = checkpoint[f"{name}.weight_scale_2" if modelopt else f"{name}.weight_global_scale"]
    require(overall, FLOAT_TYPES, (), (1,))
    return StoredMatrix(format, values, scales, (1, NVFP4_GROUP), overall)


def _find_fp8(checkpoint: Checkpoint, name: str, values: Tensor) -> StoredMatrix:
    rows, columns = values.shape
    # Z.ai calls block scales weight_scale_inv, though they multiply like any other.
    found = [n for n in (f"{name}.weight_scale_inv", f"{name}.weight_scale") if n in checkpoint]
    if not found:
        raise CheckpointError(
            f"{values.name} is FP8, but the checkpoint {checkpoint.folder} lacks its scale: "
            f"{name}.weight_scale_inv or {name}.weight_scale"
        )
    blocks = (-(-rows // FP8_TILE), -(-columns // FP8_TILE))
    scales = require(
        checkpoint[found[0]], FLOAT_TYPES, blocks, (rows, 1), (rows,), (), (1,), (1, 1)
    )
    if scales.shape == blocks:
        return StoredMatrix(Format.FP8_BLOCK, values, scales, (FP8_TILE, FP8_TILE))
    if math.prod(scales.shape) > 1:
        by_row = scales._replace(shape=(rows, 1))
        return StoredMatrix(Format.FP8_CHANNEL, values, by_row, (1, columns))
    return StoredMatrix(Format.FP8_TENSOR, values, scales, (rows, columns))
