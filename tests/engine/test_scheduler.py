"""The scheduler against a fake runner that checks every row that a step reads."""

import collections
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from glm_jax._src.core.plan import Sizes
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.request import Request
from glm_jax._src.engine.scheduler import Scheduler
from glm_jax._src.engine.step_cost import StepCost
from glm_jax._src.engine.tokens import Tokens
from tests.support.fake_runner import VOCAB, FakeRunner, score_of, solo


class Rig:
    """The engine's loop, a step at a time."""

    def __init__(self, *, limit=512, slots=4, budget=64, drafts=3, pages=16, chunking=(), **runner):
        self.sizes = Sizes(limit, slots, budget, drafts, pages)
        self.runner = FakeRunner(self.sizes, **runner)
        self.scheduler = Scheduler(
            self.sizes,
            vocab_limit=VOCAB,
            num_host_pages=runner.get("host_pages", 0),
            reload_batch=runner.get("batch_pages", 2),
            **dict(chunking),
        )
        self.deltas = collections.defaultdict(list)
        self.unread = None

    def add(self, prompt, max_tokens=1, *, aux=False, **params):
        tokens = Tokens(np.array(prompt, np.int32), drafting=self.sizes.num_speculative_tokens > 0)
        max_tokens = min(max_tokens, self.sizes.max_model_len - len(prompt))
        params = SamplingParams(max_tokens=max_tokens, **params)
        request = Request(tokens, params, wants_aux_states=aux)
        self.scheduler.add(request)
        return request

    def step(self):
        had_requests, step = self.scheduler.has_requests, self.scheduler.schedule()
        if step.moves:
            self.runner.move_pages(step.moves)
        plan = step.plan()
        assert plan or step.moves or self.unread or not had_requests, "the engine would spin"
        launched = plan and (step, self.runner.launch(plan))
        if plan:
            for page in set().union(*self.runner.written.values()):
                assert self.scheduler.cache.device.holders(page) == 1, "a shared page was written"
            assert sum(map(len, self.runner.written.values())) == len(
                set().union(*self.runner.written.values())
            )
        if self.unread:
            for request, delta in self.scheduler.commit(self.unread[0], self.unread[1].result()):
                self.deltas[request].append(delta)
        self.unread = launched
        return step

    def finish(self):
        for _ in range(20_000):
            if not self.scheduler.has_requests and not self.unread:
                break
            self.step()
        stats, host = self.scheduler.stats(), self.scheduler.cache.host
        assert (stats.num_running, stats.num_waiting, stats.pages_used) == (0, 0, 0)
        assert not any(map(host.holders, range(host.size)))
        return stats

    def run(self, prompt, max_tokens=1, **params):
        request = self.add(prompt, max_tokens, **params)
        self.finish()
        return request

    def tokens(self, request):
        return [token for delta in self.deltas[request] for token in delta.token_ids]


def text(length, seed=0):
    return np.random.default_rng(seed).integers(0, VOCAB, length).tolist()


rigs = st.fixed_dictionaries(
    {
        "limit": st.sampled_from([256, 300, 320]),
        "slots": st.integers(1, 5),
        "budget": st.sampled_from([24, 64, 100, 512]),
        "drafts": st.sampled_from([0, 1, 3, 5]),
        "pages": st.integers(5, 9),
        "host_pages": st.sampled_from([0, 1, 4, 30]),
        "batch_pages": st.integers(1, 3),
        "chunking": st.fixed_dictionaries(
            {
                "cost": st.sampled_from([None, StepCost(0, 1, 0.005, (80, 100, 200, 512))]),
                "long_prefill_token_threshold": st.sampled_from([0, 0, 7, 64]),
            }
        ),
    }
)
near_page_edges = st.sampled_from([1, 50, 63, 64, 65, 120, 128, 129, 192, 193, 250])
arrivals = st.fixed_dictionaries(
    {
        "family": st.integers(0, 3),
        "shared": near_page_edges,
        "own": st.integers(0, 5),
        "max_tokens": st.sampled_from([1, 2, 20, 80]),
        "stops": st.booleans(),
        "wants": st.sampled_from([None, None, None, "scores", "states"]),
        "steps_until_next": st.sampled_from([0, 0, 1, 3, 30]),
        "abort_after": st.none() | st.none() | st.integers(0, 8),
    }
)


@given(rigs, st.lists(arrivals, min_size=4, max_size=14))
@settings(
    max_examples=120, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
def test_any_traffic_ends_with_solo_results_and_no_page_held(options, traffic):
    rig, requests, aborts, now = Rig(**options), {}, collections.defaultdict(list), 0
    for number, arrival in enumerate(traffic):
        prompt = text(arrival["shared"], arrival["family"]) + text(arrival["own"], 10 + number)
        request = rig.add(
            prompt,
            arrival["max_tokens"],
            stop_token_ids=range(4 * arrival["stops"]),
            logprobs=0,
            prompt_logprobs=0 if arrival["wants"] == "scores" else None,
            aux=arrival["wants"] == "states",
        )
        requests[request] = arrival
        if arrival["abort_after"] is not None:
            aborts[now + arrival["abort_after"]].append(request)
        for _ in range(arrival["steps_until_next"]):
            for aborted in aborts.pop(now, ()):
                rig.scheduler.remove(aborted)
            rig.step()
            now += 1
    rig.finish()

    for request, arrival in requests.items():
        prompt, got, deltas = request.tokens.prompt, rig.tokens(request), rig.deltas[request]
        expected = solo(prompt, request.max_tokens)
        stops = [i for i, token in enumerate(expected) if token in request.params.stop_token_ids]
        expected = expected[: stops[0] + 1] if stops else expected
        if arrival["abort_after"] is not None and got != expected:
            assert got == expected[: len(got)]
            continue
        assert got == expected
        reasons = [delta.finish_reason for delta in deltas]
        assert reasons == [None] * (len(deltas) - 1) + ["stop" if stops else "length"]
        scores = [score_of(position) for position in range(len(prompt) + len(got))]
        assert [e.logprob for delta in deltas for e in delta.logprobs] == scores[len(prompt) :]
        if arrival["wants"] == "scores":
            assert [e.logprob for e in deltas[0].prompt_logprobs[1:]] == scores[1 : len(prompt)]
        if arrival["wants"] == "states":
            assert deltas[-1].aux_hidden_states.tolist() == list(range(len(scores) - 1))


def test_a_full_cache_preempts_the_youngest():
    rig = Rig(limit=256, pages=4)
    old, young = rig.add(text(100, 1), 150), rig.add(text(100, 2), 150)
    assert rig.finish().preemptions > 0
    assert [a.token_ids[0] for a in rig.runner.admissions].count(old.tokens.prompt[0]) == 1
    assert rig.tokens(young) == solo(text(100, 2), 150)


def test_the_next_turn_finds_the_pages_of_the_reply_too():
    rig = Rig()
    first = rig.run(text(100), 100)
    assert rig.run(text(100) + rig.tokens(first) + text(30, 1)).num_cached_tokens == 192


@pytest.mark.parametrize(("drafts", "cached"), [(0, 128), (3, 64)])
def test_an_mtp_row_made_for_another_following_token_is_not_reused(drafts, cached):
    rig = Rig(drafts=drafts)
    rig.run(text(128) + [1, 1])
    assert rig.run(text(128) + [2, 2]).num_cached_tokens == cached


def test_a_page_is_not_cached_before_its_last_token_has_run():
    rig = Rig(drafts=0)
    first = rig.run(text(60), 4)
    assert rig.run(text(60) + rig.tokens(first) + [1]).num_cached_tokens == 0


def test_tokens_after_a_stop_are_not_cached():
    rig = Rig(accept=lambda position: 3)
    prompt = text(61)
    reply = solo(prompt, 5)
    stopped = rig.run(prompt, 9, stop_token_ids=[reply[2]])
    assert rig.tokens(stopped) == reply[:3]
    assert rig.scheduler.stats().generation_tokens == 3
    assert rig.run(prompt + reply + [0]).num_cached_tokens == 0


def test_evicted_pages_come_back_from_the_host():
    rig = Rig(pages=8, host_pages=20)
    rig.run(text(450))
    rig.run(text(380, 1))
    assert rig.run(text(450)).num_cached_tokens == 448
    stats = rig.scheduler.stats()
    assert (stats.prefix_cache_hits, stats.host_cache_hits) == (64, 384)


def test_what_a_reload_evicts_does_not_overwrite_its_pages_on_a_full_host():
    rig = Rig(pages=8, host_pages=7)
    rig.run(text(450))
    rig.run(text(500, 1))
    request = rig.run(text(450), 5)
    assert (request.num_cached_tokens, rig.tokens(request)) == (448, solo(text(450), 5))


@pytest.mark.parametrize("steps", range(1, 6))
def test_an_abort_in_the_middle_of_a_reload_holds_nothing(steps):
    rig = Rig(pages=8, host_pages=20)
    rig.run(text(450))
    rig.run(text(500, 1))
    request = rig.add(text(450), 9)
    for _ in range(steps):
        rig.step()
    rig.scheduler.remove(request)
    rig.finish()
    assert rig.run(text(450)).num_cached_tokens == 448


def test_decodes_go_on_while_pages_come_back():
    rig = Rig(pages=10, host_pages=30)
    rig.run(text(450))
    rig.run(text(500, 1))
    rig.add(text(5, 2), 50)
    rig.step()
    rig.add(text(450))
    steps = [rig.step() for _ in range(4)]
    assert sum(bool(step.moves.prefetch) for step in steps) > 1
    assert all(step.decodes for step in steps)


def test_a_long_prompt_stalls_neither_a_decode_nor_a_short_prompt():
    rig = Rig(limit=1024, pages=40)
    decoding = rig.add(text(5), 200)
    rig.step()
    long, short = rig.add(text(1000, 1)), rig.add(text(20, 2))
    for _ in range(6):
        step = rig.step()
        assert step.decodes[0].request is decoding
        assert long in [run.request for run, _ in step.chunks]
    assert rig.tokens(short) and not rig.tokens(long)


def test_equal_prompts_that_arrive_together_are_computed_once():
    rig = Rig(budget=512, pages=32)
    requests = [rig.add(text(200), 3) for _ in range(3)]
    rig.finish()
    assert [request.num_cached_tokens for request in requests] == [0, 192, 192]


def test_a_request_that_does_not_fit_is_not_looked_up_on_every_step(monkeypatch):
    rig, lookups = Rig(pages=8, budget=512), []
    rig.add(text(300), 100)
    rig.step()
    match = rig.scheduler.cache.match
    monkeypatch.setattr(rig.scheduler.cache, "match", lambda keys: lookups.append(1) or match(keys))
    rig.add(text(400, 1))
    rig.finish()
    assert len(lookups) == 2


def test_pages_that_led_to_nan_are_not_found_again():
    rig = Rig(poison=[VOCAB + 1])
    failed = rig.run(text(100) + [VOCAB + 1] + text(100))
    assert [delta.finish_reason for delta in rig.deltas[failed]] == ["error"]
    assert rig.scheduler.cache.device.num_keyed == 0


def test_the_scheduler_does_not_import_jax():
    code = "import sys, glm_jax._src.engine.scheduler; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
