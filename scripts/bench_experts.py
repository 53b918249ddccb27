"""Times the NVFP4 expert kernel beside plain JAX, at the shapes of one TP4 rank of GLM-5.2.

Routes change with every call, over 2.7 GB of experts, and only distinct experts' bytes count.
"""

import argparse
import functools
from pathlib import Path

from op_races import expert_workload as workload
from op_races import harness

from glm_jax._src.ops import native
from glm_jax._src.ops.moe.experts import MAX_DECODE_TOKENS, routed_experts_cuda
from glm_jax._src.tools.bench.bandwidth import read_bandwidth
from glm_jax._src.tools.bench.report import format_table, write_report

# Plain JAX decodes a copy of an expert for every route, which soon takes too much memory.
MAX_PLAIN_TOKENS = 32


def measure(layers: list[workload.Layer], tokens: int, bandwidth: float, sms: int) -> harness.Row:
    calls = workload.make_calls(tokens, 64 if tokens <= 32 else 6)
    distinct = workload.distinct_experts(calls)
    kernel = functools.partial(routed_experts_cuda, max_sms=sms)
    microseconds = workload.time_kernel(kernel, layers, calls)
    floor = distinct * workload.EXPERT_BYTES / bandwidth * 1e6
    operations = 6 * tokens * workload.TOP_K * workload.HIDDEN * workload.WIDTH
    row = {
        "tokens": tokens,
        "distinct_experts": distinct,
        "us": microseconds,
        "floor_us": floor,
        "share_of_bandwidth": floor / microseconds,
        "tflops": operations / microseconds / 1e6,
    }
    if tokens <= MAX_DECODE_TOKENS:
        row["gb_per_second_per_sm"] = distinct * workload.EXPERT_BYTES / microseconds / 1e3 / sms
    if tokens <= MAX_PLAIN_TOKENS:
        plain = [(call.x, call.ids, layers[call.layer].stored) for call in calls[:2]]
        row["plain_jax_us"] = harness.time_jax(workload.plain_jax, plain)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, nargs="+", default=[*harness.TOKENS, 128, 4096])
    parser.add_argument("--sms", type=int, help="hold the decode kernel to this many SMs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    args = parser.parse_args()
    if min(args.tokens) < 1:
        parser.error("--tokens must be at least 1")
    harness.require_gpu()
    sms = native.sm_count() if args.sms is None else args.sms
    if not 1 <= sms <= native.sm_count():
        parser.error(f"--sms must be from 1 to this GPU's {native.sm_count()}")

    bandwidth = read_bandwidth()
    layers = workload.make_layers()
    rows = [measure(layers, tokens, bandwidth, sms) for tokens in args.tokens]
    print(f"Measured read bandwidth: {bandwidth / 1e12:.2f} TB/s")
    print(format_table(rows))
    write_report(args.json, rows, read_bandwidth=bandwidth, sms=sms)


if __name__ == "__main__":
    main()
