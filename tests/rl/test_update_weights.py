"""New weights in a running engine, and sleep."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import ml_dtypes
import numpy as np
import pytest
import scipy.special

from glm_jax import LLM, GlmError, GlmForCausalLM, SamplingParams
from glm_jax._src.weights import quantize, writer
from glm_jax._src.weights.formats import Format
from tests.support.checkpoints import (
    KERNEL_SIZES,
    make_checkpoint,
    make_config,
    make_prompt,
    make_tensors,
)
from tests.support.dense_model import DenseModel
from tests.support.runners import lazy_llm

FORMATS = {
    "modelopt-nvfp4": Format.MODELOPT_NVFP4,
    "fp8-block": Format.FP8_BLOCK,
    "bf16": Format.DENSE,
}
SIZES = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 4}
PROMPT = make_prompt(70)
LAYER = "model.layers.0."


def seeded(seed, sizes=SIZES):
    return make_tensors(make_config(**sizes), "bf16", seed)


def publish(folder, weights, recipe, sizes=SIZES):
    """A checkpoint of `weights`, with its experts quantized on the host."""

    def replace(config, tensors):
        tensors.clear()
        for name, value in weights.items():
            if ".experts." in name:
                tensors |= writer.encode_matrix(
                    name.removesuffix(".weight"), value, FORMATS[recipe]
                )
            else:
                tensors[name] = value

    return make_checkpoint(folder, edit=replace, **sizes)


def reply(llm):
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
    (output,) = llm.generate(PROMPT, params)[0].outputs
    return output.token_ids, output.cumulative_logprob


def stacks(llm):
    return [
        np.asarray(stack).tobytes()
        for engine in llm._replicas.engines
        for stage in engine.ranks.runner.stages
        for stack in stage.weights
    ]


@contextlib.contextmanager
def no_compiling():
    events = []

    def listen(event, seconds, **details):
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not events


def check_against_fresh_engines(folder, recipe, sizes, reply=reply, **options):
    old, new = seeded(0, sizes), seeded(1, sizes)
    with lazy_llm(publish(folder / "new", new, recipe, sizes), **options) as fresh:
        new_reply, new_stacks = reply(fresh), stacks(fresh)
    with lazy_llm(publish(folder / "old", old, recipe, sizes), **options) as llm:
        old_reply, old_stacks = reply(llm), stacks(llm)
        assert old_reply != new_reply
        llm.update_weights(jax.device_put(new))
        assert stacks(llm) == new_stacks
        assert reply(llm) == new_reply

        with no_compiling():
            # One tensor at a time and in no order, so that nearly every write is part of a group.
            order = np.random.default_rng(0).permutation(sorted(old))
            llm.update_weights((str(name), old[name]) for name in order)
            assert stacks(llm) == old_stacks
            llm.sleep()
            llm.wake_up()
            assert reply(llm) == old_reply
            llm.sleep(level=2)
            llm.update_weights(new)
            llm.wake_up()
            assert reply(llm) == new_reply


@pytest.mark.parametrize("recipe", FORMATS)
@pytest.mark.parametrize("compared", [stacks, pytest.param(reply, marks=pytest.mark.slow)])
def test_an_updated_engine_is_a_fresh_one_on_those_weights(tmp_path, recipe, compared):
    # A rank's 64 columns of an FP8 expert are half of a tile that has one scale.
    ranks = 4 if recipe == "fp8-block" else 1
    check_against_fresh_engines(tmp_path, recipe, SIZES, compared, tensor_parallel_size=ranks)


def test_so_is_one_that_quantizes_its_projections(tmp_path):
    sizes = {**SIZES, "num_hidden_layers": 2, "first_k_dense_replace": 1}
    options = {"tensor_parallel_size": 2, "dense_weight_dtype": "fp8"}
    check_against_fresh_engines(tmp_path, "bf16", sizes, stacks, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", FORMATS)
def test_the_same_through_the_cuda_kernels(tmp_path, recipe):
    sizes = {**SIZES, **KERNEL_SIZES}
    check_against_fresh_engines(tmp_path, recipe, sizes, dtype="bfloat16", kv_cache_tokens=1024)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with lazy_llm(publish(tmp_path_factory.mktemp("old"), seeded(0), "bf16")) as llm:
        yield llm


@pytest.fixture
def llm(engine):
    yield engine
    engine.update_weights(seeded(0))


def test_a_norm_that_is_folded_into_matrices_can_change_without_them(tmp_path):
    weights, new = seeded(0), seeded(1)
    with lazy_llm(publish(tmp_path / "old", weights, "bf16")) as llm:
        for step, name in enumerate(["q_a_layernorm", "q_b_proj", "q_a_layernorm", "indexer.wq_b"]):
            name = f"{LAYER}self_attn.{name}.weight"
            weights[name] = new[name] + new[name] if step == 2 else new[name]
            llm.update_weights({name: weights[name]})
            with lazy_llm(publish(tmp_path / str(step), weights, "bf16")) as fresh:
                assert stacks(llm) == stacks(fresh)


@pytest.mark.slow
def test_every_replica_is_updated_and_scores_a_whole_context(tmp_path):
    sizes = {"num_hidden_layers": 1, "n_routed_experts": 2, "mtp": True}
    old = make_checkpoint(tmp_path / "old", **sizes)
    new = make_checkpoint(tmp_path / "new", seed=1, **sizes)
    mesh = jax.make_mesh((2, 2), ("data", "tp"), devices=jax.devices("cpu")[:4])
    limits = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 64}
    options = {"tensor_parallel_size": 2, "dtype": "float32", "kv_offloading_size": 0.01}
    prompts = [make_prompt(64, seed) for seed in range(2)]
    with jax.set_mesh(mesh), LLM(old, mesh=mesh, **limits, **options) as llm:
        llm.sleep()
        llm.update_weights(GlmForCausalLM.from_pretrained(new, mesh=mesh))
        llm.wake_up()
        results = llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0))
        assert [engine.stats().prompt_tokens for engine in llm._replicas.engines] == [64, 64]

    dense = DenseModel(make_config(**sizes), seeded(1, sizes))
    for prompt, result in zip(prompts, results):
        expected = scipy.special.log_softmax(dense.logits(prompt), 1)[np.arange(63), prompt[1:]]
        actual = [entry[t].logprob for entry, t in zip(result.prompt_logprobs[1:], prompt[1:])]
        np.testing.assert_allclose(actual, expected, 0, 1e-4)


def test_a_sharded_model_is_a_source_even_inside_its_mesh(llm, tmp_path):
    folder = publish(tmp_path / "new", seeded(1), "bf16")
    mesh = jax.make_mesh((2, 2), ("data", "tp"), devices=jax.devices("cpu")[:4])
    model = GlmForCausalLM.from_pretrained(folder, mesh=mesh)
    with jax.set_mesh(mesh):
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(model)
    with lazy_llm(folder) as fresh:
        assert stacks(llm) == stacks(fresh)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.layers.0.mlp.experts.4.up_proj.weight", np.zeros((256, 128)), "has no weight"),
        ("model.layers.1.input_layernorm.weight", np.zeros(128), "has no weight"),
        ("model.norm.weight", np.zeros(64), r"shape \[64\], but the model's is \[128\]"),
        ("model.norm.weight", [0.0] * 128, "JAX or numpy array, not list"),
        ("lm_head.weight", np.zeros((320, 64), np.uint8), "is uint8. Give unquantized"),
        ("lm_head", {"weight": np.zeros((320, 128))}, "is nested.*the model itself"),
        ("lm_head.weight_scale", np.zeros(1), "has no weight.*Give unquantized"),
    ],
)
def test_a_wrong_mapping_is_refused_before_anything_changes(llm, name, value, message):
    before = stacks(llm)
    with pytest.raises(GlmError, match=message):
        llm.update_weights({**seeded(1), name: value})
    assert stacks(llm) == before and llm._engine.refusal is None


def test_after_a_failure_midway_it_serves_only_on_whole_weights(llm):
    expected, (first, *rest) = reply(llm), seeded(0).items()

    def breaks():
        yield from list(seeded(1).items())[:5]
        raise OSError("the trainer has died")

    with pytest.raises(OSError, match="trainer"):
        llm.update_weights(breaks())
    llm.update_weights(rest)
    with pytest.raises(GlmError, match=f"lacks 1 tensor.*{first[0]}"):
        reply(llm)
    llm.update_weights([first])
    assert reply(llm) == expected


@pytest.mark.parametrize("call", [reply, LLM.sleep, lambda llm: llm.update_weights({})])
def test_an_iterator_that_would_wait_for_its_own_update_is_refused(llm, call):
    expected = reply(llm)
    with pytest.raises(GlmError, match=r"iterator.*may not call"):
        llm.update_weights(call(llm) for _ in range(1))
    assert reply(llm) == expected


def test_open_requests_end_on_the_old_weights_and_later_ones_get_the_new(llm):
    old_reply, may_go_on, updating = reply(llm), threading.Event(), threading.Event()

    def weights():
        updating.set()
        assert may_go_on.wait(60)
        yield from seeded(1).items()

    params = SamplingParams(temperature=0, max_tokens=100, ignore_eos=True)
    expected = llm.generate(PROMPT, params)[0].outputs[0].token_ids
    stream = llm.stream(PROMPT, params)
    tokens = next(stream).token_ids
    with ThreadPoolExecutor() as pool:
        update = pool.submit(llm.update_weights, weights())
        assert updating.wait(60) and not llm._engine.num_open
        later = pool.submit(reply, llm)
        while not llm._engine.num_open:
            assert not later.done()
        may_go_on.set()
        update.result()
    assert tokens + [token for delta in stream for token in delta.token_ids] == expected
    llm.reset_prefix_cache()
    assert later.result() == reply(llm) != old_reply


def test_sleep_frees_what_it_names_and_refuses_requests(llm):
    def live_bytes():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    budget, awake = llm._engine.ranks.runner.budget, live_bytes()
    llm.sleep()
    assert budget.cache <= awake - (asleep := live_bytes())
    with pytest.raises(GlmError, match="asleep; call wake_up"):
        reply(llm)
    llm.sleep(level=2)
    assert asleep - live_bytes() >= budget.weights
    llm.wake_up()
    with pytest.raises(GlmError, match="needs whole weights"):
        reply(llm)


def test_after_sleep_the_weights_take_their_memory_before_an_iterator_takes_any(llm):
    (stage,) = llm._engine.ranks.runner.stages

    def weights():
        assert hasattr(stage, "weights")
        yield from seeded(0).items()

    before = reply(llm)
    llm.sleep(level=2)
    assert not hasattr(stage, "weights")
    llm.update_weights(weights())
    llm.wake_up()
    assert reply(llm) == before


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_the_device_quantizes_to_the_bits_of_the_host(dtype):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((192, 512)) * np.exp(4 * rng.standard_normal((192, 1)))
    matrix[:8], matrix[8:40] = 0, rng.integers(-24, 25, (32, 512)) / 4  # Zeros, and exact ties.
    matrix = matrix.astype(dtype)

    @jax.jit
    def on_device(x):
        fp8 = quantize.to_fp8(x, quantize.fp8_scales(x))
        return fp8, *quantize.to_nvfp4(x, quantize.largest_size(x))

    fp8 = writer.encode_matrix("m", matrix, Format.FP8_BLOCK)["m.weight"]
    nvfp4 = writer.encode_matrix("m", matrix, Format.MODELOPT_NVFP4).values()
    for actual, expected in zip(on_device(matrix), [fp8, *nvfp4]):
        assert np.asarray(actual).tobytes() == expected.tobytes()
    matrix[0, 0] = np.nan
    assert np.isnan(on_device(matrix)[-1])


def test_division_is_correctly_rounded_also_by_a_constant():
    top, bottom = np.random.default_rng(0).standard_normal((2, 1 << 16), np.float32)
    top[:4], bottom = [0, -0.0, np.inf, np.nan], np.abs(bottom)
    actual = jax.jit(lambda a, b: (quantize._divide(a, b), quantize._divide(a, np.float32(448))))
    np.testing.assert_array_equal(actual(top, bottom), (top / bottom, top / np.float32(448)))
