"""A step takes few arguments, at addresses that never move, and copies no stack."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from glm_jax import LLM, SamplingParams
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.plan import Admission, Chunk, PageWrite, Sizes, StepPlan
from glm_jax._src.model.attention import Attention
from glm_jax._src.model.execution import Execution
from glm_jax._src.ops.kernels import REFERENCE
from glm_jax._src.runner.buckets import decode_bucket
from glm_jax._src.runner.budget import nbytes
from glm_jax._src.runner.layout import Layout
from glm_jax._src.runner.stage import Stage
from glm_jax._src.step.step import Program
from glm_jax._src.weights.description import layer_groups
from glm_jax._src.weights.store import read_unstacked
from tests.support.checkpoints import make_checkpoint, make_config
from tests.support.runners import lazy_runner

SCORED = SamplingParams(temperature=0, top_p=1, min_p=0, repetition_penalty=1, logprobs=2)


def addresses(runner):
    arrays = [
        (stage.weights, stage.cache, stage.cursor, stage.sampler, stage.page_table)
        + tuple(program.storage for program in stage._steps.values())
        for stage in runner.stages
    ]
    shards = (shard for array in jax.tree.leaves(arrays) for shard in array.addressable_shards)
    return [shard.data.unsafe_buffer_pointer() for shard in shards]


def test_no_argument_or_result_of_a_step_moves_while_its_results_stay_readable(tmp_path):
    folder, prompt = make_checkpoint(tmp_path, num_hidden_layers=2), np.arange(5)
    with lazy_runner(folder, pipeline_parallel_size=2) as runner:
        first = StepPlan(
            [Admission(0, SCORED, prompt, 5, (), 100)],
            [PageWrite(0, 0, [3])],
            chunks=[Chunk(0, 0, prompt, None)],
        )

        def decode(ahead):
            runner.launch(first).result()
            steps = (runner.launch(StepPlan(decodes=[0])) for _ in range(6))
            return [s.result().sampled[0].token_ids for s in (list(steps) if ahead else steps)]

        one_by_one = decode(ahead=False)
        before = addresses(runner)
        assert decode(ahead=True) == one_by_one
        assert addresses(runner) == before
    assert len({token for (token,) in one_by_one}) > 1


def test_a_deep_model_traces_each_kind_of_layer_once_and_copies_no_stack(tmp_path, monkeypatch):
    config = make_config(num_hidden_layers=10, n_routed_experts=64, rms_norm_eps=2e-5)
    config["num_nextn_predict_layers"] = 0
    (tmp_path / "config.json").write_text(json.dumps(config))
    traces, attend = [], Attention.__call__
    monkeypatch.setattr(
        Attention, "__call__", lambda *args, **kw: traces.append(1) or attend(*args, **kw)
    )
    layout = Layout.settle(EngineConfig(str(tmp_path), load_format="dummy", dtype="float32"))
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:1]), ("tp",))
    sizes, model = Sizes(512, 1, 64, layout.drafts, 1 << 14), layout.model
    stage = Stage(layout, layout.spans[0], sizes, mesh)
    execution = Execution("tp", 1, REFERENCE, None, False)
    compiled = stage.compiled_step(Program(decode_bucket(1, sizes), sizes, execution)).compiled

    # A layer's trace also depends on the kind of partial that the one before it leaves.
    kinds = set(zip(model.layer_has_indexer, model.layer_is_moe, (None, *model.layer_is_moe)))
    assert 0 < len(traces) <= len(kinds) < 8
    layer_weights = nbytes(stage.store.shapes) / model.num_hidden_layers
    keys = stage.state_shapes.cache.index_keys
    layer_keys = nbytes(keys) / keys.shape[0]
    assert compiled.memory_analysis().temp_size_in_bytes < min(layer_weights, layer_keys) / 2


def test_the_drafts_of_one_request_write_their_single_rows_without_copying_the_cache(tmp_path):
    folder = make_checkpoint(tmp_path, mtp=True, num_hidden_layers=1)
    options = {"kv_cache_dtype": "bfloat16", "kv_cache_tokens": 1 << 16}
    with lazy_runner(folder, **options, num_speculative_tokens=3) as runner:
        (stage,) = runner.stages
        step = stage.compiled_step(runner.program(stage, runner.buckets[0]))
        assert step.compiled.memory_analysis().temp_size_in_bytes < runner.budget.cache / 4


def test_stacks_hold_what_packing_each_layer_alone_gives(tmp_path):
    folder = make_checkpoint(tmp_path, "modelopt-mixed", mtp=True, n_routed_experts=24)
    layout = Layout.settle(EngineConfig(str(folder), 2))
    (store,), source = layout.stores.values(), layout.source(1)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("tp",))
    stacks = store.load(layout.source, mesh, lambda: None)
    modules = store.modules([stack.addressable_data(1) for stack in stacks])
    blocks = set()
    for group in (g for number in range(5) for g in layer_groups(layout.model, number)):
        for name, packed in read_unstacked(layout.model, [group], source).items():
            own = modules[group.module][name]
            assert np.asarray(own.stack)[own.index].tobytes() == np.asarray(packed).tobytes()
            blocks |= {own.shape[-1]} if name == "expert_down" else set()
    assert len(blocks) > 1, "the layers were meant to differ in format"


def test_the_published_model_has_few_stacks():
    folder = Path(__file__).parents[2] / "scripts" / "glm-5.2-nvfp4"
    (store,) = Layout.settle(EngineConfig(str(folder), 4, load_format="dummy")).stores.values()
    assert len(store.shapes) <= 32
    assert nbytes(store.shapes) / 2**30 == pytest.approx(110.46, abs=0.01)


def test_a_second_engine_on_a_mesh_compiles_and_traces_no_layer_again(tmp_path, monkeypatch):
    folder = make_checkpoint(tmp_path, num_hidden_layers=2)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("tp",))
    sizes = {"max_model_len": 128, "max_num_seqs": 1, "max_num_batched_tokens": 64}
    events = []

    def generate():
        with LLM(folder, mesh=mesh, **sizes) as llm:
            return llm.generate([[1, 2, 3]], SamplingParams(max_tokens=4, temperature=0))[0]

    def listen(event, **_):
        events.append(event.rpartition("/")[2])

    first = generate()
    monkeypatch.setattr(Attention, "__call__", lambda *_, **__: pytest.fail("traced again"))
    jax.monitoring.register_event_listener(listen)
    try:
        assert generate().outputs == first.outputs
    finally:
        jax.monitoring.unregister_event_listener(listen)
    assert events.count("compile_requests_use_cache") == events.count("cache_hits") > 0
