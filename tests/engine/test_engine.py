"""The engine's thread and `LLM`, on a fake runner."""

import json
import logging
import queue
import threading

import numpy as np
import pytest

from glm_jax import LLM, SamplingParams
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import (
    CheckpointError,
    ConfigError,
    ContextLengthError,
    EngineError,
    RankError,
    RequestError,
)
from glm_jax._src.core.plan import Sizes
from glm_jax._src.distributed import RankGroup
from glm_jax._src.engine.engine import Engine
from glm_jax._src.text.tokenizer import Tokenizer
from tests.support import tiny_tokenizer
from tests.support.checkpoints import make_checkpoint
from tests.support.fake_runner import FakeRunner, score_of, solo

SIZES = Sizes(256, 2, 64, 3, 8)
WAIT = 60


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture
def start(folder):
    engines = []

    def start(model=folder, *, step_timeout=300, config=None, **runner):
        ranks = RankGroup(FakeRunner(SIZES, **runner))
        config = EngineConfig(model=str(model), **(config or {}))
        engines.append(Engine(config, ranks, step_timeout=step_timeout))
        return LLM._from_engine(engines[-1])

    yield start
    for engine in engines:
        engine.close()


def copy_of(folder, tmp_path, *names):
    for name in ("config.json", *names):
        (tmp_path / name).write_bytes((folder / name).read_bytes())
    return tmp_path


def reply(llm, prompt, **params):
    return llm.generate(prompt, SamplingParams(**params))[0].outputs[0]


def scripted(prompt, tokens):
    """A runner that follows `prompt` with `tokens`, and accepts every draft."""
    return {"script": lambda seen: (tokens * 99)[len(seen) - len(prompt)], "accept": lambda _: 3}


def last_delta(deltas):
    while not (delta := deltas.get(timeout=WAIT)).finish_reason:
        pass
    return delta


def hold_steps(llm):
    """Makes reading a step block until the returned event is set."""
    runner, release, held = llm._engine.ranks.runner, threading.Event(), threading.Event()
    launch = runner.launch

    def held_launch(plan):
        pending = launch(plan)
        pending.on_read = lambda: (held.set(), release.wait(WAIT))
        return pending

    runner.launch = held_launch
    return held, release


def test_a_step_is_launched_before_the_one_before_it_is_read(start):
    llm = start(accept=lambda _: 0)
    reply(llm, [1, 2], max_tokens=3)
    kinds = [kind for kind, _ in llm._engine.ranks.runner.events]
    assert kinds == ["launch", "launch", "read", "launch", "read", "read"]


@pytest.mark.parametrize("eos", tiny_tokenizer.EOS_IDS)
@pytest.mark.parametrize("slot", range(4))
def test_nothing_leaks_past_an_end_of_text_inside_an_accepted_run(start, folder, eos, slot):
    letters = Tokenizer(folder).encode("abcdefgh")
    kept = letters[: 1 + slot]
    llm = start(**scripted([1], kept + [eos] + letters))
    # The budget ends on the same token as the stop, which must win.
    for max_tokens in (len(kept) + 1, 20):
        output = reply(llm, [1], max_tokens=max_tokens, logprobs=0)
        assert (output.text, output.finish_reason) == ("abcd"[: 1 + slot], "stop")
        assert output.token_ids == kept + [eos]
        assert len(output.logprobs) == len(output.token_ids)
    assert llm.stats().generation_tokens == 2 * (len(kept) + 1)
    assert reply(llm, [1], max_tokens=9, ignore_eos=True).finish_reason == "length"


@pytest.mark.parametrize("slot", range(4))
def test_nothing_leaks_past_a_stop_string_inside_an_accepted_run(start, folder, slot):
    text = "abcdefgh"
    llm = start(**scripted([1], Tokenizer(folder).encode(text)))
    stop = text[slot : slot + 2]
    for max_tokens in (slot + 2, 20):
        output = reply(llm, [1], max_tokens=max_tokens, stop=stop)
        assert (output.text, output.finish_reason, output.stop_reason) == (
            text[:slot],
            "stop",
            stop,
        )
        assert len(output.token_ids) == slot + 2
    assert reply(llm, [1], stop=stop, include_stop_str_in_output=True).text == text[: slot + 2]


def test_text_held_for_a_stop_string_is_sent_at_the_end(start, folder):
    llm = start(**scripted([1], Tokenizer(folder).encode("abc")))
    assert reply(llm, [1], max_tokens=3, stop="bcx").text == "abc"


def test_nan_logits_fail_only_their_request(start):
    llm = start(poison=[250])
    bad, good = llm.generate([[1, 250], [1, 2]], SamplingParams(max_tokens=9), use_tqdm=False)
    assert (bad.outputs[0].finish_reason, bad.outputs[0].token_ids) == ("error", [])
    assert "NaN" in str(bad.error)
    assert good.outputs[0].token_ids == solo([1, 2], 9)
    assert llm._engine.failure is None


@pytest.mark.parametrize("fault", ["stuck step", "dead rank"])
def test_a_fault_fails_every_request_while_the_step_is_still_stuck(start, fault):
    llm = start(step_timeout=0.5 if fault == "stuck step" else 300)
    engine, deltas = llm._engine, [queue.Queue() for _ in range(3)]
    held, release = hold_steps(llm)
    for own in deltas:
        engine.submit([1, 2], SamplingParams(), own.put)
    assert held.wait(WAIT)
    if fault == "dead rank":

        def check():
            raise RankError("rank 2 died")

        engine.ranks.check = check
    for own in deltas:
        assert last_delta(own).error is engine.failure
    assert ("did not end" if fault == "stuck step" else "rank 2 died") in str(engine.failure)
    with pytest.raises(EngineError, match="has failed"):
        llm.generate([1])
    engine.close()
    release.set()
    assert all(own.empty() for own in deltas)


def test_an_idle_engine_is_not_taken_for_stuck(start):
    llm = start(step_timeout=0.5)
    llm._engine.between_steps(lambda: None)
    threading.Event().wait(0.8)
    assert llm._engine.failure is None


def test_an_exception_in_a_step_reaches_the_caller(start):
    llm = start(script=lambda _: 1 / 0)
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        llm.generate([1])


def test_an_abort_frees_the_pages_and_ends_the_request_once(start):
    llm, deltas = start(), queue.Queue()
    held, release = hold_steps(llm)
    handle = llm._engine.submit([1] * 200, SamplingParams(), deltas.put)
    assert held.wait(WAIT) and llm.stats().pages_used
    handle.abort()
    handle.abort()
    release.set()
    assert last_delta(deltas).finish_reason == "abort"
    assert llm._engine.between_steps(llm.stats).pages_used == 0
    assert deltas.empty()


def test_a_callback_that_raises_harms_no_other_request(start):
    llm = start()
    llm._engine.submit([1], SamplingParams(), lambda delta: 1 / 0)
    assert reply(llm, [2], max_tokens=30).token_ids == solo([2], 30)
    assert llm._engine.between_steps(llm.stats).num_running == 0


def test_closing_ends_open_requests(start):
    llm, deltas = start(), queue.Queue()
    held, release = hold_steps(llm)
    llm._engine.submit([1], SamplingParams(), lambda delta: (deltas.put(delta), release.set()))
    assert held.wait(WAIT)
    llm.close()
    assert last_delta(deltas).finish_reason == "abort"
    with pytest.raises(EngineError, match="closed"):
        llm.generate([1])


def test_a_stream_joins_to_the_whole_reply_and_aborts_when_dropped(start):
    llm, params = start(), SamplingParams(max_tokens=40)
    deltas = list(llm.stream("hello", params))
    assert len(deltas) > 1
    assert "".join(delta.text for delta in deltas) == reply(llm, "hello", max_tokens=40).text

    runner = llm._engine.ranks.runner
    launch = runner.launch
    runner.launch = lambda plan: (threading.Event().wait(0.05), launch(plan))[1]
    next(llm.stream("hello"))
    stats = llm._engine.between_steps(llm.stats)
    assert stats.num_running == 0 and stats.generation_tokens < 200


def test_results_have_vllms_shape(start):
    params = SamplingParams(max_tokens=2, logprobs=2, prompt_logprobs=0)
    (result,) = start().generate({"prompt_token_ids": [40, 41, 42]}, params)
    output = result.outputs[0]
    assert result.prompt_logprobs[0] is None
    assert result.prompt_logprobs[2][42].logprob == score_of(2)
    assert list(output.logprobs[1]) == [output.token_ids[1], 0, 1]
    assert output.logprobs[1][1].rank == 2
    assert output.cumulative_logprob == score_of(3) + score_of(4)


def test_prompts_may_be_arrays_and_batches_show_progress(start, capsys):
    llm, params = start(), SamplingParams(max_tokens=2)
    results = llm.generate(np.array([[1, 2], [3, 4], [5, 6]]), params)
    assert [r.outputs[0].token_ids for r in results] == [solo([n, n + 1], 2) for n in (1, 3, 5)]
    assert "3/3" in capsys.readouterr().err
    assert llm.generate(np.array([3, 4]), params)[0].prompt_token_ids == [3, 4]
    assert llm.generate([]) == []


def test_chat_goes_through_the_template(start):
    llm, turn = start(), [{"role": "user", "content": "Hi"}]
    results = llm.chat([turn, turn], SamplingParams(max_tokens=1), use_tqdm=False)
    assert len(results) == 2
    assert "<|user|>Hi" in llm.get_tokenizer().decode(results[0].prompt_token_ids)


@pytest.mark.parametrize(
    ("prompt", "params", "words"),
    [
        ([], {}, "empty"),
        ([1, 320], {}, "320 in the prompt"),
        ([-1], {}, "-1 in the prompt"),
        ([1, 2**70], {}, str(2**70)),
        ([1, 2.5], {}, "2.5"),
        ([1, True], {}, "True"),
        ([1, [2]], {}, r"\[2\]"),
        (None, {}, "list of token ids"),
        ([1], {"logit_bias": {999: 1}}, "999 in logit_bias"),
        ([1], {"stop_token_ids": [999]}, "999 in stop_token_ids"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_runs(start, prompt, params, words):
    llm = start()
    with pytest.raises(RequestError, match=f"prompt 1: .*{words}"):
        llm.generate([[1], prompt], [SamplingParams(), SamplingParams(**params)])
    assert not llm._engine.ranks.runner.events


def test_max_tokens_is_a_ceiling_and_a_full_prompt_is_refused(start):
    llm = start()
    output = reply(llm, [1] * 254, max_tokens=10**30)
    assert (len(output.token_ids), output.finish_reason) == (2, "length")
    with pytest.raises(ContextLengthError, match="maximum context length is 256"):
        llm.generate([1] * 256)


def test_defaults_come_from_the_generation_config(start, folder, tmp_path):
    model = copy_of(folder, tmp_path, "tokenizer.json")
    defaults = {"temperature": 0.6, "top_p": 0.95, "eos_token_id": solo([1], 3)[2]}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    llm = start(model)
    assert reply(llm, [1], top_p=0.5).token_ids == solo([1], 3)
    (admission,) = llm._engine.ranks.runner.admissions
    assert (admission.params.temperature, admission.params.top_p) == (0.6, 0.5)
    assert admission.vocab_limit == Tokenizer(folder).vocab_size < 320

    (model / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(CheckpointError, match=r"generation_config\.json: top_p"):
        start(model)


def test_token_ids_need_no_tokenizer(start, folder, tmp_path):
    llm = start(copy_of(folder, tmp_path))
    output = reply(llm, [1, 2], max_tokens=4)
    assert (output.token_ids, output.text) == (solo([1, 2], 4), "")
    with pytest.raises(RequestError, match=r"has no tokenizer\.json"):
        llm.generate("hello")


@pytest.mark.parametrize(("enabled", "cached"), [(True, 64), (False, 0)])
def test_prefix_caching_can_be_switched_off_or_reset(start, enabled, cached):
    llm, params = start(config={"enable_prefix_caching": enabled}), SamplingParams(max_tokens=1)
    assert [llm.generate([1] * 99, params)[0].num_cached_tokens for _ in range(2)] == [0, cached]
    llm.reset_prefix_cache()
    assert llm.generate([1] * 99, params)[0].num_cached_tokens == 0


def test_acceptance_is_counted_and_logged_by_position(start, caplog):
    llm = start(accept=lambda _: 2)
    reply(llm, [1], max_tokens=13)
    assert llm.stats().accepted_per_position == [4, 4, 0]
    with caplog.at_level(logging.INFO, "glm_jax"):
        llm.close()
    assert "acceptance length 3.00 (by draft position: 1.00, 1.00, 0.00)" in caplog.text


def test_an_unknown_option_is_named():
    with pytest.raises(ConfigError, match="no option enforce_eager"):
        LLM(enforce_eager=True)
