"""Stresses the fused MoE tail on one GPU, with ranks as streams, and checks every output bit.

It needs nvcc. docs/fused-tail.md describes the method.
"""

import argparse
import json
import sys
from pathlib import Path

from tail import programs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=(2, 4, 8), default=4)
    parser.add_argument("--calls", type=int, default=10_000_000, help="made by each rank")
    parser.add_argument(
        "--sanitize",
        choices=("memcheck", "racecheck"),
        help="run one looped-back rank under compute-sanitizer; about 100 calls suit it",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    parser.add_argument("--arch", default="native", help="nvcc's -arch, such as sm_90")
    parser.add_argument("--build-dir", type=Path, default=programs.BUILD_DIR)
    parser.add_argument("--build-only", action="store_true")
    args = parser.parse_args()

    program = programs.program_path("stress", args.build_dir, args.arch)
    if not program.exists():
        programs.build(program, args.arch, {"stress.cu": []})
    if args.build_only:
        return

    command = [str(program), str(args.ranks), str(args.calls)]
    if args.sanitize:
        # The sanitizer runs one kernel at a time, so ranks could never meet.
        sanitizer = ["compute-sanitizer", "--tool", args.sanitize, "--error-exitcode", "1"]
        command = [*sanitizer, *command, "loopback"]
    device, (row,) = programs.run(command)
    print(f"{device['device']}:", ", ".join(f"{name} {value}" for name, value in row.items()))
    if args.json:
        report = {"device": device["device"], "versions": {"cuda": device["cuda"]}, "rows": [row]}
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    if row["wrong_values"]:
        sys.exit("some outputs were wrong")


if __name__ == "__main__":
    main()
