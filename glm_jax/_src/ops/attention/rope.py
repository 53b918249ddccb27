"""Rotary position embedding over adjacent pairs, as attention and the indexer both use it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def turns_per_position(width: int, theta: float) -> np.ndarray:
    """How far each pair turns from one position to the next, in whole turns, as float64."""
    # The model was trained with float32 frequencies, so those are the true ones.
    periods = (theta ** (np.arange(0, width, 2) / width)).astype(np.float32)
    return (1 / periods).astype(np.float64) / (2 * np.pi)


def rope_angles(positions: jax.Array, width: int, theta: float) -> jax.Array:
    """Angles [T, width / 2] in about [-pi, pi].

    A float32 product is off by up to 0.03 radians at position 1,000,000. In 32-bit fixed point,
    whole turns overflow away and the fraction stays exact.
    """
    fraction, whole = np.modf(turns_per_position(width, theta) % 1 * 2.0**32)
    column = positions[:, None]
    wrapped = column.astype(jnp.uint32) * whole.astype(np.uint32)
    phase = lax.bitcast_convert_type(wrapped, jnp.int32).astype(jnp.float32)
    phase += column.astype(jnp.float32) * fraction.astype(np.float32)
    return phase * np.float32(2 * np.pi / 2.0**32)


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Turns the leading pairs of `x` [T, ..., n] by `angles` [T, pairs]. Returns float32."""
    count, pairs = angles.shape
    angles = angles.reshape(count, *(1,) * (x.ndim - 2), pairs)
    x = x.astype(jnp.float32)
    even, odd = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    turned = jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
    return jnp.concatenate([turned.reshape(*x.shape[:-1], 2 * pairs), x[..., 2 * pairs :]], -1)
