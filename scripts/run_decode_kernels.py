"""Runs one small decode step of each size, for compute-sanitizer to watch.

Two layers of random weights, with GLM-5.2's heads, reach every decode kernel up to the logits.
`--list` names those that ran, and cannot be used under the sanitizer.
"""

import argparse
import functools
import json
import tempfile
from pathlib import Path
from typing import Any

from glm_jax._src import distributed
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.tools.bench.forward import lazy_runner
from glm_jax._src.tools.bench.probes import stop_at_logits, stop_before_head
from glm_jax._src.tools.bench.tracing import profile_step
from glm_jax._src.tools.bench.workload import Workload, verify_bucket

PUBLISHED = Path(__file__).parent / "glm-5.2-nvfp4/config.json"
SMALL = {
    "num_hidden_layers": 2,
    "num_nextn_predict_layers": 1,
    "indexer_types": ["full", "shared"],
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "hidden_size": 1536,
    "q_lora_rank": 768,
    "intermediate_size": 1024,
    "moe_intermediate_size": 1024,
    "vocab_size": 24576,
    "eos_token_id": 0,
}
FP8_WEIGHTS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
# Each has its own geometry in some kernel. The context is long enough for the indexer to select.
REQUESTS, CONTEXT = [1, 2, 3, 7, 16, 32], 2200


def run(folder: str, args: argparse.Namespace) -> None:
    sizes: dict[str, Any] = {"max_num_seqs": 32, "max_model_len": 4096, "kv_cache_tokens": 1 << 17}
    config = EngineConfig(
        folder,
        tensor_parallel_size=4,
        single_rank=True,
        load_format="dummy",
        num_speculative_tokens=3,
        kv_cache_dtype=args.kv_cache_dtype,
        kernels=args.kernels,
        # `auto` leaves one matrix of an indexer's layer in BF16, and so to cuBLAS above 64 tokens.
        dense_weight_dtype="fp8" if args.weights == "fp8" else "auto",
        **sizes,
    )
    with distributed.start(config, processes=False, make_runner=lazy_runner) as group:
        runner, finish = group.runner, stop_before_head if args.no_dense else stop_at_logits
        runner.compile([(verify_bucket(requests), finish) for requests in args.requests])
        for requests in args.requests:
            workload = Workload(runner, requests, CONTEXT)
            workload.admit()
            forward = functools.partial(workload.forward, finish)
            workload.read(forward())
            print(f"{requests} request(s): the results are finite", flush=True)
            if args.list:
                devices = runner.local_stages[-1].mesh.local_devices
                kernels = profile_step(forward, workload.read, devices, 2)["kernels"]
                print("   ", *sorted(each["kernel"] for each in kernels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", choices=["nvfp4", "fp8"], default="nvfp4")
    parser.add_argument("--kv-cache-dtype", choices=["fp8", "bfloat16"], default="fp8")
    parser.add_argument("--kernels", choices=["auto", "portable"], default="auto")
    parser.add_argument("--requests", type=int, nargs="+", default=REQUESTS)
    parser.add_argument(
        "--no-dense",
        action="store_true",
        help="leave out the dense MLP and the head, which are cuBLAS's above 32 tokens",
    )
    parser.add_argument("--list", action="store_true", help="name the kernels of each step")
    args = parser.parse_args()
    model = json.loads(PUBLISHED.read_text()) | SMALL
    if args.weights == "fp8":
        model["quantization_config"] = FP8_WEIGHTS
    if args.no_dense:
        model["first_k_dense_replace"] = 0
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        run(folder, args)


if __name__ == "__main__":
    main()
