"""Has Prometheus scrape a server under load, and runs every query of some Grafana dashboards.

    python scripts/check_dashboard.py http://127.0.0.1:8000 scripts/deploy/grafana.json

It fails if a query returns no number. The `prometheus` program must be on the PATH.
"""

import argparse
import asyncio
import json
import math
import socket
import string
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import soak_server
from yarl import URL


def queries(node: Any, model: str) -> Iterator[str]:
    """Every query of a dashboard, with Grafana's variables filled in."""
    if isinstance(node, dict) and "expr" in node:
        values = {"model_name": model, "__rate_interval": "1m", "job": ".*", "instance": ".*"}
        yield string.Template(node["expr"]).safe_substitute(values)
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from queries(child, model)


async def check(url: str, prometheus: str, dashboards: list[Path], seconds: float) -> bool:
    await soak_server.soak(url, seconds, 4)
    async with aiohttp.ClientSession(raise_for_status=True) as session:

        async def ask(query: str) -> list[dict[str, Any]]:
            async with session.get(f"{prometheus}/api/v1/query", params={"query": query}) as reply:
                return (await reply.json())["data"]["result"]

        if not (series := await ask("vllm:num_requests_running")):
            raise SystemExit(f"Prometheus has scraped nothing from {url}.")
        all_answer = True
        for path in dashboards:
            found = list(queries(json.loads(path.read_bytes()), series[0]["metric"]["model_name"]))
            empty = [
                query
                for query in found
                if not any(math.isfinite(float(row["value"][1])) for row in await ask(query))
            ]
            print(f"{path}: {len(found) - len(empty)} of {len(found)} queries return data")
            print(*(f"  nothing from {query}\n" for query in empty), sep="", end="")
            all_answer &= bool(found) and not empty
    return all_answer


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url")
    parser.add_argument("dashboards", type=Path, nargs="+")
    parser.add_argument("--seconds", type=float, default=30, help="of load")
    args = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    job = {"job_name": "glm-jax", "static_configs": [{"targets": [URL(args.url).authority]}]}
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "prometheus.yml")
        config.write_text(
            json.dumps({"global": {"scrape_interval": "2s"}, "scrape_configs": [job]})
        )
        flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}", "--log.level=error"]
        with subprocess.Popen(["prometheus", *flags, f"--web.listen-address={address}"]) as process:
            try:
                good = asyncio.run(
                    check(args.url, f"http://{address}", args.dashboards, args.seconds)
                )
            finally:
                process.terminate()
    raise SystemExit(not good)


if __name__ == "__main__":
    main()
