"""What the greediest clients cost an ordinary stream, and how that grows with their size.

    python scripts/bench_greedy.py FOLDER --json greedy.json

FOLDER holds GLM-5.x's config.json and tokenizer.json. Each client meets a new server, under a cap
on memory, at its full size and at a tenth. A stand-in takes the model's place. Another process
reads one stream, and calls /health and /tokenize on new connections.
"""

import argparse
import asyncio
import contextlib
import http.client
import json
import multiprocessing
import os
import platform
import random
import resource
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from serving import greedy_clients, stand_in
from serving.process import running_server

MAX_WAIT_SECONDS = 0.25
# Ten times the size may cost this many times as much, above what the measurement can resolve.
MAX_GROWTH = 15
RESOLUTION = {"seconds": 0.1, "server_cpu_seconds": 0.1, "added_mib": 4}


def watch(url: str, pipe: Connection) -> None:
    """Runs until the pipe says stop, and sends back the longest waits."""
    waits = dict.fromkeys(["stream", "/health", "/tokenize"], 0.0)
    host, faults, token_ids, stop = url.removeprefix("http://"), [], [], threading.Event()

    def probe(method: str, path: str, body: str | None, statuses: tuple[int, ...]) -> None:
        while not stop.wait(0.05):
            start = time.perf_counter()
            try:
                with contextlib.closing(http.client.HTTPConnection(host, timeout=60)) as link:
                    link.request(method, path, body)
                    if (status := link.getresponse().status) not in statuses:
                        faults.append(f"{path} got {status}")
            except OSError as error:
                faults.append(f"{path}: {error!r}")
            waits[path] = max(waits[path], time.perf_counter() - start)

    probes = [
        threading.Thread(target=probe, args=("GET", "/health", None, (200,))),
        threading.Thread(target=probe, args=("POST", "/tokenize", '{"prompt":"hi"}', (200, 503))),
    ]
    body = {"prompt": "a", "max_tokens": 200_000, "stream": True, "return_token_ids": True}
    with contextlib.closing(http.client.HTTPConnection(host, timeout=60)) as link:
        link.request("POST", "/v1/completions", json.dumps(body))
        lines = (line for line in link.getresponse() if line.startswith(b"data: {"))
        for thread in probes:
            thread.start()
        pipe.send("ready")
        last = time.perf_counter()
        for line in lines:
            waits["stream"] = max(waits["stream"], -last + (last := time.perf_counter()))
            token_ids += json.loads(line[6:])["choices"][0]["token_ids"]
            if pipe.poll():
                break
    stop.set()
    for thread in probes:
        thread.join()
    if not pipe.poll() or token_ids != stand_in.reply_ids()[: len(token_ids)]:
        faults.append("the ordinary stream lost tokens")
    pipe.send((waits, faults))


async def run_client(client: Any, url: str, scale: float, server: psutil.Process) -> dict[str, Any]:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        target = greedy_clients.Target(url, session, random.Random(0), scale, hold_seconds=5)
        rss, cpu, start = server.memory_info().rss, sum(server.cpu_times()[:2]), time.perf_counter()
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # Resets the peak.
        outcome = await client(target)
        seconds, cpu = time.perf_counter() - start, sum(server.cpu_times()[:2]) - cpu
    status = Path(f"/proc/{server.pid}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) << 10
    return {
        "outcome": outcome,
        "seconds": round(seconds, 2),
        "server_cpu_seconds": round(cpu, 2),
        "added_mib": round((peak - rss) / 2**20, 1),
    }


def measure(client: Any, scale: float, folder: Path, cap_mib: int, log: Path) -> dict[str, Any]:
    limits = f"ulimit -d {cap_mib << 10}"
    limits += " && ulimit -n 1024" if client is greedy_clients.request_flood else ""
    command = ["sh", "-c", f'{limits} && exec "$@"', "sh", sys.executable, stand_in.__file__]
    with running_server([*command, "serve", str(folder)], log) as server:
        ours, theirs = multiprocessing.Pipe()
        watcher = multiprocessing.Process(target=watch, args=(server.url, theirs), daemon=True)
        watcher.start()
        theirs.close()
        ours.recv()
        costs = asyncio.run(
            run_client(client, server.url, scale, psutil.Process(server.process.pid))
        )
        time.sleep(0.5)  # Hanging up has its cost too.
        ours.send("stop")
        waits, faults = ours.recv()
    faults += [
        f"{what} waited {s:.2f} s"
        for what, s in waits.items()
        if s > MAX_WAIT_SECONDS and what != "/tokenize"
    ]
    faults += ["the server logged a traceback"] * ("Traceback" in log.read_text())
    longest = {f"{what.strip('/')}_wait_ms": round(1e3 * s) for what, s in waits.items()}
    return {"client": client.__name__, "scale": scale, **costs, **longest, "faults": faults}


def main() -> None:
    names = {client.__name__: client for client in greedy_clients.CLIENTS}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--clients", nargs="+", choices=names, default=list(names))
    parser.add_argument("--memory-cap-mib", type=int, default=1536, help="on the server's data")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8192, hard), hard))
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.clients:
            tenth, full = (
                measure(names[name], scale, args.folder, args.memory_cap_mib, Path(scratch, "log"))
                for scale in (0.1, 1)
            )
            for cost, least in RESOLUTION.items():
                if full[cost] > MAX_GROWTH * max(tenth[cost], least):
                    full["faults"].append(f"{cost} grew from {tenth[cost]} to {full[cost]}")
            rows += [tenth, full]
            print(json.dumps(tenth), json.dumps(full), sep="\n", flush=True)
    if args.json:
        report = {
            "device": f"{os.cpu_count()} cores, {platform.machine()}",
            "versions": {"python": platform.python_version(), "aiohttp": aiohttp.__version__},
            "rows": rows,
        }
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    raise SystemExit(any(row["faults"] for row in rows))


if __name__ == "__main__":
    main()
