"""`doctor --weights` passes on the demo, and each check fails when its subject is broken."""

import dataclasses
import json

import numpy as np
import pytest

from glm_jax import LLM, GlmError
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.ops.attention.block import attention_block
from glm_jax._src.ops.comm.token_split import UNSPLIT
from glm_jax._src.ops.kernels import REFERENCE
from glm_jax._src.tools.doctor import doctor, exam, layer_checks, speed_checks
from glm_jax._src.tools.doctor.examiner import Examiner
from glm_jax._src.tools.doctor.findings import Status
from glm_jax._src.weights.resolve import DEMO_MODEL
from glm_jax._src.weights.shards import Checkpoint
from tests.support.checkpoints import make_checkpoint, make_prompt
from tests.support.runners import lazy_runner

SIZES = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "max_model_len": 640}


@pytest.fixture(autouse=True)
def short_exam(monkeypatch):
    """Twice the demo's `index_topk` needs the indexer too, and is all that a CPU has time for."""
    monkeypatch.setattr(exam, "_DENSE_TOKENS", 128)
    monkeypatch.setattr(exam, "_DEMO_MAX_TOKENS", 64)
    monkeypatch.setattr(exam, "SUMS", dict(list(exam.SUMS.items())[:1]))


def test_the_demo_passes_and_the_report_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "_MACHINE_CHECKS", (Examiner.memory,))
    path = tmp_path / "report.json"
    doctor.run(EngineConfig(**SIZES), processes=False, weights=True, json_path=path)
    report = json.loads(path.read_text())
    rows = {row["subject"]: row for row in report["rows"]}
    assert {rows[name]["status"] for name in ("questions", "recall", "tool call", "drafts")} == {
        "ok"
    }
    assert rows["drafts"]["figures"]["published"] == 2.99 < rows["drafts"]["figures"]["length"]
    assert report["error"] is None and report["settings"]["max_model_len"] == 640


@pytest.mark.slow
def test_each_answer_is_wrong_once_the_weights_behind_it_are():
    stored = Checkpoint(DEMO_MODEL)

    def negate(*endings):
        names = [name for name in stored.names_under("") if name.endswith(endings)]
        llm.update_weights({name: -stored.read(name) for name in names})

    with LLM(**SIZES, kv_cache_tokens=640) as llm:
        paper = exam.Exam(llm, ModelConfig.from_folder(DEMO_MODEL), 640)
        negate("shared_head.norm.weight")
        assert (paper.tool_call().status, paper.acceptance().status) == (Status.OK, Status.FAILED)
        negate("indexer.weights_proj.weight")
        assert paper.recall().status is Status.FAILED
        negate("model.norm.weight")
        assert paper.questions().status is paper.tool_call().status is Status.FAILED


def test_random_weights_are_not_examined():
    with pytest.raises(GlmError, match="--weights needs the whole model"):
        doctor.run(EngineConfig(load_format="dummy"), processes=False, weights=True)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    sizes = {"num_hidden_layers": 2, "indexer_types": ["full"] * 2}
    folder = make_checkpoint(tmp_path_factory.mktemp("model"), **sizes)
    with lazy_runner(folder, tensor_parallel_size=2, max_model_len=640) as runner:
        yield runner


def test_a_wrong_kernel_is_found_in_its_layer_and_no_other_is_blamed(runner, monkeypatch):
    def wrong_in_decode(x, *operands):
        routed, shared, ids = REFERENCE.moe_block(x, *operands)
        return routed, shared * (1.3 if len(x) == 4 else 1), ids

    def wrong_in_layer_0(x, weights, *operands):
        partial, *rest = attention_block(stages, x, weights, *operands, UNSPLIT)
        return (1.1 if weights.output.index == 0 else 1) * partial, *rest

    def worst_positions(queries, *operands):
        negated = queries._replace(head_weights=-queries.head_weights)
        return REFERENCE.attention.select(negated, *operands)

    stages = REFERENCE.attention._replace(select=worst_positions)
    chained = stages._replace(chain=wrong_in_layer_0, max_chained_tokens=4096)
    broken = dataclasses.replace(REFERENCE, attention=chained, moe_block=wrong_in_decode)
    monkeypatch.setattr(runner, "kernels", broken)
    tokens = np.array(make_prompt(layer_checks.text_length(runner.model_config)), np.int32)
    finding = layer_checks.check_layers(runner, tokens)
    errors = finding.figures
    assert finding.status is Status.FAILED
    assert errors["attention, median row"] == pytest.approx([0.1, 0], abs=1e-3)
    assert errors["MLP, worst row"][0] < 1e-3 < 0.03 < errors["MLP, median row"][1]
    assert min(errors["positions missed by the indexer"]) > 0.5
    assert "10.0% in layer 0, and above the limit of 3% in 1 layer(s)" in finding.detail


def test_a_slow_host_and_a_slow_expert_kernel_each_get_a_warning(runner, monkeypatch):
    size, seconds = speed_checks._time_experts(runner.stages[0], 1)
    one_expert = 3 * 128 * 128 * 4
    assert seconds > 0 and (2 + 1) * one_expert < size < (8 + 1.1) * one_expert

    monkeypatch.setattr(speed_checks, "read_bandwidth", lambda _: 4e12)
    monkeypatch.setattr(runner, "compile", lambda _: None)
    monkeypatch.setattr(speed_checks.Workload, "time_forward", lambda *_: 8e-3)
    for launch, rate, status in [(1e-3, 3.4e12, Status.OK), (7e-3, 1e12, Status.WARNING)]:
        monkeypatch.setattr(speed_checks.Workload, "time_launch", lambda *_, given=launch: given)
        assert speed_checks._launch(runner, 1, note="").status is status
        assert speed_checks._experts(runner, int(rate), 1.0, note="").status is status
