"""Streams completions side by side and prints when their tokens arrived.

It is a process of its own, so that it takes no time from the server's interpreter. Standard input
holds {"url", "bodies"} as JSON.
"""

import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def stream(url: str, body: dict[str, Any]) -> dict[str, Any]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with direct.open(request, timeout=600) as response:
        lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    events = [(arrival, json.loads(line[len("data: ") :])) for arrival, line in lines]
    if "error" in events[-1][1]:
        raise SystemExit(events[-1][1]["error"]["message"])
    return {
        "progress": [(arrival, event["usage"]["completion_tokens"]) for arrival, event in events],
        "text": "".join(event["choices"][0]["text"] for _, event in events),
    }


if __name__ == "__main__":
    job = json.load(sys.stdin)
    with ThreadPoolExecutor(len(job["bodies"])) as pool:
        json.dump(list(pool.map(lambda body: stream(job["url"], body), job["bodies"])), sys.stdout)
