"""Turns logits into tokens. A draw depends only on the request's seed and the position."""

import jax
import jax.numpy as jnp
from jax import lax

from glm_jax._src.step.state import IN_PROMPT, IS_STOP, Settings

_GREEDY_BELOW = 1e-5
_KEEP_ALL = 0x7FFFFFFF
_BITS_PER_PASS = 4


# Buckets of as many requests share one trace.
@jax.jit
@jax.named_scope("sample")
def sample(
    logits: jax.Array,
    drafts: jax.Array,
    positions: jax.Array,
    settings: Settings,
    forbidden: jax.Array | None = None,
) -> jax.Array:
    """One token for each of `logits` [requests, 1 + drafts, vocabulary].

    Row j is sampled as if the first j `drafts` had been generated. `positions` are those that
    the sampled tokens will take, and `settings` has one row a request. `forbidden` is like
    `logits`, and must leave each row a token.
    """
    logits = _adjust(logits, drafts, positions, settings, forbidden)
    greedy = settings.temperature < _GREEDY_BELOW

    def draw() -> jax.Array:
        gaps = _gaps(logits, greedy, settings)
        keys = jax.vmap(jax.vmap(position_key, (None, 0)))(settings.seed, positions)
        noise = jax.vmap(jax.vmap(lambda key: _gumbel(key, logits.shape[-1])))(keys)
        noisy = jnp.where(_allowed(gaps, settings), noise - gaps, -jnp.inf)
        return jnp.where(greedy[:, None, None], logits, noisy).argmax(-1)

    return lax.cond(greedy.all(), lambda: logits.argmax(-1), draw)


def processed_logprobs(
    logits: jax.Array,
    drafts: jax.Array,
    positions: jax.Array,
    settings: Settings,
    forbidden: jax.Array | None = None,
) -> jax.Array:
    """Of the distribution that `sample` draws from. A greedy request has no temperature or cut."""
    greedy = settings.temperature < _GREEDY_BELOW
    gaps = _gaps(_adjust(logits, drafts, positions, settings, forbidden), greedy, settings)
    kept = greedy[:, None, None] | _allowed(gaps, settings)
    return jax.nn.log_softmax(jnp.where(kept, -gaps, -jnp.inf))


def _gaps(logits: jax.Array, greedy: jax.Array, settings: Settings) -> jax.Array:
    temperature = jnp.where(greedy, 1, settings.temperature)[:, None, None]
    return jnp.abs(logits.max(-1, keepdims=True) - logits) / temperature


def position_key(seed: jax.Array, position: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)


def _gumbel(key: jax.Array, size: int) -> jax.Array:
    return jax.random.gumbel(key, (size,), jnp.float32)


def _adjust(
    logits: jax.Array,
    drafts: jax.Array,
    positions: jax.Array,
    settings: Settings,
    forbidden: jax.Array | None,
) -> jax.Array:
    """Applies the bias and the penalties, and rules out the tokens that may not come."""
    vocabulary = jnp.arange(logits.shape[-1])
    history = settings.history[:, None]
    counts = history & (IS_STOP - 1)
    row = jnp.arange(logits.shape[1])[:, None]
    for index in range(drafts.shape[1]):
        counts += (drafts[:, index, None, None] == vocabulary) & (row > index)

    logits += settings.logit_bias[:, None]
    repetition = settings.repetition_penalty[:, None, None]
    penalized = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where((counts > 0) | (history & IN_PROMPT > 0), penalized, logits)
    logits -= settings.frequency_penalty[:, None, None] * counts
    logits -= settings.presence_penalty[:, None, None] * (counts > 0)

    too_early = (positions < settings.first_stop_position[:, None])[..., None]
    barred = (too_early & (history & IS_STOP > 0)) | (
        vocabulary >= settings.vocab_limit[:, None, None]
    )
    if forbidden is not None:
        barred |= forbidden
    # An extreme penalty may overflow, and infinity minus infinity would be NaN further on.
    largest = jnp.finfo(jnp.float32).max / 2
    return jnp.where(barred, -jnp.inf, jnp.clip(logits, -largest, largest))


def _allowed(gaps: jax.Array, settings: Settings) -> jax.Array:
    """Min-p, then top-k, then top-p. `gaps` are each token's distance below the best."""
    # The bits of a float that is not negative sort as the float does.
    ranks = lax.bitcast_convert_type(gaps, jnp.int32)
    weights = jnp.exp(-gaps)
    allowed = weights >= settings.min_p[:, None, None]
    everything = jnp.full(gaps.shape[:2], _KEEP_ALL)

    def narrow(on: jax.Array, weights: jax.Array, wanted: jax.Array) -> jax.Array:
        cut = lax.cond(on.any(), lambda: _smallest_cut(ranks, weights, wanted), lambda: everything)
        return ranks <= jnp.where(on[:, None], cut, everything)[..., None]

    top_k = jnp.broadcast_to(settings.top_k[:, None], gaps.shape[:2])
    allowed &= narrow(settings.top_k > 0, jnp.ones((), jnp.int32), top_k)
    weights = jnp.where(allowed, weights, 0)
    top_p = settings.top_p
    return allowed & narrow(top_p < 1, weights, top_p[:, None] * weights.sum(-1))


def _smallest_cut(ranks: jax.Array, weights: jax.Array, wanted: jax.Array) -> jax.Array:
    """The least c for which the weights of `ranks <= c` add up to `wanted`.

    A search digit by digit, which is several times faster than sorting the vocabulary.
    """
    digits = jnp.arange(2**_BITS_PER_PASS, dtype=jnp.uint32)
    unsigned = ranks.astype(jnp.uint32)[..., None, :]
    weights = weights[..., None, :] if weights.ndim else weights

    def refine(bounds: jax.Array, _: None) -> tuple[jax.Array, None]:
        """`bounds` are the cut so far, followed by each of the next digits."""
        below = jnp.where(unsigned < bounds[..., 1:, None], weights, 0).sum(-1)
        cut, step = bounds[..., :1], bounds[..., 1:2] - bounds[..., :1]
        cut += step * (below < wanted[..., None]).sum(-1, jnp.uint32, keepdims=True)
        # With the barrier all passes are alike, and XLA compiles their kernels once.
        return lax.optimization_barrier(cut + digits * (step >> _BITS_PER_PASS)), None

    def search(unroll: bool) -> jax.Array:
        start = jnp.broadcast_to(digits << (32 - _BITS_PER_PASS), (*wanted.shape, len(digits)))
        passes = 32 // _BITS_PER_PASS
        return lax.scan(refine, lax.optimization_barrier(start), length=passes, unroll=unroll)[0]

    # A loop would split the CUDA graph; on CPU, unrolling only slows the compiler.
    bounds = lax.platform_dependent(cuda=lambda: search(True), default=lambda: search(False))
    return jnp.minimum(bounds[..., 0], _KEEP_ALL).astype(jnp.int32)
