"""What an MoE block hands to the next norm: this rank's partial, with its top-k sum still open."""

import dataclasses

import jax
import jax.numpy as jnp

from glm_jax._src.core.errors import GlmError


class OperandError(GlmError, ValueError):
    """The operands of an op disagree in shape or type."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UnfinalizedMoEOutput:
    """The routed experts' rows as the second GEMM left them, unweighted and not yet summed.

    Attributes:
        gemm2_permuted: [rows, hidden]. Rows that no route names may hold anything, NaN included.
        expert_weights: [tokens, top_k], in float32 or in the type of the rows. The tokens may
            have several axes, as in [batch, seq, top_k].
        expanded_idx_to_permuted_idx: int32, of the same shape: the row of each route. -1, like any
            other index outside the rows, means no row: the route and its weight are ignored.
    """

    gemm2_permuted: jax.Array
    expert_weights: jax.Array
    expanded_idx_to_permuted_idx: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        """[tokens, hidden], the shape of the finalized tensor."""
        rows, weights = self.gemm2_permuted, self.expert_weights
        routes = self.expanded_idx_to_permuted_idx
        if rows.ndim != 2 or routes.ndim == 0 or weights.shape != routes.shape:
            raise OperandError(
                "expected gemm2_permuted [rows, hidden], and expert_weights and "
                "expanded_idx_to_permuted_idx both [tokens, top_k]; "
                f"got {rows.shape}, {weights.shape} and {routes.shape}"
            )
        if routes.dtype != jnp.int32:
            raise OperandError(f"expanded_idx_to_permuted_idx must be int32, not {routes.dtype}")
        return (*routes.shape[:-1], rows.shape[1])

    @property
    def dtype(self) -> jnp.dtype:
        return self.gemm2_permuted.dtype

    def finalize(self) -> jax.Array:
        """Each token's weighted sum of its rows: accumulated in float32, rounded once."""
        with jax.named_scope("finalize"):
            return _routed_sum(self).astype(self.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MoEOutput:
    """One rank's share of `routed_scaling_factor * routed + shared_output`, not yet all-reduced.

    Attributes:
        routed: [tokens, hidden], or its unfinalized form.
        shared_output: [tokens, hidden], this rank's share of the shared expert. Never scaled.
        routed_scaling_factor: a Python float; 1 when it is already in the route weights.
    """

    routed: jax.Array | UnfinalizedMoEOutput
    shared_output: jax.Array | None = None
    routed_scaling_factor: float = dataclasses.field(default=1.0, metadata={"static": True})

    def finalize(self) -> jax.Array:
        """This rank's partial as one tensor: accumulated in float32, rounded once."""
        with jax.named_scope("finalize"):
            total = _routed_sum(self.routed)
            if self.routed_scaling_factor != 1.0:
                total *= self.routed_scaling_factor
            if self.shared_output is None:
                return total.astype(self.routed.dtype)
        with jax.named_scope("shared_add"):
            return (total + self.shared_output.astype(jnp.float32)).astype(self.routed.dtype)


# What attention and MLP blocks return.
Partial = jax.Array | UnfinalizedMoEOutput | MoEOutput


def finalized(partial: Partial) -> jax.Array:
    return partial if isinstance(partial, jax.Array) else partial.finalize()


def _routed_sum(routed: jax.Array | UnfinalizedMoEOutput) -> jax.Array:
    if not isinstance(routed, UnfinalizedMoEOutput):
        return routed.astype(jnp.float32)
    rows, routes = routed.gemm2_permuted, routed.expanded_idx_to_permuted_idx
    if 0 in (*routed.shape, len(rows)):
        return jnp.zeros(routed.shape, jnp.float32)
    present = (routes >= 0) & (routes < len(rows))
    # On explicit mesh axes, JAX must be told that the picked rows are sharded as the tokens are.
    by_token = jax.typeof(routes).sharding
    picked = rows.at[jnp.where(present, routes, 0)].get(
        mode="promise_in_bounds", out_sharding=by_token if by_token.mesh.explicit_axes else None
    )
    return _weighted_sum(picked, routed.expert_weights, present)


@jax.custom_jvp
def _weighted_sum(picked: jax.Array, weights: jax.Array, present: jax.Array) -> jax.Array:
    terms = picked.astype(jnp.float32) * weights.astype(jnp.float32)[..., None]
    # Selected away, not multiplied by zero: an absent route's row or weight may be NaN.
    return jnp.where(present[..., None], terms, 0.0).sum(axis=-2)


@_weighted_sum.defjvp
def _weighted_sum_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """Selects before it multiplies, or an absent route's NaN would reach the gradient."""
    picked, weights, present = primals

    def cleaned(picked: jax.Array, weights: jax.Array) -> jax.Array:
        picked = jnp.where(present[..., None], picked, 0).astype(jnp.float32)
        return (picked * jnp.where(present, weights, 0).astype(jnp.float32)[..., None]).sum(-2)

    return jax.jvp(cleaned, (picked, weights), tuple(tangents[:2]))
