"""Compares two runs of OpenAI-compatible servers, turn by turn, from AIPerf's records.

    python scripts/compare_serving.py BASELINE CANDIDATE --repeat BASELINE_AGAIN --output DIR

A run is a profile_export.jsonl, or a folder with such files anywhere below it. Files at the same
relative path are one point, such as one concurrency. Ratios are candidate over baseline, so a
ratio below 1 is faster.
"""

import argparse
import collections
import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

RECORDS_FILE = "profile_export.jsonl"
MEASURES = {"decode": "Decode time", "latency": "Whole latency"}
CHANGE, NOISE = "candidate / baseline", "baseline / baseline"
# With fewer values, not even their whole range is a 95% interval for the median.
MIN_PAIRS = 6
_RESAMPLES = 4000
_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}

Row = dict[str, Any]
# The conversation, the turn, and how often that turn was sent before in the run.
TurnKey = tuple[str, int, int]


class Turn(NamedTuple):
    decode: float
    latency: float
    output_tokens: int | None


def read_turns(path: Path) -> dict[TurnKey, Turn]:
    """The turns that were measured and finished."""
    try:
        records = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        records.sort(key=lambda record: record["metadata"]["request_start_ns"])
    except (ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{path} does not hold AIPerf's per-request records: {error!r}") from None
    turns, seen = {}, collections.Counter[tuple[str, int]]()
    for record in records:
        about, metrics = record["metadata"], record.get("metrics") or {}
        if about.get("benchmark_phase") == "warmup":
            continue
        turn = (str(about.get("conversation_id") or about["session_num"]), about["turn_index"] or 0)
        seen[turn] += 1
        timed = "request_latency" in metrics and "time_to_first_token" in metrics
        if timed and not record.get("error") and not about.get("was_cancelled"):
            latency, first_token = (
                metrics[name]["value"] * _MILLISECONDS[metrics[name]["unit"]]
                for name in ("request_latency", "time_to_first_token")
            )
            length = metrics.get("output_sequence_length", {}).get("value")
            turns[*turn, seen[turn] - 1] = Turn(latency - first_token, latency, length)
    return turns


def median_ratio(baseline: np.ndarray, candidate: np.ndarray) -> Row:
    """The median of the pairs' ratios, with a 95% interval from resampling whole pairs."""
    # A reply that came in one piece has no decode time.
    usable = (baseline > 0) & (candidate > 0)
    ratios = candidate[usable] / baseline[usable]
    if len(ratios) < MIN_PAIRS:
        return {"ratio": None, "low": None, "high": None, "verdict": "too few turns"}
    rng = np.random.default_rng(0)
    medians = [np.median(rng.choice(ratios, len(ratios))) for _ in range(_RESAMPLES)]
    low, high = np.percentile(medians, [2.5, 97.5]).tolist()
    verdict = "faster" if high < 1 else "slower" if low > 1 else "no change"
    return {"ratio": float(np.median(ratios)), "low": low, "high": high, "verdict": verdict}


def compare_files(baseline_file: Path, candidate_file: Path) -> Row:
    baseline, candidate = read_turns(baseline_file), read_turns(candidate_file)
    pairs = [(baseline[key], candidate[key]) for key in sorted(baseline.keys() & candidate.keys())]
    if not pairs:
        raise SystemExit(
            f"No streamed turn finished in both {baseline_file} and {candidate_file}. "
            "Run AIPerf with --streaming and the same --random-seed."
        )
    row: Row = {
        "pairs": len(pairs),
        "unpaired": len(baseline) + len(candidate) - 2 * len(pairs),
        "unequal_lengths": sum(a.output_tokens != b.output_tokens for a, b in pairs),
    }
    for measure in MEASURES:
        times = np.array([[getattr(turn, measure) for turn in pair] for pair in pairs])
        row[measure] = median_ratio(times[:, 0], times[:, 1])
    return row


def find_points(run: Path) -> dict[str, Path]:
    if run.is_file():
        return {".": run}
    points = {str(path.parent.relative_to(run)): path for path in run.rglob(RECORDS_FILE)}
    if not points:
        raise SystemExit(f"There is no {RECORDS_FILE} at {run}.")
    return points


def compare(baseline: Path, candidate: Path, repeat: Path | None) -> list[Row]:
    baselines, candidates = find_points(baseline), find_points(candidate)
    repeats = find_points(repeat) if repeat else {}
    for run, points in [(candidate, candidates), (repeat, repeats)]:
        if points and points.keys() != baselines.keys():
            raise SystemExit(f"{run} has {sorted(points)}, but {baseline} has {sorted(baselines)}.")
    rows = []
    for point in sorted(baselines, key=_numbers_in_order):
        change = compare_files(baselines[point], candidates[point])
        rows.append({"point": point, "comparison": CHANGE, **change})
        if repeats:
            noise = compare_files(baselines[point], repeats[point])
            rows.append({"point": point, "comparison": NOISE, **noise})
            for measure in MEASURES:
                _discount_noise(change[measure], noise[measure])
    return rows


def _numbers_in_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def _discount_noise(change: Row, noise: Row) -> None:
    """An interval covers the scatter between turns, not the drift between two runs."""
    comparable = change["verdict"] in ("faster", "slower") and noise["ratio"] is not None
    if comparable and abs(np.log(change["ratio"])) <= abs(np.log(noise["ratio"])):
        change["verdict"] = "within noise"


def format_table(rows: list[Row]) -> str:
    def cell(result: Row) -> str:
        if result["ratio"] is None:
            return result["verdict"]
        return "{ratio:.3f} ({low:.3f} to {high:.3f}) {verdict}".format(**result)

    lines = [["Point", "Comparison", "Pairs", "Unpaired", *MEASURES.values()], ["---"] * 6]
    for row in rows:
        counts = [str(row[name]) for name in ("point", "comparison", "pairs", "unpaired")]
        lines.append(counts + [cell(row[measure]) for measure in MEASURES])
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    if unequal := sum(row["unequal_lengths"] for row in rows):
        table += f"\nIn {unequal} pairs the replies differ in length. Send ignore_eos.\n"
    return table


def plot(rows: list[Row], path: Path) -> None:
    points = list(dict.fromkeys(row["point"] for row in rows))
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (measure, title) in zip(figure.subplots(1, 2, sharey=True), MEASURES.items()):
        for comparison, shift, color in [(CHANGE, -0.06, "tab:blue"), (NOISE, 0.06, "tab:gray")]:
            shown = [r for r in rows if r["comparison"] == comparison and r[measure]["ratio"]]
            x = [points.index(row["point"]) + shift for row in shown]
            ratio, low, high = (
                [r[measure][key] for r in shown] for key in ("ratio", "low", "high")
            )
            axes.vlines(x, low, high, color=color)
            axes.plot(x, ratio, "o", color=color, label=comparison)
        axes.axhline(1, color="black", linewidth=0.6)
        axes.set_xticks(range(len(points)), points)
        axes.set(title=title, xlim=(-0.5, len(points) - 0.5))
    figure.axes[0].set_ylabel("Median ratio and 95% interval (lower is faster)")
    figure.axes[0].legend()
    figure.savefig(path, dpi=150)


def write_report(rows: list[Row], folder: Path, device: str | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    report = {"device": device, "versions": {"numpy": version("numpy")}, "rows": rows}
    (folder / "comparison.json").write_text(json.dumps(report, indent=2) + "\n")
    (folder / "comparison.md").write_text(format_table(rows))
    plot(rows, folder / "comparison.png")
    print(format_table(rows), end="")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("baseline", type=Path)
    parser.add_argument("candidate", type=Path)
    parser.add_argument("--repeat", type=Path, help="a second run of the baseline, for the noise")
    parser.add_argument(
        "--output", type=Path, default=Path(), help="folder for comparison.md, .json and .png"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the JSON here")
    parser.add_argument("--device", help="the servers' hardware, to record in the JSON")
    args = parser.parse_args(argv)
    write_report(compare(args.baseline, args.candidate, args.repeat), args.output, args.device)
    if args.json:
        args.json.write_bytes((args.output / "comparison.json").read_bytes())


if __name__ == "__main__":
    main()
