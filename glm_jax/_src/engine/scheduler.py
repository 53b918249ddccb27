"""Decides what each step runs, and takes in what it sampled.

A step is scheduled before the one before it is read, so a sequence's length is known only as an
upper bound. Steps run on the device in order: a page that is freed while a step still writes it
can go to another request at once.
"""

import dataclasses
import time
from collections import OrderedDict, deque
from collections.abc import Sequence

import numpy as np

from glm_jax._src.core.errors import GlmError
from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.core.page_moves import PageMoves
from glm_jax._src.core.plan import (
    Admission,
    Chunk,
    PageWrite,
    Sampled,
    Sizes,
    StepPlan,
    StepResult,
    TokenMasks,
)
from glm_jax._src.engine.deltas import Delta, EngineStats
from glm_jax._src.engine.prefix_cache import Match, PrefixCache
from glm_jax._src.engine.request import Request
from glm_jax._src.engine.route_table import RouteTable
from glm_jax._src.engine.step_cost import MAX_STEP_MS, StepCost
from glm_jax._src.text.grammar.matcher import make_masks

# A step stops admitting once its requests have found this many cached pages. Each page takes this
# thread a microsecond or two, and 128 choices of one long prompt would hold up every decode.
MAX_MATCHED_PAGES = 1 << 14


@dataclasses.dataclass(eq=False, slots=True)
class RunningRequest:
    """A request's stay in a slot, from admission to its end or its preemption."""

    request: Request
    slot: int
    pages: list[int]
    # The most positions that can be in the cache once every launched step has run.
    length: int
    prefill_end: int
    # Pages set aside for the prefill. They are taken, and others evicted, chunk by chunk.
    num_promised: int
    num_published: int
    # Entries of `pages` that the device's page table has.
    num_written: int = 0
    # Launched steps that sample for this run and have not been read.
    num_unread: int = 0
    # Of the last step that was read.
    drafts: Sequence[int] = ()

    @property
    def prefill_left(self) -> int:
        return max(self.prefill_end - self.length, 0)


@dataclasses.dataclass
class Reload:
    """A run's pages on their way back from the host, as (index in its pages, host page)."""

    run: RunningRequest
    queued: deque[tuple[int, int]]
    travelling: list[tuple[int, int]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Step:
    """A plan in the making, and the runs that its result belongs to."""

    admissions: list[Admission] = dataclasses.field(default_factory=list)
    page_writes: list[PageWrite] = dataclasses.field(default_factory=list)
    decodes: list[RunningRequest] = dataclasses.field(default_factory=list)
    chunks: list[tuple[RunningRequest, Chunk]] = dataclasses.field(default_factory=list)
    moves: PageMoves = dataclasses.field(default_factory=PageMoves)

    @property
    def samplers(self) -> list[RunningRequest | None]:
        """The runs in the plan's order, with None for a chunk that samples nothing."""
        ends = [run if chunk.next_token is None else None for run, chunk in self.chunks]
        return [*self.decodes, *ends]

    @property
    def is_constrained(self) -> bool:
        return any(run and run.request.matcher for run in self.samplers)

    def plan(self, mask_ticket: int = 0) -> StepPlan | None:
        if not self.decodes and not self.chunks:
            return None
        decodes, chunks = [run.slot for run in self.decodes], [chunk for _, chunk in self.chunks]
        return StepPlan(self.admissions, self.page_writes, decodes, chunks, mask_ticket)


class Scheduler:
    """First come, first served. Decodes go first, and prefill chunks fill the rest of a step."""

    def __init__(
        self,
        sizes: Sizes,
        *,
        vocab_limit: int,
        num_host_pages: int = 0,
        reload_batch: int = 0,
        cost: StepCost | None = None,
        long_prefill_token_threshold: int = 0,
    ) -> None:
        self._sizes = sizes
        self._cost = cost
        self._long_prefill_token_threshold = long_prefill_token_threshold
        assert self._pages_for(sizes.max_model_len) <= sizes.num_pages
        self._vocab_limit = vocab_limit
        self._reload_batch = reload_batch
        self._decode_width = 1 + sizes.num_speculative_tokens
        # No more run than can all decode in one step.
        num_slots = min(sizes.max_num_seqs, sizes.max_num_batched_tokens // self._decode_width)
        self._free_slots = list(reversed(range(num_slots)))
        self.cache = PrefixCache(sizes.num_pages, num_host_pages)
        self._routes = RouteTable(sizes.num_pages)
        self._waiting: OrderedDict[Request, None] = OrderedDict()
        # Oldest first.
        self._running: dict[Request, RunningRequest] = {}
        self._num_promised = 0
        self._reload: Reload | None = None
        # Found too large for the free pages. It is not looked up again until some are released.
        self._blocked: Request | None = None
        self._counters = EngineStats(accepted_per_position=[0] * sizes.num_speculative_tokens)

    @property
    def has_requests(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, request: Request) -> None:
        self._waiting[request] = None

    def remove(self, request: Request) -> None:
        """Drops a request, wherever it is. What launched steps sample for it is ignored."""
        self._waiting.pop(request, None)
        if run := self._running.get(request):
            self._release(run)

    def stats(self) -> EngineStats:
        device, host = self.cache.device, self.cache.host
        return dataclasses.replace(
            self._counters,
            accepted_per_position=list(self._counters.accepted_per_position),
            steps_by_size=list(self._counters.steps_by_size),
            num_running=len(self._running),
            num_waiting=len(self._waiting),
            pages_used=device.size - device.num_available,
            pages_total=device.size,
            host_pages_used=host.num_keyed,
            host_pages_total=host.size,
        )

    def schedule(self) -> Step:
        """The next step. The caller must make its moves, then launch its plan."""
        step = Step()
        # Only decodes preempt, and they come first: a page filled by this step's moves or chunks
        # is never also evicted by it.
        self._schedule_decodes(step)
        budget = self._sizes.max_num_batched_tokens - len(step.decodes) * self._decode_width
        self._restore_pages()
        self._admit_waiting(budget)
        self._prefetch_pages()
        self._schedule_chunks(step, budget)
        step.moves = self.cache.take_moves()
        return step

    def commit(self, step: Step, result: StepResult) -> list[tuple[Request, Delta]]:
        """Takes in the result of the oldest unread step."""
        self._counters.steps += 1
        generated_before = self._counters.generation_tokens
        deltas = []
        for run in step.decodes:
            if self._running.get(run.request) is run:
                deltas.append((run.request, self._commit_decode(run, result)))
        for run, chunk in step.chunks:
            # Even if its request has gone: others may have found its pages.
            if run.slot in result.routed_experts:
                self._routes.write(run.pages, chunk.start, result.routed_experts[run.slot])
            if self._running.get(run.request) is run and (
                delta := self._commit_chunk(run, chunk, result)
            ):
                deltas.append((run.request, delta))
        num_tokens = sum(len(chunk.token_ids) for _, chunk in step.chunks)
        num_tokens += self._counters.generation_tokens - generated_before
        self._counters.step_tokens += num_tokens
        self._counters.steps_by_size[max(num_tokens - 1, 0).bit_length()] += 1
        return deltas

    def token_masks(self, step: Step, ticket: int) -> TokenMasks:
        """The masks of `step`. Every step before it must have been committed."""
        requests = [
            (run.request.matcher, run.drafts)
            if run and run.request.matcher and self._running.get(run.request) is run
            else None
            for run in step.samplers
        ]
        return TokenMasks(ticket, *make_masks(requests, self._decode_width))

    def _schedule_decodes(self, step: Step) -> None:
        for request, run in list(self._running.items()):
            if request not in self._running:
                break  # Preempted just now, like all that follow.
            ends_anyway = len(request.tokens.generated) + run.num_unread >= request.max_tokens
            if run.prefill_left or ends_anyway:
                continue
            num_pages = self._pages_for(run.length + self._sizes.lookahead)
            while request in self._running and num_pages - len(run.pages) > self._num_spare_pages:
                self._preempt(next(reversed(self._running.values())))
            if request in self._running:
                self._grow(step, run, num_pages)
                run.length += self._decode_width
                run.num_unread += 1
                step.decodes.append(run)

    def _admit_waiting(self, budget: int) -> None:
        if not self._waiting or not self._free_slots:
            return
        prefills = [run for run in self._running.values() if run.prefill_left]
        backlog = sum(map(self._largest_chunk, prefills))
        # Short prefills may overtake a long one, and take up to half of each step from it.
        overtaking = budget // 2
        num_matched = 0
        while self._waiting and self._free_slots and self._reload is None:
            request = next(iter(self._waiting))
            if request is self._blocked or num_matched >= MAX_MATCHED_PAGES:
                return
            if backlog >= budget and not self._looks_short(request, overtaking):
                return
            keys = request.tokens.keys[: request.num_skippable_tokens // PAGE_SIZE]
            match = self.cache.match(keys)
            num_matched += len(match.pages)
            if _is_being_computed(keys, len(match.pages), prefills):
                return
            run = self._admit(request, match)
            if run is None:
                self._blocked = request
                return
            if backlog >= budget:
                overtaking -= run.prefill_left
            backlog += self._largest_chunk(run)
            prefills.append(run)

    def _looks_short(self, request: Request, num_tokens: int) -> bool:
        """Whether a prefill should fit `num_tokens`, from one look-up whatever its length."""
        num_hits = -((num_tokens - len(request.tokens)) // PAGE_SIZE)
        if num_hits <= 0:
            return True
        usable = min(len(request.tokens.keys), request.num_skippable_tokens // PAGE_SIZE)
        return num_hits <= usable and request.tokens.keys[num_hits - 1] in self.cache

    def _admit(self, request: Request, match: Match) -> RunningRequest | None:
        num_tokens, num_hits = len(request.tokens), len(match.pages)
        num_on_device = num_hits - len(match.on_host)
        num_new = self._pages_for(num_tokens + self._sizes.lookahead) - num_on_device
        if num_new + match.num_idle > self._num_spare_pages:
            return None
        self.cache.acquire(match)
        self._num_promised += num_new
        del self._waiting[request]
        run = self._running[request] = RunningRequest(
            request,
            slot=self._free_slots.pop(),
            pages=match.pages,
            length=num_hits * PAGE_SIZE,
            prefill_end=num_tokens,
            num_promised=num_new,
            num_published=num_hits,
        )
        if match.on_host:
            self._reload = Reload(run, deque(match.on_host))
        if request.num_cached_tokens is None:
            request.num_cached_tokens, request.admission_time = run.length, time.perf_counter()
            self._counters.prompt_tokens += num_tokens
            self._counters.prefix_cache_queries += num_tokens
            self._counters.prefix_cache_hits += num_on_device * PAGE_SIZE
            self._counters.host_cache_hits += len(match.on_host) * PAGE_SIZE
        return run

    def _restore_pages(self) -> None:
        if (reload := self._reload) is None:
            return
        run = reload.run
        for index, host_page in reload.travelling:
            page = run.pages[index] = self._allocate(run)
            self.cache.device.publish(page, run.request.tokens.keys[index])
            self.cache.moves.restore.append(page)
            self.cache.host.release(host_page)
        reload.travelling = []
        if not reload.queued:
            self._reload = None

    def _prefetch_pages(self) -> None:
        if reload := self._reload:
            count = min(len(reload.queued), self._reload_batch)
            reload.travelling = [reload.queued.popleft() for _ in range(count)]
            self.cache.moves.prefetch = [host_page for _, host_page in reload.travelling]

    def _schedule_chunks(self, step: Step, budget: int) -> None:
        reload = self._reload
        if reload and reload.queued:
            return  # One batch comes back per step, so keep the steps short until the last.
        prefills = [run for run in self._running.values() if run.prefill_left]
        prefills = [run for run in prefills if not (reload and run is reload.run)]
        chunks = self._share_out(prefills, budget, budget)
        if chunks and step.decodes and (cost := self._cost):
            # Step down through the buckets until the decodes' wait is short enough. A prompt
            # always gets a page's worth, whatever that costs.
            width = self._decode_width
            decodes = [(run.length - width, width) for run in step.decodes]
            for size in reversed(cost.bucket_tokens):
                room = size - len(decodes) * width
                spans = decodes + [(run.length, count) for run, count in chunks]
                if room < PAGE_SIZE or cost.step_ms(spans) <= MAX_STEP_MS:
                    break
                chunks = self._share_out(prefills, budget, min(room, budget))
        for run, count in chunks:
            self._schedule_chunk(step, run, count)

    def _share_out(
        self, prefills: list[RunningRequest], budget: int, room: int
    ) -> list[tuple[RunningRequest, int]]:
        """Gives `room` of the budget's tokens to the prefills, the short ones first."""
        short = [run for run in prefills if run.prefill_left <= budget // 2]
        long = [run for run in prefills if run.prefill_left > budget // 2]
        # Admission holds short prefills to half of the budget, which may be all of a smaller room.
        reserved = min(room // 2, sum(map(self._largest_chunk, long))) if room < budget else 0
        chunks = []
        for runs, kept in ((short, reserved), (long, 0)):
            for run in runs:
                if count := min(self._largest_chunk(run), room - kept):
                    chunks.append((run, count))
                    room -= count
        return chunks

    def _largest_chunk(self, run: RunningRequest) -> int:
        threshold = self._long_prefill_token_threshold
        is_alone = len(self._running) + len(self._waiting) == 1
        return min(run.prefill_left, threshold) if threshold and not is_alone else run.prefill_left

    def _schedule_chunk(self, step: Step, run: RunningRequest, count: int) -> None:
        request, tokens = run.request, run.request.tokens
        if not run.num_written:
            step.admissions.append(
                Admission(
                    slot=run.slot,
                    params=request.params,
                    token_ids=tokens.between(0, len(tokens)),
                    prompt_length=len(tokens.prompt),
                    stop_token_ids=request.held_back_ids,
                    vocab_limit=self._vocab_limit,
                )
            )
        start, end = run.length, run.length + count
        is_last = end == run.prefill_end
        self._grow(step, run, self._pages_for(end + self._sizes.lookahead * is_last))
        chunk = Chunk(
            slot=run.slot,
            start=start,
            token_ids=tokens.between(start, end),
            next_token=None if is_last else int(tokens.between(end, end + 1)[0]),
            prompt_logprobs=request.params.prompt_logprobs if request.scores_prompt else None,
        )
        step.chunks.append((run, chunk))
        run.length = end
        run.num_unread += is_last
        # Whoever finds these pages runs in a later step, so there is no need to wait for this one.
        self._publish(run, end)

    def _commit_decode(self, run: RunningRequest, result: StepResult) -> Delta:
        sampled = result.sampled[run.slot]
        run.length -= self._decode_width - len(sampled.token_ids)
        start = len(run.request.tokens) - 1
        if run.slot in result.routed_experts:
            self._routes.write(run.pages, start, result.routed_experts[run.slot])
        if run.slot in result.aux_hidden_states:
            run.request.add_aux_states(start, result.aux_hidden_states[run.slot])
        if self._sizes.num_speculative_tokens and sampled.finite:
            self._counters.num_drafts += 1
            for position in range(len(sampled.token_ids) - 1):
                self._counters.accepted_per_position[position] += 1
        return self._accept(run, sampled)

    def _commit_chunk(self, run: RunningRequest, chunk: Chunk, result: StepResult) -> Delta | None:
        if run.slot in result.aux_hidden_states:
            run.request.add_aux_states(chunk.start, result.aux_hidden_states[run.slot])
        if scores := result.prompt_scores.get(run.slot):
            if np.isnan(scores.logprobs).any():
                return self._fail_on_nan(run)
            run.request.add_prompt_scores(chunk.start, scores)
        return self._accept(run, result.sampled[run.slot]) if chunk.next_token is None else None

    def _accept(self, run: RunningRequest, sampled: Sampled) -> Delta:
        if not sampled.finite:
            return self._fail_on_nan(run)
        run.num_unread -= 1
        run.drafts = sampled.drafts
        tokens = run.request.tokens
        delta = run.request.accept(sampled)
        self._counters.generation_tokens += len(delta.token_ids)
        tokens.extend_keys()
        self._publish(run, len(tokens) - 1)
        if delta.finish_reason:
            delta.routed_experts = self._routes.read(run.pages, run.request.num_computed)
            self._release(run)
        return delta

    def _fail_on_nan(self, run: RunningRequest) -> Delta:
        self._release(run)
        # Any of its pages may hold the NaN.
        self.cache.forget(run.request.tokens.keys)
        error = GlmError("the model's logits for this request held NaN or infinity")
        return run.request.cut_short("error", error)

    @property
    def _num_spare_pages(self) -> int:
        return self.cache.device.num_available - self._num_promised

    def _pages_for(self, num_positions: int) -> int:
        return -(-min(num_positions, self._sizes.max_model_len) // PAGE_SIZE)

    def _allocate(self, run: RunningRequest) -> int:
        if run.num_promised:
            run.num_promised -= 1
            self._num_promised -= 1
        return self.cache.allocate()

    def _grow(self, step: Step, run: RunningRequest, num_pages: int) -> None:
        while len(run.pages) < num_pages:
            run.pages.append(self._allocate(run))
        if run.num_written < len(run.pages):
            first, run.num_written = run.num_written, len(run.pages)
            step.page_writes.append(PageWrite(run.slot, first, run.pages[first:]))

    def _publish(self, run: RunningRequest, num_positions: int) -> None:
        keys = run.request.tokens.keys
        while run.num_published < min(num_positions // PAGE_SIZE, len(keys)):
            self.cache.device.publish(run.pages[run.num_published], keys[run.num_published])
            run.num_published += 1

    def _preempt(self, run: RunningRequest) -> None:
        self._release(run)
        self._waiting[run.request] = None
        self._waiting.move_to_end(run.request, last=False)
        self._counters.preemptions += 1

    def _release(self, run: RunningRequest) -> None:
        del self._running[run.request]
        self._free_slots.append(run.slot)
        self._num_promised -= run.num_promised
        self.cache.release(run.pages, run.request.tokens.keys)
        self._blocked = None
        if self._reload and self._reload.run is run:
            for _, host_page in reversed([*self._reload.travelling, *self._reload.queued]):
                self.cache.host.release(host_page)
            self._reload = None


def _is_being_computed(keys: list[bytes], index: int, prefills: list[RunningRequest]) -> bool:
    """Whether a prefill under way will publish page `index`, so that waiting beats computing it."""
    return index < len(keys) and any(
        run.num_published <= index and run.request.tokens.keys[index : index + 1] == [keys[index]]
        for run in prefills
    )
