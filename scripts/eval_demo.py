"""Marks the demo model on held-out questions, with the MoE tail fused and unfused.

Exits non-zero unless it is right 95% of the time on each task, accepts 2.8 tokens per step, and
scores the same both ways, within the standard error.
"""

import argparse
import math
import sys
from pathlib import Path

from demo_training import exam

from glm_jax import LLM
from glm_jax._src.tools.bench.report import write_report

MIN_ACCURACY, MIN_ACCEPTANCE = 0.95, 2.8


def shortfalls(scores: dict[tuple[str, str], exam.Score]) -> list[str]:
    found = []
    for (mode, task), score in scores.items():
        if score.accuracy < MIN_ACCURACY:
            found.append(f"{task}, {mode}: accuracy {score.accuracy:.3f}")
        if score.acceptance_length < MIN_ACCEPTANCE:
            found.append(f"{task}, {mode}: acceptance length {score.acceptance_length:.2f}")
        other = scores.get(("fused", task), score)
        error = math.hypot(score.standard_error, other.standard_error)
        if abs(score.accuracy - other.accuracy) > error:
            found.append(f"{task}: fused and unfused differ by more than {error:.3f}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a folder that train_demo.py wrote")
    parser.add_argument("--questions", type=int, default=200, help="for each task")
    parser.add_argument(
        "--gap",
        type=int,
        nargs=2,
        default=[20, 60],
        metavar=("LEAST", "MOST"),
        help="sentences of about 13 tokens between a code and the question about it",
    )
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=1)
    parser.add_argument("--share-gpu", action="store_true", help="takes one --moe-finalize a run")
    parser.add_argument("--kv-cache-dtype", default="auto")
    modes = ["fused", "unfused"]
    parser.add_argument("--moe-finalize", nargs="+", choices=modes, default=modes)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if args.questions < 1 or not 0 <= args.gap[0] <= args.gap[1]:
        parser.error("--questions must be at least 1, and --gap a range from 0 up")
    if args.share_gpu and len(args.moe_finalize) > 1:
        parser.error("--share-gpu starts its ranks once, so name one --moe-finalize")

    questions = exam.make_questions(args.questions, range(args.gap[0], args.gap[1] + 1))
    scores = {}
    for mode in args.moe_finalize:
        with LLM(
            args.model,
            tensor_parallel_size=args.tensor_parallel_size,
            share_gpu=args.share_gpu,
            kv_cache_dtype=args.kv_cache_dtype,
            moe_finalize=mode,
            max_num_seqs=8,
            # Longer steps would not be fused.
            max_num_batched_tokens=128,
        ) as llm:
            for task, asked in questions.items():
                score = scores[mode, task] = exam.sit(llm, asked)
                print(
                    f"{mode:<8} {task:<9} {score.right}/{score.asked} right "
                    f"(± {score.standard_error:.3f}), acceptance {score.acceptance_length:.2f}",
                    *score.mistakes[:3],
                    sep="\n    ",
                    flush=True,
                )
    if args.json:
        figures = ["right", "asked", "accuracy", "standard_error", "acceptance_length"]
        rows = [
            {"moe_finalize": mode, "task": task} | {name: getattr(score, name) for name in figures}
            for (mode, task), score in scores.items()
        ]
        write_report(args.json, rows)
    if found := shortfalls(scores):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
