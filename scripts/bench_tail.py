"""Times the fused MoE tail against FlashInfer's, with four ranks as four streams of one GPU.

It needs nvcc, and FlashInfer's headers: `pip install --no-deps flashinfer-python`.
docs/fused-tail.md describes the method.
"""

import argparse
import importlib.metadata
import json
import sys
from pathlib import Path

from tail import programs

_COLUMNS = ("ours_us", "peer_us", "unfused_us", "loopback_us")


def find_flashinfer() -> tuple[str, Path]:
    """The installed wheel's version and data folder. Importing it would need torch."""
    try:
        wheel = importlib.metadata.distribution("flashinfer-python")
    except importlib.metadata.PackageNotFoundError:
        sys.exit("the peer is built from its headers: pip install --no-deps flashinfer-python")
    return wheel.version, Path(str(wheel.locate_file("flashinfer/data")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    parser.add_argument("--arch", default="native", help="nvcc's -arch, such as sm_90")
    parser.add_argument("--build-dir", type=Path, default=programs.BUILD_DIR)
    parser.add_argument("--build-only", action="store_true")
    args = parser.parse_args()

    version, data = find_flashinfer()
    program = programs.program_path("bench", args.build_dir, args.arch, version)
    if not program.exists():
        # FlashInfer's own JIT compiles with fast math.
        peer_flags = ["-use_fast_math", "-w", f"-I{data}/include", f"-I{data}/spdlog/include"]
        programs.build(program, args.arch, {"bench.cu": [], "peer.cu": peer_flags})
    if args.build_only:
        return

    device, rows = programs.run([program])
    print(f"{device['device']}, FlashInfer {version}, microseconds a call")
    print(f"{'tokens':>6}", *(f"{name[:-3]:>9}" for name in _COLUMNS), "peer/ours")
    for row in rows:
        row["peer_us"] = min(row["peer_pdl_us"], row["peer_no_pdl_us"])
        times = (f"{row[name]:9.2f}" for name in _COLUMNS)
        print(f"{row['tokens']:6}", *times, f"{row['peer_us'] / row['ours_us']:9.2f}")
    if args.json:
        versions = {"cuda": device["cuda"], "flashinfer": version}
        report = {"device": device["device"], "versions": versions, "rows": rows}
        args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
