"""Whether the host keeps up with the GPU, and the expert kernel with the GPU's memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.xla_settings import compiler_options
from glm_jax._src.model.mlp import MoE
from glm_jax._src.runner.runner import Runner
from glm_jax._src.runner.stage import Stage
from glm_jax._src.tools.bench.bandwidth import read_bandwidth
from glm_jax._src.tools.bench.probes import stop_at_logits
from glm_jax._src.tools.bench.timing import seconds_per_step
from glm_jax._src.tools.bench.workload import GROWTH, VERIFIED_TOKENS, Workload, verify_bucket
from glm_jax._src.tools.doctor.exchange_checks import from_all_processes
from glm_jax._src.tools.doctor.findings import REPORT_IT, Finding, caution, skipped
from glm_jax._src.weights.description import layer_name
from glm_jax._src.weights.placement import PER_RANK, own_copy

CONTEXT = 25_000
_STEPS = 48
# Above this share of a step, a launch is no longer hidden behind the step before it.
_SLOW_LAUNCH = 0.8
_LOW_BANDWIDTH = 0.5
# A model whose step reads less than this is too small to keep a GPU busy.
_TELLING_BYTES = 2**30


def check_speed(runner: Runner) -> list[Finding]:
    """Every process calls it. It overwrites the cache."""
    takes_turns = runner.config.share_gpu or runner.platform != "gpu"
    steps = 2 if takes_turns else _STEPS
    size, seconds = _time_experts(runner.local_stages[-1], steps)
    note = ""
    if takes_turns:
        note = "; ranks take turns here, so these times mean nothing"
    elif from_all_processes(np.float32(size)).sum() < _TELLING_BYTES:
        note = "; this model is too small to judge by, so name the one that you will serve"
    return [_launch(runner, steps, note), _experts(runner, size, seconds, note)]


def _launch(runner: Runner, steps: int, note: str) -> Finding:
    context = min(CONTEXT, runner.sizes.max_model_len - GROWTH)
    if context < 1:
        return skipped("launch", f"it needs a --max-model-len above {GROWTH}")
    runner.compile([(verify_bucket(1), stop_at_logits)])
    workload = Workload(runner, 1, context)
    workload.time_forward(2)  # The second run builds the graph.
    step_ms = 1e3 * workload.time_forward(steps)
    launches = from_all_processes(np.float32(1e3 * workload.time_launch(steps))).tolist()
    detail = (
        f"the slowest rank takes {max(launches):.2f} ms to launch a step of {step_ms:.2f} ms, at "
        f"{VERIFIED_TOKENS} tokens after {context:,}{note}"
    )
    advice = "The GPUs wait for the host. See to the placement above, and to other busy processes."
    is_hidden = bool(note) or max(launches) < _SLOW_LAUNCH * step_ms
    return caution(is_hidden, "launch", detail, advice, launch_ms=launches, step_ms=step_ms)


def _experts(runner: Runner, size: int, seconds: float, note: str) -> Finding:
    bandwidth = read_bandwidth(2**30 if runner.platform == "gpu" else 2**24)
    rates = from_all_processes(
        np.array([size / seconds if size else np.nan, bandwidth], np.float32)
    )
    if np.isnan(rates[:, 0]).all():
        return skipped("expert bandwidth", "the model has no experts")
    rate, bandwidth = rates[np.nanargmin(rates[:, 0] / rates[:, 1])].tolist()
    detail = (
        f"the slowest rank's MoE blocks read {rate / 1e9:,.0f} GB/s at {VERIFIED_TOKENS} tokens, "
        f"{rate / bandwidth:.0%} of the {bandwidth / 1e9:,.0f} GB/s of a plain read{note}"
    )
    advice = (
        f"Check that nothing else uses the GPUs. If so, the kernel suits them badly. {REPORT_IT}"
    )
    is_fast = bool(note) or rate > _LOW_BANDWIDTH * bandwidth
    figures = {"bytes_per_second": rate, "read_bytes_per_second": bandwidth}
    return caution(is_fast, "expert bandwidth", detail, advice, **figures)


def _time_experts(stage: Stage, steps: int) -> tuple[int, float]:
    """The bytes that one rank's MoE blocks must read for a few random tokens, and their time."""
    config, kernels = stage.span.config, stage.execution.kernels
    names = [f"{layer_name(n)}.mlp" for n in stage.span.layers if config.layer_is_moe[n]]
    if not names:
        return 0, 0.0
    shape = (VERIFIED_TOKENS, config.hidden_size)
    tokens = np.random.default_rng(0).standard_normal(shape).astype(stage.layout.dtype)

    def blocks(weights: list[Any]) -> list[MoE]:
        modules = stage.store.modules(weights)
        return [MoE(config, modules[name]) for name in names]

    def route(weights: list[jax.Array]) -> jax.Array:
        x, valid = jnp.asarray(tokens), jnp.ones(len(tokens), bool)
        return jnp.stack([kernels.route(x, valid, block.router)[0] for block in blocks(weights)])

    def run(weights: list[jax.Array]) -> jax.Array:
        x, valid = jnp.asarray(tokens), jnp.ones(len(tokens), bool)
        for block in blocks(weights):
            output, _ = block(x, valid, defer=True, kernels=kernels)
            x, output = jax.lax.optimization_barrier((x, output))  # One block after another.
        return output.finalize()

    route, run = (
        jax.jit(
            jax.shard_map(
                function, mesh=stage.mesh, in_specs=PER_RANK, out_specs=PER_RANK, check_vma=False
            ),
            compiler_options=compiler_options(stage.platform),
        )
        for function in (route, run)
    )
    size = 0
    for block, picks in zip(blocks(stage.store.shapes), np.asarray(own_copy(route(stage.weights)))):
        share = len(np.unique(picks)) / config.n_routed_experts
        parts = [(share, block.experts), (1, (block.router_weight, *block.shared))]
        size += sum(
            int(read * math.prod(array.shape)) * array.dtype.itemsize
            for read, arrays in parts
            for array in arrays
        )
    times = [
        seconds_per_step(lambda: run(stage.weights), jax.block_until_ready, steps) for _ in range(3)
    ]
    return size, min(times)
