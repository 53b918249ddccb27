"""Divides a large step's tokens among the ranks, for the work that each would otherwise repeat.

Tokens are dealt out in short tiles, in turn. So each rank gets as many early positions as late
ones, and as much padding as the others, whatever the step mixes. A step deals its rows once, and
from then on a rank's share is one run of them: no exchange reorders anything.
"""

import dataclasses

import einops
import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class TokenSplit:
    """Arrays have the tokens on their first axis. With one rank there is nothing to do.

    A device that is alone on the axis plays rank 0, which never has fewer tokens than another. It
    does the loads and stores of each exchange, and takes its own data for that of the others.
    """

    axis_name: str = ""
    ranks: int = 1
    tokens: int = 0
    # Consecutive tokens that stay together.
    tile: int = 1

    @property
    def rows(self) -> int:
        """A rank's share, padding included."""
        return -(-self.tokens // (self.ranks * self.tile)) * self.tile

    def deal(self, x: jax.Array, fill: int = 0) -> jax.Array:
        """[tokens, ...] as every rank's share, one after another."""
        if self.ranks == 1:
            return x
        padding = [(0, self.ranks * self.rows - self.tokens)] + [(0, 0)] * (x.ndim - 1)
        x = jnp.pad(x, padding, constant_values=fill)
        return einops.rearrange(x, "(n r t) ... -> (r n t) ...", r=self.ranks, t=self.tile)

    def collect(self, dealt: jax.Array) -> jax.Array:
        """Undoes `deal`."""
        if self.ranks == 1:
            return dealt
        x = einops.rearrange(dealt, "(r n t) ... -> (n r t) ...", r=self.ranks, t=self.tile)
        return x[: self.tokens]

    def own(self, dealt: jax.Array) -> jax.Array:
        if self.ranks == 1:
            return dealt
        first = jax.lax.axis_index(self.axis_name) * self.rows
        own = jax.lax.dynamic_slice_in_dim(dealt, first, self.rows, allow_negative_indices=False)
        return _stored(own) if _is_alone(self) else own

    def gather(self, own: jax.Array) -> jax.Array:
        """Undoes `own`, bit for bit."""
        return own if self.ranks == 1 else _gather_shares(self, own)

    def sum(self, partial: jax.Array) -> jax.Array:
        """This rank's share of the sum of all ranks' dealt `partial`."""
        return partial if self.ranks == 1 else _scatter_sum(self, partial)

    def by_token(self, x: jax.Array) -> jax.Array:
        """[dealt tokens, own heads, ...] to [ranks, own tokens, that rank's heads, ...]."""
        return _swap_shares(self, einops.rearrange(x, "(r n) ... -> r n ...", r=self.ranks))

    def by_head(self, shares: jax.Array) -> jax.Array:
        """Undoes `by_token`."""
        return einops.rearrange(_swap_shares(self, shares), "r n ... -> (r n) ...")


UNSPLIT = TokenSplit()


@jax.jit(static_argnums=0)
def _gather_shares(split: TokenSplit, own: jax.Array) -> jax.Array:
    if _is_alone(split):
        return _stored(jnp.concatenate([_stored(own)] * split.ranks))
    return jax.lax.all_gather(own, split.axis_name, tiled=True)


@jax.jit(static_argnums=0)
def _scatter_sum(split: TokenSplit, partial: jax.Array) -> jax.Array:
    if _is_alone(split):
        own, sent = jnp.split(_stored(partial), [split.rows])
        return _stored(sum(jnp.split(_stored(sent), split.ranks - 1), own))
    return jax.lax.psum_scatter(partial, split.axis_name, tiled=True)


@jax.jit(static_argnums=0)
def _swap_shares(split: TokenSplit, shares: jax.Array) -> jax.Array:
    """Sends `shares[r]` to rank r, and puts what that rank sent in its place."""
    if _is_alone(split):
        return _stored(_stored(shares)[::-1])
    return jax.lax.all_to_all(shares, split.axis_name, 0, 0)


# The names by which the exchanges can be found in a jaxpr.
EXCHANGES = frozenset({"_gather_shares", "_scatter_sum", "_swap_shares"})


def _is_alone(split: TokenSplit) -> bool:
    return jax.lax.axis_size(split.axis_name) < split.ranks


def _stored(x: jax.Array) -> jax.Array:
    """XLA must write `x` to memory, as it would for a real exchange, and cannot fuse it away."""
    return jax.lax.optimization_barrier(x)
