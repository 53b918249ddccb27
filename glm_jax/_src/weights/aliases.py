"""Gives tensors that are stored another way the names that the published checkpoints use."""

import math
import re

from glm_jax._src.core.errors import CheckpointError
from glm_jax._src.weights.headers import DTYPES, Tensor

_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale_inv)?")
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_FP8_TILE = 128


def unstack_experts(tensors: dict[str, Tensor]) -> None:
    """transformers can save a layer's experts as [experts, out, in], with gate's rows above up's.

    Each matrix is then a run of bytes inside the stack, and is entered as a tensor of its own.
    """
    stacks = {
        found: tensor
        for tensor in tensors.values()
        if len(tensor.shape) == 3 and (found := _STACK.fullmatch(tensor.name))
    }
    rows_of = {found[0]: stack.shape[1] for found, stack in stacks.items()}
    for found, stack in stacks.items():
        module, kind, scale_suffix = found.groups("")
        projections = _PROJECTIONS[kind]
        experts, rows, columns = stack.shape
        # A block of scales must not cover rows of both gate and up.
        straddles = (
            scale_suffix
            and len(projections) > 1
            and rows_of.get(f"{module}.{kind}") != rows * _FP8_TILE
        )
        if stack.dtype not in DTYPES or rows % len(projections) or straddles:
            raise CheckpointError(
                f"{stack.name} in {stack.shard} is {stack.dtype} {list(stack.shape)}, which "
                "glm-jax cannot split into one BF16 or FP8 matrix for each expert"
            )
        del tensors[stack.name]
        shape = (rows // len(projections), columns)
        offset = stack.offset
        for expert in range(experts):
            for projection in projections:
                name = f"{module}.{expert}.{projection}.weight{scale_suffix}"
                if name in tensors:
                    raise CheckpointError(f"{name} is stored twice, alone and in {stack.name}")
                tensors[name] = Tensor(name, stack.dtype, shape, stack.shard, offset)
                offset += math.prod(shape) * DTYPES[stack.dtype].itemsize


def tie_embeddings(tensors: dict[str, Tensor]) -> None:
    """One matrix is both the embedding and the head. As in transformers, a stored one wins."""
    modules = ("model.embed_tokens.", "lm_head.")
    for stored, tied in (modules, modules[::-1]):
        if not any(name.startswith(tied) for name in tensors):
            for name in [name for name in tensors if name.startswith(stored)]:
                alias = name.replace(stored, tied)
                tensors[alias] = tensors[name]._replace(name=alias)
