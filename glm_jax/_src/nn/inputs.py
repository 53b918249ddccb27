"""Checks the arguments of a call to the public model, and fills in their defaults."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.errors import RequestError
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.nn.layers import Tokens


class Inputs(NamedTuple):
    token_ids: jax.Array
    tokens: Tokens
    routes: jax.Array | None
    hidden: jax.Array | None


def prepare_inputs(
    config: ModelConfig,
    input_ids: Any,
    attention_mask: Any,
    position_ids: Any,
    segment_ids: Any,
    routed_experts: Any = None,
    hidden: jax.Array | None = None,
) -> Inputs:
    input_ids = _array("input_ids", input_ids)
    shape = input_ids.shape
    if len(shape) != 2 or 0 in shape:
        raise RequestError(f"input_ids must be [batch, seq] and not empty; got shape {shape}")
    if hidden is not None and hidden.shape != (expected := (*shape, config.hidden_size)):
        raise RequestError(f"hidden must have shape {expected}, not {hidden.shape}")

    token_ids = _integers("input_ids", input_ids, shape)
    segments = jnp.zeros_like(token_ids)
    if segment_ids is not None:
        segments += _integers("segment_ids", segment_ids, shape)
    if attention_mask is not None:
        mask = _integers("attention_mask", _array("attention_mask", attention_mask) != 0, shape)
        segments = jnp.where(mask, segments, -1)
    token_ids = jnp.where(segments < 0, 0, token_ids)  # Padding may hold any number.
    _check_range("input_ids", token_ids, 0, config.vocab_size)

    if position_ids is None:
        positions = _count_up(segments)
    else:
        positions = jnp.zeros_like(token_ids) + _integers("position_ids", position_ids, shape)
    routes = None
    if routed_experts is not None:
        per_token = (config.num_hidden_layers, config.num_experts_per_tok)
        routes = _integers("routed_experts", routed_experts, (*shape, *per_token))
        _check_range("routed_experts", routes, -1, config.n_routed_experts)
    return Inputs(token_ids, Tokens(positions, segments), routes, hidden)


def _array(name: str, value: Any) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise RequestError(
            f"{name} must be an array of numbers, not {value!r:.80}. Pad rows to one length"
        ) from error


def _integers(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    """One row may stand for the whole batch."""
    array = _array(name, value)
    if array.shape not in (shape, (1, *shape[1:])) or jnp.issubdtype(array.dtype, jnp.inexact):
        raise RequestError(
            f"{name} must hold integers in the shape {shape}; got {array.dtype}{list(array.shape)}"
        )
    array = array.astype(jnp.int32)
    return array if array.shape == shape else jnp.broadcast_to(array, shape)


def _check_range(name: str, values: jax.Array, low: int, end: int) -> None:
    """Under `jit` the values are unknown, and one out of range gives NaN."""
    if not isinstance(values, jax.core.Tracer) and values.is_fully_addressable:
        on_host = np.asarray(values)
        if (wrong := on_host[(on_host < low) | (on_host >= end)]).size:
            raise RequestError(f"{name} must be from {low} to {end - 1}, but holds {wrong[0]}")


@jax.jit
def _count_up(segments: jax.Array) -> jax.Array:
    """How many tokens come before each one in its segment. Padding does not count."""
    real = segments >= 0
    before = jnp.cumsum(real, axis=1) - real
    latest = jax.lax.associative_scan(lambda a, b: jnp.where(b >= 0, b, a), segments, axis=1)
    previous = jnp.pad(latest[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    return before - jax.lax.cummax(jnp.where(latest != previous, before, 0), axis=1)
