"""The few shapes that steps are compiled for."""

from collections.abc import Sequence

from glm_jax._src.core.plan import Sizes, StepPlan
from glm_jax._src.step.batch import Bucket

# Agents mostly decode a few requests at once, so each of these counts gets an exact program.
_EXACT_REQUESTS = 8


def make_buckets(sizes: Sizes, *, fine: bool) -> list[Bucket]:
    """Decode buckets, then mixed ones, each smallest first.

    `fine` spends compile time to save padding, which pays only where speed matters.
    """
    width, most_tokens = 1 + sizes.num_speculative_tokens, sizes.max_num_batched_tokens
    most_requests = min(sizes.max_num_seqs, most_tokens // width)
    requests, tokens = {1, most_requests}, {64, most_tokens}
    if fine:
        requests |= set(range(1, _EXACT_REQUESTS))
        requests |= {n << shift for n in (_EXACT_REQUESTS, 12) for shift in range(10)}
        # 640 holds a typical agent turn: 500 new tokens, the rest of a page and some decodes.
        tokens = {128, 320, 640, most_tokens} | {1024 << shift for shift in range(6)}
    decode = [decode_bucket(n, sizes) for n in sorted(requests) if n <= most_requests]
    mixed = [Bucket(min(sizes.max_num_seqs, n), n) for n in sorted(tokens) if n <= most_tokens]
    return decode + mixed


def decode_bucket(requests: int, sizes: Sizes) -> Bucket:
    width = 1 + sizes.num_speculative_tokens
    return Bucket(requests, requests * width, width)


def pick_bucket(buckets: Sequence[Bucket], plan: StepPlan, tokens: int) -> Bucket:
    requests = len(plan.decodes) + len(plan.chunks)
    for bucket in buckets:
        takes_chunks = bucket.tokens_per_request is None
        if (takes_chunks or not plan.chunks) and (
            requests <= bucket.requests and tokens <= bucket.tokens
        ):
            return bucket
    raise ValueError(f"no bucket holds {requests} requests with {tokens} tokens")
