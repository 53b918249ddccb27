"""A runner with no model, which checks on every step that the cache holds what it should.

A row holds a digest of the tokens up to it and, with drafting, the token after it, as an MTP row
does. The next token is a function of the digest, so `solo` can say what any prompt must yield.
"""

import dataclasses

import numpy as np

from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.core.plan import Sampled, Scores, StepResult

VOCAB = 200
_JUNK = -7


def digests(token_ids):
    weights = np.arange(1, len(token_ids) + 1) ** 2
    return np.cumsum((np.asarray(token_ids, np.int64) + 1) * weights)


def next_token(token_ids):
    return hash((int(digests(token_ids)[-1]),)) % VOCAB


def solo(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def score_of(position):
    return -float(position)


def _scores(first_position, count):
    values = np.array([score_of(first_position + i) for i in range(count)])
    top_ids = np.tile(np.arange(20), (count, 1))
    return Scores(values, top_ids, np.tile(values[:, None], 20), np.ones(count))


class FakeOffload:
    def __init__(self, num_pages, batch_pages):
        self.num_pages, self.batch_pages = num_pages, batch_pages
        self.host = np.full((num_pages, PAGE_SIZE, 2), _JUNK)
        self.staged = self.host[:0]


@dataclasses.dataclass
class Pending:
    value: StepResult
    on_read: object

    def result(self):
        self.on_read()
        return self.value


class FakeRunner:
    """`accept(position)` gives the drafts accepted. Tokens in `poison` make logits NaN."""

    def __init__(self, sizes, *, host_pages=0, batch_pages=2, accept=None, script=None, poison=()):
        self.sizes = sizes
        self.buckets = ()
        self.offload = FakeOffload(host_pages, batch_pages) if host_pages else None
        self.cache = np.full((sizes.num_pages, PAGE_SIZE, 2), _JUNK)
        self.tables, self.tokens, self.lengths = {}, {}, {}
        self.accept = accept or (lambda position: hash((position,)) % 7)
        self.next_token = script or next_token
        self.poison = set(poison)
        self.events, self.admissions = [], []
        # Of the latest step: slot -> pages.
        self.written = {}

    def move_pages(self, moves):
        offload = self.offload
        assert len(moves.prefetch) <= offload.batch_pages
        offload.host[list(moves.stores)] = self.cache[list(moves.stores.values())]
        self.cache[list(moves.stores.values())] = _JUNK
        if moves.restore:
            assert len(moves.restore) == len(offload.staged)
            self.cache[moves.restore] = offload.staged
        if moves.prefetch:
            offload.staged = offload.host[moves.prefetch]

    def launch(self, plan):
        drafts = self.sizes.num_speculative_tokens
        slots = [*plan.decodes, *(chunk.slot for chunk in plan.chunks)]
        assert len(set(slots)) == len(slots) and max(slots) < self.sizes.max_num_seqs
        num_tokens = len(plan.decodes) * (1 + drafts) + sum(len(c.token_ids) for c in plan.chunks)
        assert 0 < num_tokens <= self.sizes.max_num_batched_tokens
        for admission in plan.admissions:
            self.admissions.append(admission)
            self.tables[admission.slot] = []
            self.tokens[admission.slot] = admission.token_ids.tolist()
        for slot, first, pages in plan.page_writes:
            assert first == len(self.tables[slot])
            self.tables[slot] += pages

        result, self.written = StepResult({}, {}, {}), {}
        for slot in plan.decodes:
            start = self.lengths[slot]
            count = 1 + min(self.accept(start), drafts)
            self._run(slot, start, count, start + self.sizes.lookahead, result)
        for chunk in plan.chunks:
            end = chunk.start + len(chunk.token_ids)
            known = self.tokens[chunk.slot]
            assert chunk.token_ids.tolist() == known[chunk.start : end]
            assert chunk.next_token == (known[end] if end < len(known) else None)
            is_last = chunk.next_token is None
            written_end = end + self.sizes.lookahead * is_last
            self._run(chunk.slot, chunk.start, int(is_last), written_end, result, end)
            if chunk.prompt_logprobs is not None:
                count = len(chunk.token_ids) - is_last
                result.prompt_scores[chunk.slot] = _scores(chunk.start + 1, count)
        number = len(self.events)
        self.events.append(("launch", number))
        return Pending(result, lambda: self.events.append(("read", number)))

    def _run(self, slot, start, count, written_end, result, end=None):
        tokens, limit = self.tokens[slot], self.sizes.max_model_len
        for _ in range(count):
            tokens.append(self.next_token(tokens))
        end = self.lengths[slot] = end or start + count
        if count:
            sound = not self.poison.intersection(tokens)
            scores = _scores(len(tokens) - count, count)
            result.sampled[slot] = Sampled(tokens[-count:], scores, sound)
        result.aux_hidden_states[slot] = np.arange(start, end)
        result.routed_experts[slot] = digests(tokens[:end])[start : min(end, limit)]

        following = tokens[1 : end + 1] if self.sizes.num_speculative_tokens else [0] * end
        rows = np.full((max(written_end, end), 2), _JUNK)
        rows[:end] = np.column_stack([digests(tokens[:end]), following])
        positions = np.arange(min(len(rows), limit))
        pages, offsets = np.array(self.tables[slot])[positions // PAGE_SIZE], positions % PAGE_SIZE
        start = min(start, limit)
        np.testing.assert_equal(self.cache[pages[:start], offsets[:start]], rows[:start])
        self.cache[pages[start:], offsets[start:]] = rows[start : len(positions)]
        self.written[slot] = set(pages[start:].tolist())
