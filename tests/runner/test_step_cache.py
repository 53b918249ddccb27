"""A stored step is used only for the very program that it was compiled from."""

import dataclasses

import jax
import numpy as np
import pytest

from glm_jax._src.core.plan import Admission, Chunk, PageWrite, StepPlan
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.runner import stage, step_cache
from tests.support.checkpoints import make_checkpoint
from tests.support.runners import lazy_runner

GREEDY = SamplingParams(temperature=0, top_p=1, min_p=0, repetition_penalty=1, logprobs=0)


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """The folder of entries, apart from those of other tests."""
    monkeypatch.setattr(step_cache, "_FOLDER", str(tmp_path / "steps"))
    return tmp_path / "steps"


def test_an_entry_spares_compiling_until_anything_changes_or_it_is_damaged(entries, monkeypatch):
    mesh, compiles = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("tp",)), []

    def times(factor):
        def compile():
            assert jax.config.jax_persistent_cache_min_compile_time_secs == np.inf, "stored twice"
            compiles.append(factor)
            return jax.jit(lambda x: x * factor).lower(np.float32(0)).compile()

        return step_cache.load_or_compile(factor, mesh, compile)(np.float32(2)).item()

    assert [times(13), times(13), times(15)] == [26, 26, 30] and compiles == [13, 15]
    for entry in entries.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert [times(13), times(13)] == [26, 26] and compiles == [13, 15, 13]
    with jax.default_matmul_precision("highest"):
        times(13)
    monkeypatch.setattr(step_cache, "_source_digest", lambda: "edited")
    times(13)
    assert compiles == [13, 15, 13, 13, 13]


def test_every_field_that_tells_programs_apart_is_in_the_key(tmp_path, monkeypatch):
    descriptions = []
    monkeypatch.setattr(stage, "_CACHES_STEPS", {jax.default_backend()})
    monkeypatch.setattr(stage, "StableProgram", lambda compiled: None)
    monkeypatch.setattr(stage, "load_or_compile", lambda *args: descriptions.append(repr(args[0])))
    with lazy_runner(make_checkpoint(tmp_path, num_hidden_layers=1)) as runner:
        (own,) = runner.stages
        program = runner.program(own, runner.buckets[0])
        executions = [
            dataclasses.replace(program.execution, **change)
            for change in ({"workspace": None}, {"fuse_finalize": False}, {"ranks": 2})
        ]
        others = [dataclasses.replace(program, execution=each) for each in executions]
        others += [
            dataclasses.replace(program, **{field.name: "other"})
            for field in dataclasses.fields(program)
            if field.name not in ("finish", "graphs")
        ]
        for each in [program, *others]:
            own.compiled_step(each)
    assert len(set(descriptions)) == len(others) + 1
    assert not any(" at 0x" in text for text in descriptions), "the next start would miss"


@pytest.mark.gpu
def test_a_stored_step_gives_the_same_result_without_tracing(entries, monkeypatch):
    def run():
        prompt = np.arange(10, 90)
        admissions = [Admission(0, GREEDY, prompt, len(prompt), (), 200)]
        plan = StepPlan(admissions, [PageWrite(0, 0, [1, 2])], chunks=[Chunk(0, 0, prompt, None)])
        with lazy_runner(None, dtype="bfloat16", max_num_batched_tokens=128) as runner:
            sampled = runner.launch(plan).result().sampled[0]
        return sampled.token_ids, sampled.scores.logprobs.tolist()

    first = run()
    monkeypatch.setattr(stage.Stage, "trace_step", lambda *_: pytest.fail("traced again"))
    assert run() == first
