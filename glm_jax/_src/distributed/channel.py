"""The control channel between rank 0 and one follower.

Calls travel pickled, so each end first proves that it holds the job's key. Nothing is read from a
peer before that, and rank 0 reads only JSON even after it.
"""

import contextlib
import enum
import json
import os
import secrets
import socket
import struct
import tempfile
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

from glm_jax._src.core.errors import ConfigError

KEY_VARIABLE = "GLM_JAX_CLUSTER_KEY"

_HANDSHAKE_SECONDS = 10
# A host that loses power closes nothing, so the kernel probes it.
_SILENCE_SECONDS = 15


class Message(enum.Enum):
    # From a follower, as JSON.
    HELLO = b"h"
    FAILED = b"f"
    FINISHED = b"b"
    # Sent every second, with whether the rank has loaded.
    HEARTBEAT = b"p"
    # From rank 0. WELCOME, CALL and MASKS are pickled.
    WELCOME = b"w"
    CALL = b"c"
    MASKS = b"m"
    STOP = b"s"
    ABORT = b"a"


class Channel:
    """Ordered messages over an authenticated TCP connection."""

    def __init__(self, link: socket.socket, key: bytes, *, accepting: bool) -> None:
        """Raises AuthenticationError, EOFError or OSError unless the peer holds `key`."""
        link.setblocking(True)
        _detect_silence(link)
        self._socket = link
        self._connection = Connection(os.dup(link.fileno()))
        steps: list[Callable[[Connection, bytes], None]] = [deliver_challenge, answer_challenge]
        try:
            # A follower waits its turn for as long as it takes; a stranger does not hold up rank 0.
            self.limit_waits(_HANDSHAKE_SECONDS if accepting else 0)
            for step in steps if accepting else reversed(steps):
                step(self._connection, key)
            self.limit_waits(0)
        except BaseException as error:
            self.close()
            if isinstance(error, AssertionError):  # Python 3.11's word for a malformed challenge
                raise AuthenticationError("the peer is no rank of glm-jax") from None
            raise

    def send(self, kind: Message, body: bytes = b"") -> None:
        self._connection.send_bytes(kind.value + body)

    def tell(self, kind: Message, value: Any = None) -> None:
        """Sends JSON if the peer is still there. Its absence shows at the next `receive`."""
        with contextlib.suppress(OSError):
            self.send(kind, json.dumps(value).encode())

    def receive(self) -> tuple[Message | None, bytes]:
        """The next message, or None once the peer is gone."""
        try:
            data = self._connection.recv_bytes()
        except (EOFError, OSError):
            return None, b""
        return Message(data[:1]), data[1:]

    def limit_waits(self, seconds: int) -> None:
        """0 means no limit."""
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._connection.close()
        self._socket.close()


def cluster_key() -> bytes:
    """The secret that the hosts of a job share: from the environment, or the user's key file."""
    if value := os.environ.get(KEY_VARIABLE):
        return value.encode()
    path = key_file()
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Linked when whole, so hosts that share a home folder and start at once agree.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
                print(secrets.token_hex(32), file=draft, flush=True)
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, path)
        key = path.read_bytes().strip()
    except OSError as error:
        raise ConfigError(f"cannot use the key file ({error}); set {KEY_VARIABLE}") from None
    if not key:
        raise ConfigError(f"the key file {path} is empty; delete it, or set {KEY_VARIABLE}")
    return key


def key_file() -> Path:
    root = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    return root / "glm-jax" / "cluster-key"


def _detect_silence(link: socket.socket) -> None:
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (
        ("TCP_NODELAY", 1),
        ("TCP_KEEPIDLE", 5),
        ("TCP_KEEPINTVL", 2),
        ("TCP_USER_TIMEOUT", _SILENCE_SECONDS * 1000),
    ):
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
