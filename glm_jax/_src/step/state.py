"""What the device remembers of each slot between steps, and the two ways the host changes it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.model_config import PAGE_SIZE, ModelConfig
from glm_jax._src.core.plan import Admission, Sizes

# A `history` entry counts how often the token was generated, under these two flags.
IN_PROMPT = 1 << 30
IS_STOP = 1 << 29


class Cursor(NamedTuple):
    """Where each slot's next decode starts."""

    lengths: jax.Array  # [slots]; tokens in the cache
    next_tokens: jax.Array  # [slots, 1 + drafts]; the last sampled token, then the drafts


class Settings(NamedTuple):
    """Sampling settings as data, one row a slot, so that no request causes a compilation."""

    temperature: jax.Array
    top_p: jax.Array
    min_p: jax.Array
    presence_penalty: jax.Array
    frequency_penalty: jax.Array
    repetition_penalty: jax.Array
    top_k: jax.Array
    first_stop_position: jax.Array
    vocab_limit: jax.Array
    seed: jax.Array  # [slots, 2]
    logit_bias: jax.Array  # [slots, vocabulary]
    history: jax.Array  # [slots, vocabulary]


class LastStep(NamedTuple):
    """Kept so that log-probabilities can be computed afterwards, and only when asked for."""

    hidden: jax.Array  # [most tokens, hidden]; after the final norm
    following: jax.Array  # [most tokens]; the token that comes after each row


class SamplerState(NamedTuple):
    """Held by the last stage alone."""

    settings: Settings
    last_step: LastStep


def empty_cursor(sizes: Sizes) -> Cursor:
    slots, width = sizes.max_num_seqs, 1 + sizes.num_speculative_tokens
    return Cursor(jnp.zeros(slots, jnp.int32), jnp.zeros((slots, width), jnp.int32))


def empty_page_table(sizes: Sizes) -> jax.Array:
    return jnp.zeros((sizes.max_num_seqs, -(-sizes.max_model_len // PAGE_SIZE)), jnp.int32)


def empty_sampler_state(config: ModelConfig, sizes: Sizes, dtype: np.dtype) -> SamplerState:
    settings = Settings(
        *(
            jnp.zeros((sizes.max_num_seqs, *leaf.shape), leaf.dtype)
            for leaf in settings_shapes(config.vocab_size)
        )
    )
    tokens = sizes.max_num_batched_tokens
    last_step = LastStep(
        jnp.zeros((tokens, config.hidden_size), dtype), jnp.zeros(tokens, jnp.int32)
    )
    return SamplerState(settings, last_step)


def settings_shapes(vocab_size: int) -> Settings:
    """The shapes of one slot's row."""
    real, whole = jax.ShapeDtypeStruct((), np.float32), jax.ShapeDtypeStruct((), np.int32)
    seed = jax.ShapeDtypeStruct((2,), np.uint32)
    tables = [jax.ShapeDtypeStruct((vocab_size,), dtype) for dtype in (np.float32, np.int32)]
    return Settings._make([real] * 6 + [whole] * 3 + [seed, *tables])


def settings_row(admission: Admission, vocab_size: int) -> Settings:
    """One slot's row, in host arrays."""
    params, prompt_length = admission.params, admission.prompt_length
    history = np.bincount(admission.token_ids[prompt_length:], minlength=vocab_size)
    if params.repetition_penalty != 1:
        history[admission.token_ids[:prompt_length]] |= IN_PROMPT
    history[[token for token in admission.stop_token_ids if token < vocab_size]] |= IS_STOP
    bias = np.zeros(vocab_size, np.float32)
    for token, value in (params.logit_bias or {}).items():
        bias[token] = value
    seed = (params.seed or 0) % 2**64
    values = (
        params.temperature,
        params.top_p,
        params.min_p,
        params.presence_penalty,
        params.frequency_penalty,
        params.repetition_penalty,
        min(params.top_k or 0, vocab_size),
        min(prompt_length + params.min_tokens, 2**31 - 1),
        admission.vocab_limit,
        divmod(seed, 2**32),
        bias,
        history,
    )
    shapes = settings_shapes(vocab_size)
    return Settings._make(np.asarray(v, s.dtype) for v, s in zip(values, shapes, strict=True))


def admit(settings: Settings, slot: jax.Array, row: Settings) -> Settings:
    return jax.tree.map(lambda table, value: table.at[slot].set(value), settings, row)


def write_pages(page_table: jax.Array, entries: jax.Array) -> jax.Array:
    """Each row of `entries` is (slot, index, page). A slot past the table writes nothing."""
    return page_table.at[entries[:, 0], entries[:, 1]].set(entries[:, 2], mode="drop")
