"""Replays a multi-turn agent workload with AIPerf, and compares fused against a baseline.

    python scripts/replay_agents.py --output results -- scripts/serve.sh nvidia/GLM-5.2-NVFP4

The command after `--` starts a server. Each run of each point gets a fresh one, with `--port` and
`--moe-finalize` added. The baseline is the unfused server, or another engine at `--against URL`.
It runs before and after the candidate, which shows the noise.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compare_serving import RECORDS_FILE, compare, read_turns, write_report
from serving.process import running_server

RUNS = ("baseline", "candidate", "repeat")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", nargs="+", help="the command that starts the server")
    parser.add_argument("--output", type=Path, required=True, help="a new folder for the results")
    parser.add_argument("--against", metavar="URL", help="a running server to use as the baseline")
    parser.add_argument("--tokenizer", help="folder or Hub id; by default the served model's")
    parser.add_argument("--device", help="the servers' hardware, to record in the JSON")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 4, 8, 16])
    for name, default, description in [
        ("--context", 60_000, "tokens that each conversation starts with"),
        ("--turns", 20, "turns in a conversation"),
        ("--input-tokens", 2_000, "new tokens in each turn"),
        ("--output-tokens", 440, "tokens in each reply"),
        ("--conversations", 2, "conversations that each agent has, one after another"),
    ]:
        parser.add_argument(name, type=int, default=default, help=f"{description} ({default})")
    return parser.parse_args()


@contextlib.contextmanager
def server_for(run: str, args: argparse.Namespace, folder: Path) -> Iterator[str]:
    if run != "candidate" and args.against:
        yield args.against.rstrip("/")
        return
    finalize = "fused" if run == "candidate" else "unfused"
    with running_server(
        [*args.command, "--moe-finalize", finalize], folder / "server.log"
    ) as server:
        yield server.url


def served_model(url: str) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', '')}"}
    try:
        with urllib.request.urlopen(urllib.request.Request(f"{url}/v1/models", None, headers)) as r:
            return json.load(r)["data"][0]
    except OSError as error:
        raise SystemExit(f"Cannot list the models at {url}: {error}") from None


def replay(url: str, concurrency: int, args: argparse.Namespace, folder: Path) -> None:
    model, conversations = served_model(url), concurrency * args.conversations
    # Every run must build its prompts with one tokenizer, so the first server's is kept.
    args.tokenizer = args.tokenizer or model.get("root") or model["id"]
    settings = {
        "--url": url,
        "--model": model["id"],
        "--tokenizer": args.tokenizer,
        "--endpoint-type": "chat",
        "--concurrency": concurrency,
        "--conversation-num": conversations,
        "--num-dataset-entries": conversations,
        "--conversation-turn-mean": args.turns,
        "--user-context-prompt-length": args.context,
        "--isl": args.input_tokens,
        "--osl": args.output_tokens,
        "--extra-inputs": "ignore_eos:true",
        "--random-seed": concurrency,
        # A marker that differs between runs, so that a server that stays up reuses nothing.
        "--cache-bust": "first_turn_prefix",
        "--artifact-dir": folder,
        "--ui-type": "none",
    }
    if key := os.environ.get("OPENAI_API_KEY"):
        settings["--api-key"] = key
    command = ["aiperf", "profile", "--streaming", "--use-server-token-count", "--no-gpu-telemetry"]
    command += [str(word) for setting in settings.items() for word in setting]
    with (folder / "aiperf.log").open("w") as log:
        if subprocess.run(command, stdout=log, stderr=log).returncode:
            raise SystemExit(f"AIPerf failed. See {log.name}.")
    finished, expected = len(read_turns(folder / RECORDS_FILE)), conversations * args.turns
    print(f"{folder}: {finished} of {expected} turns finished", flush=True)


def main() -> None:
    args = parse_arguments()
    if not shutil.which("aiperf"):
        raise SystemExit("aiperf is not on the PATH. Install it with `uv tool install aiperf`.")
    if any((args.output / run).exists() for run in RUNS):
        raise SystemExit(f"{args.output} already holds a replay. Choose another --output.")
    for concurrency in args.concurrency:
        for run in RUNS:
            folder = args.output / run / f"concurrency-{concurrency}"
            folder.mkdir(parents=True)
            with server_for(run, args, folder) as url:
                replay(url, concurrency, args, folder)
    write_report(compare(*(args.output / run for run in RUNS)), args.output, args.device)


if __name__ == "__main__":
    main()
