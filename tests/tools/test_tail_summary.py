"""Reading a GPU's trace, in which a CUDA graph leaves only the kernels' symbols."""

import pytest

from glm_jax._src.ops.comm.allreduce_norm import TARGET
from glm_jax._src.tools.profile.comparison import ROUNDS, Comparison, Estimate, Variant
from glm_jax._src.tools.profile.hlo_schedule import read_schedule
from glm_jax._src.tools.profile.tail_summary import Launch, TraceError, label_kernels, summarize

NORM_BODY = """
%norm_body.{n} (p.{n}: f32[4]) -> f32[4] {{
  %p.{n} = f32[4]{{0}} parameter(0)
  ROOT %root.{n} = f32[4]{{0}} rsqrt(%p.{n}), metadata={{op_name="jit(step)/{scope}/norm/rsqrt"}}
}}
"""
REDUCTION = """
  %start.{n} = f32[4]{{0}} all-reduce-start(%x), metadata={{op_name="a/{scope}/all_reduce/psum"}}
  %done.{n} = f32[4]{{0}} all-reduce-done(%start.{n}), metadata={{op_name="a/{scope}/all_reduce"}}
  %fusion.{n} = f32[4]{{0}} fusion(%done.{n}), kind=kLoop, calls=%norm_body.{n}"""
SCOPES = ["allreduce_norm", "moe_tail"] * 2


def back_to_back(symbols):
    return [Launch(symbol, 10.0 * at, 10.0) for at, symbol in enumerate(symbols)]


def test_a_kernel_shared_with_attentions_norm_counts_only_when_the_tail_launches_it():
    bodies, entry = (
        "".join(part.format(n=n, scope=scope) for n, scope in enumerate(SCOPES))
        for part in (NORM_BODY, REDUCTION)
    )
    schedule = read_schedule(f"{bodies}\nENTRY %main (x: f32[4]) -> f32[4] {{{entry}\n}}\n")
    # XLA emits one kernel for the four equal fusions, and names it after the first.
    reduction = ["ncclDevKernel_AllReduce_Sum_f32_RING_LL", "fusion_0"]
    layer = ["Attention", *reduction, "Experts", *reduction]
    launches = label_kernels(back_to_back(layer * 2 * 3), schedule)
    assert [launch.stages for launch in launches] == ["", "", "", "", "all-reduce", "norm"] * 6

    summary = summarize(launches, steps=3, moe_layers=2)
    assert (summary.kernels_per_layer, summary.kernels_per_tail) == (6, 2)
    assert summary.stage_us_per_layer == {"all-reduce": 10, "norm": 10}
    assert (summary.tail_ms, summary.rest_ms) == pytest.approx((0.04, 0.08))
    assert [launch.name for launch in summary.timeline] == layer


def test_kernels_that_overlap_are_not_counted_twice():
    launches = [
        Launch("a", 0, 10),
        Launch("b", 2, 3),
        Launch("c", 8, 6),
        Launch("t", 20, 5, "norm"),
    ]
    assert summarize(launches, steps=1, moe_layers=1).rest_ms == pytest.approx(0.014)


def test_a_trace_without_kernels_is_an_error_and_not_a_table_of_zeros():
    with pytest.raises(TraceError, match="CUPTI"):
        summarize([], steps=3, moe_layers=2)


def test_the_interval_is_students():
    stats = pytest.importorskip("scipy.stats")
    rounds = [(7 * n) % 11 + 0.5 for n in range(ROUNDS)]
    low, high = stats.ttest_1samp(rounds, 0).confidence_interval(0.95)
    estimate = Estimate.of(rounds)
    assert estimate.mean - estimate.margin == pytest.approx(low, rel=1e-4)
    assert estimate.mean + estimate.margin == pytest.approx(high, rel=1e-4)


@pytest.mark.parametrize(
    ("noise", "verdict"), [(0.1, "1.00% less"), (-1.2, "no more than the noise")]
)
def test_a_gain_below_the_noise_floor_is_not_claimed(noise, verdict):
    fused = Variant(Estimate(9.9, 0.01), Estimate(-1.0, 0.1), 0, 0, 1.0, None, "")
    assert verdict in Comparison(1, 64, {"fused": fused}, Estimate(noise, 0.1)).verdict


def test_each_exchange_of_a_joined_call_is_told_by_its_own_scope():
    exchange = (
        "{{attributes = {{has_shared = {0}, unfinalized = {0}}}, "
        'target = "{1}", traced_in = "{2}"}}'
    ).format
    calls = [
        exchange("true", TARGET, "a/moe_tail"),
        '{attributes = {}, target = "glm_attention", traced_in = "a/attention"}',
        exchange("false", TARGET, "a/allreduce_norm"),
    ]
    config = ", ".join(f"call{n:04} = {call}" for n, call in enumerate(calls * 2))
    layer = (
        '  %layer = f32[4]{0} custom-call(%x), custom_call_target="glm_sequence", '
        f'backend_config={{{config}}}, metadata={{op_name="a/allreduce_norm/glm_sequence"}}'
    )
    schedule = read_schedule(f"ENTRY %main (x: f32[4]) -> f32[4] {{\n{layer}\n}}\n")
    symbols = ["AllReduceNormKernel", "Attention", "AllReduceNormKernel", "Experts"]
    launches = label_kernels(back_to_back(symbols * 2), schedule)
    tail = "finalize + shared add + all-reduce + norm"
    assert [launch.stages for launch in launches] == [tail, "", "", ""] * 2


def test_a_tail_that_starts_early_is_not_charged_for_its_wait():
    launches = [Launch("experts", 0, 40), Launch("tail", 1, 42, "norm"), Launch("next", 38, 12)]
    summary = summarize(launches, steps=1, moe_layers=1)
    assert summary.stage_us_per_layer == {"norm": 3}
    assert (summary.tail_ms, summary.rest_ms) == pytest.approx((0.003, 0.047))
