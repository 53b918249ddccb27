"""Races each hot op against its peers, at the shapes of one TP4 rank of GLM-5.2.

Every module of scripts/op_races with a `race()` is one op. docs/expert-kernels.md has the method,
and docs/attention-kernels.md that of the prefill races.
"""

import argparse
import importlib
import os
import sys
from pathlib import Path

# The peers allocate through torch, beside JAX.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from op_races import harness

from glm_jax._src.tools.bench.report import format_table, write_report

DECODE_OPS = ("attention", "top_k", "experts", "projections")
OPS = (*DECODE_OPS, "prefill_indexer", "prefill_attention", "prefill_experts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--op", action="append", choices=OPS, help="may repeat; default: all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    args = parser.parse_args()
    harness.require_gpu()

    rows, missing = [], []
    for op in args.op or OPS:
        try:
            found = [{"op": op, **row} for row in importlib.import_module(f"op_races.{op}").race()]
        except harness.MissingPeerError as error:
            missing.append(f"{op}: {error}")
            continue
        print(format_table(found), end="\n\n", flush=True)
        rows += found
    write_report(args.json, rows, versions=harness.PEER_VERSIONS)
    if missing:
        sys.exit("\n".join(missing))


if __name__ == "__main__":
    main()
