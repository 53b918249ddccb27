"""Joined custom calls give the bits of separate ones."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glm_jax import LLM, SamplingParams
from glm_jax._src.model import execution
from glm_jax._src.ops import native
from glm_jax._src.ops.call_sequence import join_calls
from glm_jax._src.ops.custom_call import cuda_call
from glm_jax._src.ops.layer_slice import LayerSlice
from glm_jax._src.ops.linear import gated_mlp_cuda, linear_cuda
from tests.support.checkpoints import KERNEL_SIZES, make_checkpoint, make_prompt


def targets(function, *arguments):
    """Those of each custom call in the lowered program."""
    text = jax.jit(function).lower(*arguments).as_text()
    calls = [line for line in text.splitlines() if "custom_call @" in line]
    return [re.findall(r'target = "(\w+)"', x) or re.findall(r"@(\w+)", x) for x in calls]


def joined(function):
    return lambda *arrays: join_calls(functools.partial(function, *arrays), exchanges=False)


def call(name, *operands, updates=()):
    return cuda_call(name, operands, [] if updates else [operands[0].aval], updates=updates)[0]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: call("c", call("b", call("a", x))), [["a", "b", "c"]]),
        (lambda x: call("b", call("a", x), x + 1), [["a", "b"]]),
        (lambda x: call("c", call("b", call("a", x)) + 1), [["a", "b"], ["c"]]),
        (lambda x: call("b", call("a", x, updates=[0])), [["a", "b"]]),
        (lambda x: call("b", call("a", x), updates=[0]), [["a", "b"]]),
        (lambda x: (y := call("a", x), call("b", y, updates=[0])), [["a"], ["b"]]),
    ],
)
def test_a_run_ends_where_xla_must_step_in(monkeypatch, function, expected):
    monkeypatch.setattr(native, "has_cuda", lambda: True)
    assert targets(joined(function), jnp.ones(4)) == expected


@st.composite
def programs(draw):
    """Steps that each read earlier values, and the values that are returned."""
    steps = []
    for count in range(2, draw(st.integers(4, 14))):
        kind = draw(st.sampled_from(["call", "call", "call", "update", "xla"]))
        steps.append((kind, draw(st.lists(st.integers(0, count - 1), min_size=2, max_size=2))))
    return steps, draw(st.lists(st.integers(0, len(steps) + 1), min_size=1, max_size=3))


def symbolic_results(jaxpr):
    """What each result is made of. Joined calls go through their buffers, as the handler does."""
    values = {variable: str(place) for place, variable in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        inputs = [values[x] for x in equation.invars]
        if equation.primitive.name != "glm_sequence":
            values[equation.outvars[0]] = (equation.params.get("target", "xla"), *inputs)
            continue
        memory, aliases = inputs + [None] * len(equation.outvars), {}
        for each in equation.params["calls"]:
            reads, (result,) = [aliases.get(at, at) for at in each.operands], each.results
            value = (each.target, *(memory[at] for at in reads))
            if each.updates:
                assert reads[0] == result or reads[0] < len(inputs)
                aliases[reads[0]] = result
            else:
                assert result not in reads
            memory[result] = value
        values.update(zip(equation.outvars, memory[len(inputs) :], strict=True))
    return [values[x] for x in jaxpr.outvars]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(programs())
def test_shared_buffers_lose_no_value(program):
    steps, returned = program

    def function(*values):
        for number, (kind, places) in enumerate(steps):
            x, y = (values[at] for at in places)
            updates = [0] * (kind == "update")
            values += (x + y if kind == "xla" else call(f"f{number}", x, y, updates=updates),)
        return [values[at] for at in returned]

    with mock.patch.object(native, "has_cuda", return_value=True):
        apart, together = (
            jax.make_jaxpr(f)(np.ones(4), np.ones(4)).jaxpr for f in (function, joined(function))
        )
    assert symbolic_results(together) == symbolic_results(apart)


def test_a_long_run_needs_no_more_buffers_than_a_short_one(monkeypatch):
    monkeypatch.setattr(native, "has_cuda", lambda: True)

    def layers(x, weights, cache):
        for _ in range(50):
            cache = call("write", cache, x, updates=[0])
            x = call("read", x, weights, cache)
        return x, cache

    (sequence,) = jax.make_jaxpr(joined(layers))(*map(jnp.ones, (4, 5, 6))).eqns
    assert (len(sequence.invars), len(sequence.outvars)) == (3, 3)


@pytest.mark.gpu
@pytest.mark.emulated
def test_each_call_gets_its_own_operands_layers_and_results():
    def block(x, stack, gate_up):
        first = linear_cuda(x, LayerSlice(stack, np.int32(2)))
        second = gated_mlp_cuda(first, gate_up, LayerSlice(stack, np.int32(1)))
        return first, linear_cuda(second, LayerSlice(stack, np.int32(0)), jnp.float32)

    rng = np.random.default_rng(0)
    shapes = [(5, 128), (3, 128, 128), (256, 128)]
    arguments = [(rng.standard_normal(shape) / 8).astype(jnp.bfloat16) for shape in shapes]
    assert targets(joined(block), *arguments) == [["glm_linear", "glm_gated_mlp", "glm_linear"]]
    for actual, due in zip(jax.jit(joined(block))(*arguments), jax.jit(block)(*arguments)):
        assert np.abs(np.asarray(due, np.float32)).min() > 0
        np.testing.assert_array_equal(actual, due)


@pytest.mark.gpu
def test_the_engine_gives_the_same_bits_with_joined_calls(tmp_path, monkeypatch):
    make_checkpoint(tmp_path, "modelopt-nvfp4", mtp=True, num_hidden_layers=3, **KERNEL_SIZES)
    params = SamplingParams(temperature=1, seed=0, max_tokens=200, ignore_eos=True, logprobs=0)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 64, "kv_cache_tokens": 1024}

    def run():
        jax.clear_caches()
        monkeypatch.setattr("glm_jax._src.runner.stage._CACHES_STEPS", ())
        with LLM(tmp_path, tensor_parallel_size=2, single_rank=True, **sizes) as llm:
            output = llm.generate(make_prompt(300), params)[0].outputs[0]
            steps = llm._engine.ranks.runner.stages[0]._steps.values()
            texts = [step.compiled.as_text() for step in steps]
        return output, min(text.count('"glm_sequence"') for text in texts)

    actual, sequences = run()
    monkeypatch.setattr(execution, "join_calls", lambda function, exchanges: function())
    due, none = run()
    assert sequences and not none
    assert (actual.token_ids, actual.cumulative_logprob) == (due.token_ids, due.cumulative_logprob)
