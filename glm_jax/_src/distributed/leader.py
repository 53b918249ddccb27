"""Rank 0's side of a job: it gathers the followers, sends them calls, and watches them."""

import atexit
import contextlib
import json
import logging
import pickle
import secrets
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import wait
from typing import Any

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError, RankError
from glm_jax._src.distributed import devices, process
from glm_jax._src.distributed.channel import Channel, Message, cluster_key

logger = logging.getLogger(__name__)

# After a failure, the time that rank 0 has to fail its requests and close, before it is ended.
GRACE_SECONDS = 5.0
# A dead rank also breaks its peers' collectives. Wait for all reports, to name the dead one.
_SETTLE_SECONDS = 0.3
_STOP_SECONDS = 60.0
# Without a heartbeat for this long, a rank is lost. A native call can hold up the beats, above all
# during loading. Both are below the 100 s after which jax aborts every rank.
SILENCE_SECONDS = 30.0
LOADING_SILENCE_SECONDS = 80.0
_SILENT = b"silent"


class Followers:
    """Every rank but 0. When one is lost, all the others are ended."""

    def __init__(self, config: EngineConfig, make_runner: Callable[..., Any]) -> None:
        """Returns when all have joined."""
        self.failure: RankError | None = None
        self._config = config
        self._per_host = devices.ranks_per_host(config)
        self._channels: dict[int, Channel] = {}
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._sending = threading.Lock()
        self._failing = threading.Lock()
        self._trouble = threading.Event()
        self._stop_by = float("inf")
        self._watcher = threading.Thread(target=self._watch, name="watch-ranks", daemon=True)
        self._forced_exit = threading.Timer(GRACE_SECONDS, self._exit_by_force)
        self._forced_exit.daemon = True

        several = config.nnodes > 1
        address = config.master_addr if several else "127.0.0.1"
        key = cluster_key().hex() if several else secrets.token_hex(32)
        with _listen(address, config.master_port if several else 0) as listener:
            with _listen(address, 0) as probe:
                host = f"[{address}]" if ":" in address else address
                self.coordinator = f"{host}:{probe.getsockname()[1]}"
            job = process.Job(config, self.coordinator, pickle.dumps(make_runner))
            port = listener.getsockname()[1]
            if several:
                logger.info("Waiting for %d more host(s) at %s:%d", config.nnodes - 1, host, port)
            try:
                for rank in range(1, self._per_host):
                    info = process.RankInfo(address, port, key, 0, rank, None)
                    self._children[rank] = process.spawn(info)
                self._gather(listener, bytes.fromhex(key), job)
            except BaseException as error:
                self._abort(RankError(process.describe_error(error)))
                raise
        self._watcher.start()

    def send(self, kind: Message, body: bytes = b"") -> None:
        with self._sending:
            for channel in self._channels.values():
                with contextlib.suppress(OSError):  # the watcher reports a lost rank
                    channel.send(kind, body)

    def ask_to_stop(self) -> None:
        self._stop_by = time.monotonic() + _STOP_SECONDS
        self.send(Message.STOP)

    def wait_until_stopped(self) -> None:
        self._watcher.join()
        process.reap(self._children.values(), _STOP_SECONDS)

    def wait_for_cause(self) -> None:
        """After an error on rank 0, gives a follower that caused it time to show in `failure`."""
        if self._trouble.wait(_SETTLE_SECONDS):
            self._watcher.join()

    def end(self, error: BaseException) -> None:
        """Ends every follower. Unless one of them failed first, `error` is given as the cause."""
        self._abort(RankError(f"rank 0 failed: {process.describe_error(error)}"))
        self._forced_exit.cancel()
        if devices.is_in_grid():
            # jax would wait at exit for the ranks that are gone.
            atexit.register(process.exit_now, 1)

    def _gather(self, listener: socket.socket, key: bytes, job: process.Job) -> None:
        deadline = time.monotonic() + devices.JOIN_SECONDS
        ranks = range(1, devices.rank_count(self._config))
        while missing := [rank for rank in ranks if rank not in self._channels]:
            ready = wait([listener, *self._channels.values()], 0.1)  # type: ignore[arg-type,list-item]
            for rank, channel in self._channels.items():
                if channel in ready and (event := channel.receive())[0] is not Message.HEARTBEAT:
                    raise RankError(self._explain(rank, *event))
            for rank in missing:
                if rank in self._children and self._children[rank].poll() is not None:
                    raise RankError(self._explain(rank, None, b""))
            if listener in ready:
                self._admit(listener, key, job, missing)
            elif time.monotonic() > deadline:
                raise RankError(
                    f"{self._name(missing[0])} did not join in {devices.JOIN_SECONDS} seconds"
                )

    def _admit(
        self, listener: socket.socket, key: bytes, job: process.Job, missing: list[int]
    ) -> None:
        link, peer = listener.accept()
        try:
            channel = Channel(link, key, accepting=True)
        except (AuthenticationError, EOFError, OSError):
            logger.warning("Refused a connection from %s, which lacks this job's key", peer[0])
            return
        kind, body = channel.receive()
        if kind is Message.HELLO:
            host, index, versions = json.loads(body)
            rank = host * self._per_host + index
            if versions != devices.versions():
                reason = f"host {host} has {versions}, and host 0 has {devices.versions()}"
            elif rank not in missing:
                reason = f"--node-rank {host} is taken, or not below host 0's --nnodes"
            else:
                self._channels[rank] = channel
                with contextlib.suppress(OSError):
                    channel.send(Message.WELCOME, pickle.dumps(job))
                return
            logger.warning("Refused a host: %s", reason)
            channel.tell(Message.ABORT, [reason, []])
        channel.close()

    def _watch(self) -> None:
        running = {channel: rank for rank, channel in self._channels.items()}
        events: dict[int, tuple[Message | None, bytes]] = {}
        settled = float("inf")
        patience = dict.fromkeys(running, LOADING_SILENCE_SECONDS)
        while running and (now := time.monotonic()) < min(settled, self._stop_by):
            ready: list[Any] = wait(list(running), min(settled - now, 1.0))  # type: ignore[arg-type]
            # A pause of this process is not the others' silence.
            waited = min(time.monotonic() - now, 2.0)
            for channel in list(running):
                patience[channel] -= waited
                if channel in ready:
                    kind, body = channel.receive()
                elif patience[channel] > 0:
                    continue
                else:
                    kind, body = None, _SILENT
                if kind is Message.HEARTBEAT:
                    loaded = json.loads(body)
                    patience[channel] = SILENCE_SECONDS if loaded else LOADING_SILENCE_SECONDS
                    continue
                rank = running.pop(channel)
                if kind is not Message.FINISHED:
                    events[rank] = kind, body
                    settled = min(settled, time.monotonic() + _SETTLE_SECONDS)
                    self._trouble.set()
        if self.failure is not None or not (events or running):
            return
        self._trouble.set()
        lost = sorted(rank for rank, (kind, _) in events.items() if kind is None)
        if events:
            blamed = lost or [next(iter(events))]
            reason = "; ".join(self._explain(rank, *events[rank]) for rank in blamed)
        else:
            reason = f"{self._name(min(running.values()))} did not stop when asked"
        self._abort(RankError(reason), lost)

    def _explain(self, rank: int, kind: Message | None, body: bytes) -> str:
        if kind is Message.FAILED:
            return f"{self._name(rank)} failed: {json.loads(body)}"
        if body == _SILENT:
            return f"{self._name(rank)} stopped answering: its process is suspended or frozen"
        if child := self._children.get(rank):
            with contextlib.suppress(subprocess.TimeoutExpired):
                return f"{self._name(rank)} {process.describe_exit(child.wait(1))}"
        return f"{self._name(rank)} died or cannot be reached"

    def _name(self, rank: int) -> str:
        where = f" on host {rank // self._per_host}" if self._config.nnodes > 1 else ""
        return f"rank {rank}{where}"

    def _abort(self, failure: RankError, lost: list[int] | None = None) -> None:
        with self._failing:
            if self.failure is not None:
                return
            self.failure = failure
            if threading.current_thread() is self._watcher:
                self._forced_exit.start()
            # A follower that has stopped reading can hold up a call, and the lock, for ever.
            if self._sending.acquire(timeout=1):
                for channel in self._channels.values():
                    channel.limit_waits(1)
                    channel.tell(Message.ABORT, [str(failure), lost or []])
                self._sending.release()
            for rank, child in self._children.items():
                if rank not in self._channels:
                    child.kill()
            process.reap(self._children.values(), 1)
            # Other hosts must read the cause before jax tells them that its coordinator is gone.
            time.sleep(_SETTLE_SECONDS if self._config.nnodes > 1 else 0)

    def _exit_by_force(self) -> None:
        process.reap(self._children.values(), 0)
        process.print_error(str(self.failure))
        process.exit_now(1)


def _listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, backlog=128)
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"cannot listen on --master-addr {address}, --master-port {port}, which must be an "
            f"address of host 0 and a free port ({error})"
        ) from None
