"""The paged cache, and the ragged batch of tokens that reads and writes it.

A layer's array is [pages, 64, row], and a *cache row* is `page * 64 + offset`. A row of `latents`
is the normed latent followed by the rotary key; a row of `index_keys` is the indexer's key.

An FP8 row is bytes: E4M3 codes, a 16-byte field that starts with their float32 scale, then the
rotary key in BF16. The scale is a power of two, so decoding is exact, and the field's padding
keeps every part aligned for 16-byte loads.

A BF16 row is held as uint16, because on CPU older XLA widens a whole BF16 array to scatter into it.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from glm_jax._src.core.errors import ConfigError
from glm_jax._src.core.model_config import PAGE_SIZE, ModelConfig
from glm_jax._src.ops.comm.token_split import TokenSplit
from glm_jax._src.ops.layer_slice import LayerSlice, Operand, scatter

_SCALE_FIELD_BYTES = 16
_E4M3_MAX = 448.0
# Keeps the scale of an all-zero row finite.
_SMALLEST_MAGNITUDE = 2.0**-40


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokenBatch:
    """The tokens of one step, in any order. The kernels are fastest on runs of one request."""

    positions: jax.Array  # int32 [T]; -1 marks padding
    slots: jax.Array  # int32 [T]; each token's row of `page_table`
    slot_mapping: jax.Array  # int32 [T]; -1 writes nothing
    page_table: jax.Array  # int32 [slots, pages]
    # The number of rows of every request in a decode bucket; None for runs of any length.
    tokens_per_request: int | None = dataclasses.field(default=None, metadata={"static": True})

    def dealt(self, split: TokenSplit) -> "TokenBatch":
        return dataclasses.replace(
            self,
            positions=split.deal(self.positions, -1),
            slots=split.deal(self.slots),
            slot_mapping=split.deal(self.slot_mapping, -1),
        )

    def own(self, split: TokenSplit) -> "TokenBatch":
        return dataclasses.replace(
            self,
            positions=split.own(self.positions),
            slots=split.own(self.slots),
            slot_mapping=split.own(self.slot_mapping),
        )


class LayerCache(NamedTuple):
    latents: Operand
    index_keys: Operand | None


class KVCache(NamedTuple):
    """The caches of a stage's layers, stacked."""

    latents: jax.Array
    # Of the layers that have an indexer, if any does.
    index_keys: jax.Array | None

    def layer(self, index: int, indexer_index: int | None) -> LayerCache:
        keys = None
        if indexer_index is not None and self.index_keys is not None:
            keys = LayerSlice(self.index_keys, np.int32(indexer_index))
        return LayerCache(LayerSlice(self.latents, np.int32(index)), keys)

    def updated(self, layer: LayerCache) -> "KVCache":
        """Takes the stacks back from a layer that has written to them."""
        return KVCache._make(
            new.stack if isinstance(new, LayerSlice) else old for old, new in zip(self, layer)
        )


def kv_cache_shapes(
    config: ModelConfig, num_pages: int, kv_dtype: str, has_indexer: Sequence[bool]
) -> KVCache:
    """A `KVCache` of `ShapeDtypeStruct`s, for a layer of each entry of `has_indexer`."""
    layer = layer_cache_shapes(config, num_pages, kv_dtype, any(has_indexer))
    return KVCache._make(
        None if like is None else jax.ShapeDtypeStruct((count, *like.shape), like.dtype)
        for like, count in zip(layer, (len(has_indexer), sum(has_indexer)))
    )


def layer_cache_shapes(
    config: ModelConfig, num_pages: int, kv_dtype: str, has_indexer: bool
) -> LayerCache:
    """A `LayerCache` of `ShapeDtypeStruct`s. All-zero bytes are a valid empty cache."""
    if kv_dtype not in ("float32", "bfloat16", "fp8"):
        raise ConfigError(f"the cache type must be float32, bfloat16 or fp8, not {kv_dtype!r}")

    def pages(values: int, rotary: int) -> jax.ShapeDtypeStruct:
        if kv_dtype == "fp8":
            row_bytes = values + _SCALE_FIELD_BYTES + 2 * rotary
            return jax.ShapeDtypeStruct((num_pages, PAGE_SIZE, row_bytes), jnp.uint8)
        dtype = jnp.uint16 if kv_dtype == "bfloat16" else jnp.float32
        return jax.ShapeDtypeStruct((num_pages, PAGE_SIZE, values + rotary), dtype)

    latents = pages(config.kv_lora_rank, config.qk_rope_head_dim)
    index_keys = pages(config.index_head_dim, 0) if has_indexer else None
    return LayerCache(latents, index_keys)  # type: ignore[arg-type]


def random_layer_cache(config: ModelConfig, like: LayerCache, key: jax.Array) -> LayerCache:
    """A cache shaped as `like` whose rows decode to standard normal values, for benchmarks."""

    def fill(pages: Operand, values: int, rotary: int, key: jax.Array) -> jax.Array:
        rows = jax.random.normal(key, (*pages.shape[:2], values + rotary), jnp.bfloat16)
        return encode_rows(rows, values, pages.dtype)

    latent_key, index_key = jax.random.split(key)
    latents = fill(like.latents, config.kv_lora_rank, config.qk_rope_head_dim, latent_key)
    if like.index_keys is None:
        return LayerCache(latents, None)
    return LayerCache(latents, fill(like.index_keys, config.index_head_dim, 0, index_key))


def encode_rows(rows: jax.Array, quantized: int, dtype: jnp.dtype) -> jax.Array:
    """Rows as a cache of `dtype` stores them. In FP8, only the first `quantized` are scaled."""
    if dtype == jnp.float32:
        return rows.astype(dtype)
    if dtype == jnp.uint16:
        return rows.astype(jnp.bfloat16).view(dtype)
    values = rows[..., :quantized].astype(jnp.float32)
    largest = jnp.maximum(jnp.abs(values).max(-1, keepdims=True), _SMALLEST_MAGNITUDE)
    # Filling the mantissa and then dropping it rounds up to a power of two.
    bits = lax.bitcast_convert_type(largest * (1 / _E4M3_MAX), jnp.int32)
    scale = lax.bitcast_convert_type((bits + 0x007FFFFF) & 0x7F800000, jnp.float32)
    parts = [
        (values / scale).astype(jnp.float8_e4m3fn),
        scale,
        jnp.zeros((*rows.shape[:-1], _SCALE_FIELD_BYTES - 4), jnp.uint8),
    ]
    if rows.shape[-1] > quantized:
        parts.append(rows[..., quantized:].astype(jnp.bfloat16))
    return jnp.concatenate([part.view(jnp.uint8) for part in parts], -1)


def decode_rows(stored: jax.Array, quantized: int) -> jax.Array:
    """The float32 values of rows made by `encode_rows`."""
    if stored.dtype == jnp.float32:
        return stored
    if stored.dtype == jnp.uint16:
        return stored.view(jnp.bfloat16).astype(jnp.float32)
    codes = stored[..., :quantized].view(jnp.float8_e4m3fn).astype(jnp.float32)
    values = codes * stored[..., quantized : quantized + 4].view(jnp.float32)
    rotary = stored[..., quantized + _SCALE_FIELD_BYTES :]
    if not rotary.shape[-1]:
        return values
    return jnp.concatenate([values, rotary.view(jnp.bfloat16).astype(jnp.float32)], -1)


def write_rows(pages: Operand, slot_mapping: jax.Array, rows: jax.Array, quantized: int) -> Operand:
    """Stores `rows` [T, width] at `slot_mapping`, skipping those that are -1."""
    if len(rows) == 1:
        # On CPU, XLA turns a scatter of one row into a read and a write, and copies the stack.
        slot_mapping, rows = jnp.append(slot_mapping, -1), jnp.tile(rows, (2, 1))
    # A negative index would wrap around; one past the end is dropped.
    page = jnp.where(slot_mapping >= 0, slot_mapping // PAGE_SIZE, pages.shape[0])
    stored = encode_rows(rows, quantized, pages.dtype)
    return scatter(pages, (page, slot_mapping % PAGE_SIZE), stored)
