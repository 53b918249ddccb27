"""Which implementation of each op runs. The choice is made once, at start, and logged."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from glm_jax._src.core.engine_config import KernelChoice
from glm_jax._src.core.errors import KernelUnavailableError
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.ops import linear, native
from glm_jax._src.ops.attention import kernels as attention_kernels
from glm_jax._src.ops.attention import reference as attention_reference
from glm_jax._src.ops.attention.block import AttentionStages
from glm_jax._src.ops.hopper import experts as hopper_experts
from glm_jax._src.ops.hopper import indexer as hopper_indexer
from glm_jax._src.ops.hopper import sparse_attention as hopper_sparse_attention
from glm_jax._src.ops.moe import experts, router


@dataclasses.dataclass(frozen=True, repr=False)
class Kernels:
    """One function an op, with the signature of its reference. None falls back to another set."""

    name: str
    linear: Callable[..., jax.Array]
    gated_mlp: Callable[..., jax.Array]
    attention: AttentionStages
    route: Callable[..., tuple[jax.Array, jax.Array]]
    routed_experts: Callable[..., tuple[jax.Array, jax.Array]]
    moe_block: Callable[..., experts.BlockOutput]

    def __repr__(self) -> str:
        return self.name


REFERENCE = Kernels(
    name="jax.numpy references",
    linear=linear.linear_reference,
    gated_mlp=linear.gated_mlp_reference,
    attention=attention_reference.STAGES,
    route=router.route_reference,
    routed_experts=experts.routed_experts_reference,
    moe_block=experts.moe_block_reference,
)

# They build for every target. A kernel for one architecture replaces its field in a copy.
PORTABLE = Kernels(
    name="CUDA kernels",
    linear=linear.linear_cuda,
    gated_mlp=linear.gated_mlp_cuda,
    attention=attention_kernels.STAGES,
    route=router.route_cuda,
    routed_experts=experts.routed_experts_cuda,
    moe_block=experts.moe_block_cuda,
)

HOPPER = dataclasses.replace(
    PORTABLE,
    name="CUDA kernels, with Hopper's own",
    attention=PORTABLE.attention._replace(
        select=hopper_indexer.select,
        attend=hopper_sparse_attention.attend,
        chain=functools.partial(attention_kernels.chain, on_hopper=True),
    ),
    routed_experts=hopper_experts.routed_experts,
    moe_block=hopper_experts.moe_block,
)


def choose_kernels(
    config: ModelConfig, ranks: int, dtype: DTypeLike, platform: str, choice: KernelChoice = "auto"
) -> Kernels:
    """Raises KernelUnavailableError if the device calls for kernels that cannot run this model."""
    if platform != "gpu" or dtype == jnp.float32:
        return REFERENCE
    native.require_cuda("running in BF16 on a GPU")
    attention_kernels.check_supported(config, config.num_attention_heads // ranks)
    if any(config.layer_is_moe):
        router.require_kernel_sizes(config.n_routed_experts, config.num_experts_per_tok)
    widths = {
        "num_attention_heads times v_head_dim": config.num_attention_heads * config.v_head_dim
    }
    if not all(config.layer_is_moe):
        widths["intermediate_size"] = config.intermediate_size
    for name, width in widths.items():
        if width // ranks % 64:
            raise KernelUnavailableError(
                f"the kernels need {name} in multiples of 64 a rank, not {width // ranks}"
            )
    return HOPPER if choice == "auto" and native.runs_hopper_kernels() else PORTABLE
