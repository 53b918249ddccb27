"""Runs commands that start rank processes, and checks how every one of them ends."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Host:
    """One `python ARGS` on CPU, its output in files, and the rank processes that it starts."""

    def __init__(self, folder, name, *args, **environment):
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        self._ranks = {}
        defaults = {"JAX_PLATFORMS": "cpu", "XDG_CONFIG_HOME": str(folder)}
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = psutil.Popen(
                [sys.executable, *map(str, args)],
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env={**os.environ, **defaults, **environment},
            )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def errors(self):
        prefix = "glm-jax: error: "
        return [line.split(prefix)[1] for line in self.stderr.splitlines() if prefix in line]

    def ranks(self):
        """This host's rank processes in order, as far as they have been seen."""
        if self.process.poll() is None:
            for child in self.process.children():
                self._ranks.setdefault(child.pid, child)
        return [self.process, *(self._ranks[pid] for pid in sorted(self._ranks))]

    def wait_until(self, condition):
        def done():
            self.ranks()
            assert condition() or self.process.poll() is None, self.stderr
            return condition()

        wait_for(done)

    def finish(self, seconds=240):
        """The exit status, once no rank is left running."""
        wait_for(lambda: not any(map(is_running, self.ranks())), seconds)
        assert "Traceback" not in self.stderr, self.stderr
        return self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for rank in self.ranks():
            if is_running(rank):
                rank.kill()
        self.process.wait()
