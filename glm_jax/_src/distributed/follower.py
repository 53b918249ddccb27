"""A follower's side of a job: it makes every call that rank 0 sends, and ends when the job does."""

import dataclasses
import json
import logging
import pickle
import queue
import socket
import subprocess
import sys
import threading
import time
from multiprocessing import AuthenticationError
from typing import Any, NoReturn

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import RankError
from glm_jax._src.core.logs import log_to_stderr
from glm_jax._src.distributed import devices, process
from glm_jax._src.distributed.channel import KEY_VARIABLE, Channel, Message, cluster_key, key_file

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0


def follow(config: EngineConfig) -> NoReturn:
    """Runs this host's ranks of host 0's job, with host 0's settings, and exits with the job."""
    key = cluster_key().hex()
    info = process.RankInfo(
        config.master_addr, config.master_port, key, config.node_rank, 0, config.model
    )
    logger.info("Joining host 0 at %s:%d", info.address, info.port)
    _Follower(info, patience=devices.JOIN_SECONDS).run()


def run_child() -> NoReturn:
    try:
        info = process.RankInfo(**json.load(sys.stdin))
        follower = _Follower(info, patience=0)
    except (RankError, ValueError) as error:
        # Whoever started this rank has failed, and has said why.
        logger.debug("Could not join: %s", error)
        process.exit_now(1)
    log_to_stderr("warning", prefix=f"[rank {follower.rank}] ")
    follower.run()


class _Follower:
    def __init__(self, info: process.RankInfo, patience: float) -> None:
        self._info = info
        self._channel = _connect(info, patience)
        self._channel.tell(Message.HELLO, [info.host, info.index_on_host, devices.versions()])
        kind, body = self._channel.receive()
        if kind is not Message.WELCOME:
            raise RankError(json.loads(body)[0] if kind else "host 0 closed the connection")
        self._job: process.Job = pickle.loads(body)
        self.rank = info.host * devices.ranks_per_host(self._job.config) + info.index_on_host
        self._children: list[subprocess.Popen[bytes]] = []
        self._calls: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._masks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._reporting = threading.Lock()
        self._loaded = self._finished = False

    def run(self) -> NoReturn:
        # Listening has a thread of its own, since this one may be stuck in a collective.
        listener = threading.Thread(target=self._listen, name="listen-to-rank-0", daemon=True)
        listener.start()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()
        try:
            self._work()
        except BaseException as error:
            self._report(Message.FAILED, process.describe_error(error))
            # Rank 0 knows the first cause, which this error may only follow from.
            listener.join(10)
            self._exit(process.describe_error(error), [])
        self._finished = True
        self._report(Message.FINISHED)
        process.reap(self._children, 60)
        process.exit_now(0)

    def _work(self) -> None:
        info, job = self._info, self._job
        config = dataclasses.replace(
            job.config, node_rank=info.host, model=info.model or job.config.model
        )
        if info.index_on_host == 0:
            devices.require_gpus(config, devices.gpu_count())
            for index in range(1, devices.ranks_per_host(config)):
                self._start_child(index)
        grid = devices.join_grid(config, self.rank, job.coordinator)
        runner = pickle.loads(job.make_runner)(config, grid)
        self._loaded = True
        threading.Thread(target=self._post_masks, args=[runner], name="masks", daemon=True).start()
        while (call := self._calls.get()) is not None:
            process.invoke(runner, *pickle.loads(call))
        process.close_runner(runner)
        devices.leave_grid()

    def _post_masks(self, runner: Any) -> None:
        """The main thread may be inside the launch of the step that waits for them."""
        while True:
            masks = pickle.loads(self._masks.get())  # First: a tool's runner may take none.
            runner.post_masks(masks)

    def _start_child(self, index: int) -> None:
        child = process.spawn(dataclasses.replace(self._info, index_on_host=index))
        self._children.append(child)

        def report_early_death() -> None:
            # Rank 0 cannot see the death of a rank that has yet to connect.
            if status := child.wait():
                death = f"rank {self.rank + index} {process.describe_exit(status)}"
                self._report(Message.FAILED, death)

        threading.Thread(target=report_early_death, daemon=True).start()

    def _report(self, kind: Message, value: str | bool | None = None) -> None:
        with self._reporting:
            self._channel.tell(kind, value)

    def _beat(self) -> None:
        """A stopped or frozen process keeps its sockets open, and shows only by its silence."""
        while not self._finished:
            self._report(Message.HEARTBEAT, self._loaded)
            time.sleep(_HEARTBEAT_SECONDS)

    def _listen(self) -> None:
        while True:
            kind, body = self._channel.receive()
            if kind in (Message.CALL, Message.STOP):
                self._calls.put(body if kind is Message.CALL else None)
            elif kind is Message.MASKS:
                self._masks.put(body)
            elif kind is Message.ABORT:
                self._exit(*json.loads(body))
            elif self._finished:
                return
            else:
                where = " on host 0" if self._job.config.nnodes > 1 else ""
                self._exit(f"rank 0{where} died or cannot be reached", [0])

    def _exit(self, reason: str, lost: list[int]) -> NoReturn:
        # One line a host: its first rank speaks for it, and the second does if the first is dead.
        index = self._info.index_on_host
        if index == 0 or (index == 1 and self.rank - 1 in lost):
            process.print_error(reason)
        process.reap(self._children, 0)
        process.exit_now(1)


def _connect(info: process.RankInfo, patience: float) -> Channel:
    where = f"{info.address}:{info.port}"
    deadline = time.monotonic() + patience
    while True:
        try:
            link = socket.create_connection((info.address, info.port), timeout=10)
            break
        except OSError as error:
            if isinstance(error, socket.gaierror) or time.monotonic() >= deadline:
                raise RankError(f"cannot reach host 0 at {where} ({error})") from None
            time.sleep(0.2)
    try:
        return Channel(link, bytes.fromhex(info.key), accepting=False)
    except AuthenticationError:
        raise RankError(
            f"host 0 at {where} has another key; copy its {key_file()} to this host, "
            f"or set {KEY_VARIABLE} to the same secret on every host"
        ) from None
    except (EOFError, OSError) as error:
        raise RankError(f"{where} did not answer as host 0 of a job ({error!r})") from None
