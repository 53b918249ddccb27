"""Samples seeded, constrained replies from random weights, and validates every one that ends.

    python scripts/check_structured_output.py --replies 1000
    python scripts/check_structured_output.py --replies 60 -tp 2 -pp 2 --processes

The model is tiny, with a byte-level tokenizer. The digest covers all tokens: in
float32 it is the same for any number of drafts, ranks and stages.
"""

import argparse
import collections
import hashlib
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from glm_jax._src.cli.outcome import run_to_exit
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.engine.engine import Engine
from glm_jax._src.tools.bench.report import format_table, write_report
from tests.support.checkpoints import make_checkpoint
from tests.support.constraints import random_case, run_cases

KINDS = ("json", "required", "named")
MAX_TOKENS = 300
SMALL = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "index_n_heads": 8,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--replies", type=int, default=1000)
    parser.add_argument("--drafts", type=int, default=3)
    parser.add_argument("-tp", type=int, default=1)
    parser.add_argument("-pp", type=int, default=1)
    parser.add_argument("--processes", action="store_true", help="a process for each rank")
    parser.add_argument("--json", metavar="FILE")
    arguments = parser.parse_args()
    kinds = [KINDS[seed % len(KINDS)] for seed in range(arguments.replies)]
    sizes = {**SMALL, "num_hidden_layers": max(arguments.pp, 2)}
    with tempfile.TemporaryDirectory() as folder:
        config = EngineConfig(
            model=str(make_checkpoint(Path(folder), mtp=True, **sizes)),
            dtype="float32",
            tensor_parallel_size=arguments.tp,
            pipeline_parallel_size=arguments.pp,
            num_speculative_tokens=arguments.drafts,
            max_model_len=384,
            max_num_seqs=16,
            max_num_batched_tokens=64,
            kv_cache_tokens=2048,
        )
        with Engine.start(config, processes=arguments.processes) as engine:
            tokenizer = engine.tokenizer
            cases = [random_case(n, tokenizer, kind, MAX_TOKENS) for n, kind in enumerate(kinds)]
            outputs, stats = run_cases(engine, cases), engine.stats()

    counts = {kind: collections.Counter[str]() for kind in KINDS}
    for kind, case, output in zip(kinds, cases, outputs):
        if output.finish_reason == "stop":
            case.check(tokenizer, output.token_ids)
        counts[kind]["ended and valid" if output.finish_reason == "stop" else "cut off"] += 1
    rows = [{"constraint": kind, **counted} for kind, counted in counts.items()]
    tokens = json.dumps([output.token_ids for output in outputs])
    digest = hashlib.sha256(tokens.encode()).hexdigest()[:16]
    print(format_table(rows))
    print(
        f"{stats.generation_tokens} tokens, {stats.num_accepted_tokens} accepted drafts, "
        f"{stats.preemptions} preemptions, digest {digest}"
    )
    write_report(arguments.json, rows, digest=digest)


if __name__ == "__main__":
    run_to_exit(main)
