"""Runs a server as a child process, on a free loopback port."""

import contextlib
import dataclasses
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path

_START_SECONDS = 3600
_STOP_SECONDS = 200


@dataclasses.dataclass(frozen=True)
class RunningServer:
    url: str
    process: subprocess.Popen


@contextlib.contextmanager
def running_server(command: Sequence[str], log: Path) -> Iterator[RunningServer]:
    """Adds `--port` to the command, waits for /health, and ends the server afterwards."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with log.open("w") as output:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=output, stderr=output)
    server = RunningServer(f"http://127.0.0.1:{port}", process)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _is_healthy(server.url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(
                    f"The server did not start. {log} ends:\n{log.read_text()[-2000:]}"
                )
            time.sleep(0.2)
        yield server
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        process.kill()
        process.wait()


def _is_healthy(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
