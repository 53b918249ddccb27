"""Counts what the lowered step really calls."""

import collections
import re

import numpy as np
import pytest

from glm_jax._src.core.errors import KernelUnavailableError, RankError
from glm_jax._src.core.plan import StepPlan
from glm_jax._src.ops.comm import workspace
from glm_jax._src.ops.comm.allreduce_norm import TARGET
from glm_jax._src.step.batch import Bucket
from tests.support.checkpoints import make_checkpoint
from tests.support.runners import lazy_runner

LAYERS, MOE_LAYERS, TOP_K, HIDDEN = 4, 3, 3, 128
# Two a layer, and one for the final norm.
EXCHANGES = 2 * LAYERS + 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), mtp=True, num_experts_per_tok=TOP_K)


@pytest.fixture(scope="module")
def runner(folder):
    options = {"tensor_parallel_size": 4, "num_speculative_tokens": 0}
    with lazy_runner(folder, **options, max_num_batched_tokens=256) as runner:
        yield runner


def count_calls(runner, stage=0, bucket=None):
    """Follows calls between the program's functions, since layers of one kind share theirs."""
    stage, bucket = runner.stages[stage], bucket or runner.buckets[0]
    text = stage.trace_step(runner.program(stage, bucket)).lower().as_text()
    bodies = dict(re.findall(r"func\.func \w+ @(\w+)(.*?)(?=func\.func|\Z)", text, re.DOTALL))
    patterns = {
        "exchanges": f"@{TARGET}",
        "deferred": "unfinalized = true",
        # Only a finalize sums over a token's top-k rows.
        "finalizes": rf"stablehlo\.reduce.*\(tensor<\d+x{TOP_K}x{HIDDEN}xf32>",
        "all_reduces": "stablehlo.all_reduce",
        "all_gathers": "stablehlo.all_gather",
        "reduce_scatters": "stablehlo.reduce_scatter",
    }

    def count(body):
        own = collections.Counter({name: len(re.findall(p, body)) for name, p in patterns.items()})
        return sum((count(bodies[name]) for name in re.findall(r"[. ]call @(\w+)", body)), +own)

    return count(bodies["main"])


def test_a_fused_step_has_no_finalize_and_no_collective_of_xlas(runner):
    runner.reconfigure(moe_finalize="fused", disable_custom_all_reduce=False)
    for bucket in (runner.buckets[0], Bucket(1, 128)):
        assert count_calls(runner, bucket=bucket) == {
            "exchanges": EXCHANGES,
            "deferred": MOE_LAYERS,
        }


def test_no_layer_defers_above_the_bound(runner):
    runner.reconfigure(moe_finalize="fused", disable_custom_all_reduce=False)
    calls = count_calls(runner, bucket=Bucket(1, 129))
    del calls["all_gathers"]
    assert calls == {"reduce_scatters": EXCHANGES, "finalizes": MOE_LAYERS}


def test_unfused_finalizes_first_and_uses_the_same_exchange(runner):
    runner.reconfigure(moe_finalize="unfused", disable_custom_all_reduce=False)
    assert count_calls(runner) == {"exchanges": EXCHANGES, "finalizes": MOE_LAYERS}


def test_without_a_workspace_xla_does_it_all(runner):
    runner.reconfigure(moe_finalize="auto", disable_custom_all_reduce=True)
    calls = count_calls(runner)
    assert calls == {"all_reduces": EXCHANGES, "finalizes": MOE_LAYERS, "all_gathers": 1}


def test_each_draft_defers_into_the_final_norm_of_the_mtp_layer(folder):
    with lazy_runner(folder, num_speculative_tokens=2) as runner:
        assert count_calls(runner) == {"exchanges": EXCHANGES + 2 * 4, "deferred": MOE_LAYERS + 2}


def test_layers_that_end_a_stage_or_feed_an_auxiliary_state_do_not_defer(folder):
    options = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "num_speculative_tokens": 0}
    with lazy_runner(folder, **options) as runner:
        assert count_calls(runner, 0) == {"exchanges": 4, "finalizes": 1}
        assert count_calls(runner, 1) == {"exchanges": 5, "deferred": 2}
        runner.reconfigure(aux_hidden_state_layers=(3,))
        assert count_calls(runner, 1) == {"exchanges": 5, "deferred": 1, "finalizes": 1}


def test_fused_fails_at_start_where_auto_falls_back(folder, monkeypatch):
    monkeypatch.setattr(workspace, "_MAX_HIDDEN", 64)
    with lazy_runner(folder, num_speculative_tokens=0) as runner:
        assert "exchanges" not in count_calls(runner)
    refusal = pytest.raises(KernelUnavailableError, match="--moe-finalize fused cannot run")
    with refusal, lazy_runner(folder, moe_finalize="fused"):
        pass


def test_the_step_updates_the_cache_in_place_and_dispatches_without_python(runner):
    runner.reconfigure(moe_finalize="fused", disable_custom_all_reduce=False)
    (stage,) = runner.stages
    program = runner.program(stage, runner.buckets[0])
    assert (
        stage.compiled_step(program).compiled.memory_analysis().alias_size_in_bytes
        >= runner.budget.cache
    )
    # Any effect would send each launch through Python, which takes longer than a step on a GPU.
    assert not stage.trace_step(program).jaxpr.effects


def test_no_result_comes_from_a_step_in_which_a_rank_ran_ahead(runner, monkeypatch):
    runner.reconfigure(moe_finalize="fused", disable_custom_all_reduce=False)
    assert runner.launch(StepPlan()).result().sampled == {}
    queue = runner.stages[0]._queues[2]
    put = queue.put
    monkeypatch.setattr(queue, "put", lambda packed: put(np.append(packed[:-1], packed[-1] + 1)))
    with pytest.raises(RankError, match=r"^rank 2 fell out of step"):
        runner.launch(StepPlan()).result()
