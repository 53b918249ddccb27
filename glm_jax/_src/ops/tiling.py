"""Bounds the memory of a reference op by running it on a few tokens at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def map_token_tiles(function: Callable[..., jax.Array], tile: int, *arrays: jax.Array) -> jax.Array:
    """`function(*arrays)` for a function that treats each row of its arrays on its own."""
    count = arrays[0].shape[0]
    if count <= tile:
        return function(*arrays)
    tiles = -(-count // tile)

    def split(array: jax.Array) -> jax.Array:
        # -1 reads as padding in positions and selections.
        padding = [(0, tiles * tile - count)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, constant_values=-1).reshape(tiles, tile, *array.shape[1:])

    result = lax.map(lambda parts: function(*parts), [split(array) for array in arrays])
    return result.reshape(tiles * tile, *result.shape[2:])[:count]
