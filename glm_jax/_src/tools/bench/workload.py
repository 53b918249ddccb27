"""Requests in mid-conversation, over a cache of random data. Built and run on every rank."""

import functools
import weakref

import jax
import numpy as np

from glm_jax._src.core.errors import ConfigError, EngineError
from glm_jax._src.core.model_config import PAGE_SIZE, ModelConfig
from glm_jax._src.core.plan import Admission, Chunk, PageWrite, StepPlan
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.ops.attention.cache import KVCache, LayerCache, random_layer_cache
from glm_jax._src.runner.buckets import decode_bucket
from glm_jax._src.runner.runner import Runner
from glm_jax._src.runner.stable_program import StableProgram
from glm_jax._src.step.batch import Bucket, lay_out, pack
from glm_jax._src.step.step import Finish, Output
from glm_jax._src.tools.bench.probes import count_experts, stop_at_logits
from glm_jax._src.tools.bench.timing import seconds_per_launch, seconds_per_step
from glm_jax._src.weights.placement import own_copy

# One sampled token and three drafts, as GLM-5.x is served.
VERIFIED_TOKENS = 4
# Room in each request's pages for the tokens that timed iterations add.
GROWTH = 512
_PAGES_PER_FILL = 4096

_filled: "weakref.WeakSet[Runner]" = weakref.WeakSet()


def verify_bucket(requests: int) -> Bucket:
    return Bucket(requests, requests * VERIFIED_TOKENS, VERIFIED_TOKENS)


class Workload:
    """Each method sets up the slots anew and uses the runner as it is configured at that moment."""

    def __init__(self, runner: Runner, requests: int, context: int) -> None:
        self.runner, self.requests, self.context = runner, requests, context
        self._random = np.random.default_rng(0)
        self._pages = -(-(context + GROWTH) // PAGE_SIZE)
        sizes = runner.sizes
        if (
            requests > sizes.max_num_seqs
            or context + GROWTH > sizes.max_model_len
            or requests * self._pages > sizes.num_pages
        ):
            raise ConfigError(
                f"{requests} request(s) of {context:,} tokens and {GROWTH} more do not fit "
                f"{sizes.max_num_seqs} slots of at most {sizes.max_model_len:,} tokens "
                f"in a cache of {sizes.cache_tokens():,}"
            )
        fill_caches(runner)

    def forward_program(self) -> StableProgram:
        stage = self.runner.local_stages[-1]
        program = self.runner.program(stage, verify_bucket(self.requests), stop_at_logits)
        return stage.compiled_step(program)

    def forward(self, finish: Finish = stop_at_logits) -> Output | None:
        """Launches one verify step on fresh random tokens, from token ids to logits."""
        plan = self._random_chunks(VERIFIED_TOKENS)
        return self._run(plan, verify_bucket(self.requests), finish)

    def read(self, output: Output | None) -> None:
        """Waits for a step, and raises if it went wrong."""
        if output is None:
            return
        finite = np.asarray(own_copy(output.sampled))[: self.requests, 1]
        self.runner.check()
        if not finite.all():
            raise EngineError("a timed step gave logits that are not finite")

    def time_forward(self, steps: int) -> float:
        self.admit()
        return seconds_per_step(self.forward, self.read, steps)

    def time_launch(self, steps: int) -> float:
        """Seconds to launch a step whose batch is already packed."""
        self.admit()
        plan, bucket = self._random_chunks(VERIFIED_TOKENS), verify_bucket(self.requests)
        packed = pack(plan, lay_out(plan, VERIFIED_TOKENS), bucket)
        launch = functools.partial(self.runner.run, bucket, packed, stop_at_logits)
        return seconds_per_launch(launch, self.read, steps)

    def time_iteration(self, steps: int) -> float:
        """Seconds for a whole decode step: verifying, sampling with top-p 0.95 and drafting."""
        width = 1 + self.runner.sizes.num_speculative_tokens
        self.start_decoding()
        return seconds_per_step(self.iterate, self.read, min(steps, GROWTH // width - 8))

    def start_decoding(self) -> None:
        self.admit()
        bucket = decode_bucket(self.requests, self.runner.sizes)
        self._run(self._random_chunks(bucket.tokens // self.requests), bucket)

    def iterate(self) -> Output | None:
        bucket = decode_bucket(self.requests, self.runner.sizes)
        return self._run(StepPlan(decodes=range(self.requests)), bucket)

    def distinct_experts(self, bucket: Bucket, *, decoding: bool = False) -> float | None:
        """The mean over MoE layers and eight steps. One `bucket` serves any fewer requests.

        With `decoding`, the tokens are the model's own samples and drafts.
        """
        self.start_decoding() if decoding else self.admit()
        counts = []
        for _ in range(8):
            plan = self._random_chunks(VERIFIED_TOKENS)
            if decoding:
                self.iterate()
                plan = StepPlan(decodes=range(self.requests))
            if (output := self._run(plan, bucket, count_experts)) and output.extra is not None:
                counts.append(np.asarray(own_copy(output.extra)))
        return float(np.mean(counts)) if counts else None

    def admit(self) -> None:
        """Gives each request its own pages, scattered as in a pool that has been in use."""
        vocab_size = self.runner.model_config.vocab_size
        pool = np.random.default_rng(0).permutation(self.runner.sizes.num_pages)
        admissions, writes = [], []
        for slot in range(self.requests):
            params = SamplingParams(
                temperature=1, top_p=0.95, top_k=0, min_p=0, repetition_penalty=1, seed=slot
            )
            admissions.append(Admission(slot, params, np.zeros(0, np.int32), 0, (), vocab_size))
            writes.append(PageWrite(slot, 0, pool[slot * self._pages :][: self._pages].tolist()))
        self.runner.prepare(StepPlan(admissions, writes))

    def random_tokens(self, count: int) -> np.ndarray:
        return self._random.integers(self.runner.model_config.vocab_size, size=count)

    def _random_chunks(self, length: int) -> StepPlan:
        slots = range(self.requests)
        return StepPlan(
            chunks=[Chunk(slot, self.context, self.random_tokens(length), None) for slot in slots]
        )

    def _run(self, plan: StepPlan, bucket: Bucket, finish: Finish | None = None) -> Output | None:
        runs = lay_out(plan, bucket.tokens // bucket.requests)
        return self.runner.run(bucket, pack(plan, runs, bucket), finish)


def fill_caches(runner: Runner) -> None:
    """Zeros would tie every indexer score, and can run faster than real data does."""
    if runner in _filled:
        return
    _filled.add(runner)
    # A run of pages at a time: a whole layer's random numbers may not fit beside the cache.
    pages = min(runner.sizes.num_pages, _PAGES_PER_FILL)
    for stage in runner.local_stages:
        for layer in range(len(stage.span.cache_has_indexer)):
            for first in range(0, runner.sizes.num_pages, pages):
                stage.cache = _refill(stage.cache, runner.model_config, pages, layer, first)
        jax.block_until_ready(stage.cache)


@functools.partial(jax.jit, static_argnums=(1, 2), donate_argnums=0)
def _refill(cache: KVCache, config: ModelConfig, pages: int, layer: int, first: int) -> KVCache:
    """A stack with fewer layers, and a run that passes the last page, are written at their end."""
    key = jax.random.fold_in(jax.random.key(layer), first)
    like = LayerCache._make(jax.tree.map(lambda stack: stack[0, :pages], cache))
    return jax.tree.map(
        lambda stack, run: jax.lax.dynamic_update_slice(stack, run[None], (layer, first, 0, 0)),
        cache,
        KVCache._make(random_layer_cache(config, like, key)),
    )
