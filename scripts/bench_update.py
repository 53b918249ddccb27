"""Times `update_weights` from BF16 arrays on the device, and measures what `sleep` frees.

    python scripts/bench_update.py scripts/glm-5.2-nvfp4 --load-format dummy -tp 4 --single-rank

Every tensor of the whole model is made just before it is given, an expert at a time, and that
counts in the update's time. After each action, one request decodes to show that steps are as fast.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax import LLM, SamplingParams
from glm_jax._src.cli import flags
from glm_jax._src.core.engine_config import GIB
from glm_jax._src.tools.bench.report import format_table, write_report
from glm_jax._src.weights import description, names

POOL_VALUES = 8_388_593  # A prime, so that no two rows of a matrix are alike.


@jax.jit(static_argnums=0)
def make_arrays(kinds: tuple, pool: jax.Array, start: int) -> list[jax.Array]:
    """A window of `pool` for each (shape, mean, deviation)."""
    arrays = []
    for number, (shape, mean, deviation) in enumerate(kinds):
        at = (jnp.arange(math.prod(shape)) + start + number * 1_000_003) % POOL_VALUES
        arrays.append((mean + deviation * pool[at]).astype(jnp.bfloat16).reshape(shape))
    return arrays


def kind_of(weight: description.Weight, layers: int) -> tuple[tuple[int, ...], float, float]:
    """As with dummy weights, the blocks add little to the embedding, so that routes vary."""
    if isinstance(weight, description.Vector):
        return (weight.size,), float(not weight.name.endswith("bias")), 0.001
    if names.parameter_name(weight) == "model.embed_tokens.weight":
        return weight.shape, 0.0, 1.0
    return weight.shape, 0.0, (weight.shape[1] * (2 * layers if weight.split == 1 else 1)) ** -0.5


def random_weights(layout: Any, seed: int) -> Iterator[tuple[str, jax.Array]]:
    config, rng = layout.model, np.random.default_rng(seed)
    pool = jax.device_put(rng.standard_normal(POOL_VALUES, np.float32).astype(jnp.bfloat16))
    for group in description.model_groups(config, has_mtp=layout.drafts > 0):
        weights = list(group.weights.values())
        kinds = tuple(kind_of(weight, config.num_hidden_layers) for weight in weights)
        for expert in range(config.n_routed_experts if group.has_experts else 1):
            own = (
                f"{names.expert_module(w, expert)}.weight"
                if group.has_experts
                else names.parameter_name(w)
                for w in weights
            )
            yield from zip(own, make_arrays(kinds, pool, int(rng.integers(POOL_VALUES))))


def decode(llm: LLM, tokens: int) -> tuple[list[int], float]:
    """A reply, and the median milliseconds of its steps."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    reply, times = [], []
    for delta in llm.stream(list(range(1, 33)), params):
        reply += delta.token_ids
        times.append(time.perf_counter())
    return reply, 1000 * float(np.median(np.diff(times)))


def memory(key: str) -> float:
    """GiB on the first device. A CPU keeps no statistics, so there the live arrays are counted."""
    device = jax.local_devices()[0]
    if stats := device.memory_stats():
        return stats[key] / GIB
    arrays = [x for x in jax.live_arrays() if device in x.devices()]
    held = (math.prod(x.sharding.shard_shape(x.shape)) * x.itemsize for x in arrays)
    return sum(held) / GIB if key == "bytes_in_use" else math.nan


def measure(llm: LLM, tokens: int) -> list[dict[str, Any]]:
    runner = llm._engine.ranks.runner
    budget, rows = runner.budget, []
    update = functools.partial(random_weights, runner.layout)

    def act(name: str, action: Callable[[], None], frees: int = 0, decodes: bool = True) -> Any:
        before, started = memory("bytes_in_use"), time.perf_counter()
        action()
        row: dict[str, Any] = {"action": name, "seconds": time.perf_counter() - started}
        if frees:
            row["freed_gib"] = before - memory("bytes_in_use")
            row["freed_percent"] = 100 * row["freed_gib"] * GIB / frees
        reply = None
        if decodes:
            reply, row["step_ms"] = decode(llm, tokens)
        rows.append(row | {"peak_gib": memory("peak_bytes_in_use")})
        print(rows[-1], flush=True)
        return reply

    loaded = act("start", lambda: None)
    act("sleep(1)", llm.sleep, budget.cache, decodes=False)
    if act("wake_up", llm.wake_up) != loaded:
        raise SystemExit("the reply changed in sleep")
    act("sleep(2)", lambda: llm.sleep(2), budget.cache + budget.weights, decodes=False)
    act("first update, asleep", lambda: llm.update_weights(update(0)), decodes=False)
    updated = act("wake_up", llm.wake_up)
    if updated == loaded:
        raise SystemExit("the update did not change the reply")
    if act("second update, awake", lambda: llm.update_weights(update(0))) != updated:
        raise SystemExit("the same weights gave another reply")
    return rows


def main() -> None:
    parser = flags.benchmark_parser(__doc__)
    parser.add_argument("--reply-tokens", type=int, default=64, help="of each timed request")
    arguments = parser.parse_args()
    with LLM(**dataclasses.asdict(flags.engine_config(arguments))) as llm:
        rows = measure(llm, arguments.reply_tokens)
        available = llm._engine.ranks.runner.budget.available
    budget_gib = available and available / GIB
    print(format_table(rows), f"memory budget, GiB: {budget_gib}", sep="\n")
    write_report(arguments.json, rows, budget_gib=budget_gib)


if __name__ == "__main__":
    main()
