"""The memory through which ranks exchange: its set-up, its health and its end."""

import functools
import hashlib
import itertools
import json
import math
import socket
import threading
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from glm_jax._src.core.errors import ConfigError, EngineError, KernelUnavailableError, RankError
from glm_jax._src.ops import native

# Kept equal to custom_calls/comm/endpoint.h, which refuses anything beyond them.
_MAX_TOKENS = 128
_MAX_HIDDEN = 24576
_RANK_COUNTS = (1, 2, 4, 8)

DEFAULT_TIMEOUT = 60.0
_MESSAGE_BYTES = 1024

# Ids count up from 0 in every run, so that compiled programs hit the persistent cache. None is
# used twice, because a program that is still loaded holds the addresses of its workspace.
_next_id = 0
_FIRST_REUSABLE_ID = 1 << 32
_reusable_ids_in_use: set[int] = set()
_setup_lock = threading.Lock()


class WorkspaceUnavailable(KernelUnavailableError):
    """The ranks cannot reach each other's memory, or the exchange does not support this shape."""


class Workspace:
    """Peer memory for `fused_allreduce_rms_norm` along one axis of a mesh, on CPU or CUDA.

    Every process of the mesh must construct it together, and it is ready on all of them when any
    returns. All ranks must then make the same calls in the same order, one program at a time.
    Programs that may run concurrently each need a workspace of their own.

    Args:
        mesh: the mesh of the `shard_map` that will make the calls.
        axis_name: the axis to exchange along, of 1, 2, 4 or 8 ranks on one host.
        hidden_size: the width of a row, a multiple of 64.
        timeout: seconds that a call waits for a rank. After that it returns NaN, as all later
            calls do at once, and `check` raises.
        loopback_ranks: for timing on an axis of one device, which then does the loads and stores of
            one rank in this many, and receives its own data from each of the others.

    Raises:
        WorkspaceUnavailable: on every process alike. Pass `workspace=None` to the calls instead.
    """

    def __init__(
        self,
        mesh: Mesh,
        axis_name: str,
        hidden_size: int,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        loopback_ranks: int | None = None,
    ) -> None:
        if axis_name not in mesh.shape:
            raise ConfigError(f"the mesh has no axis {axis_name!r}, only {mesh.axis_names}")
        if not 0 < timeout < 1e9:
            raise ConfigError(f"timeout must be a positive number of seconds, not {timeout}")
        if loopback_ranks is not None and mesh.shape[axis_name] != 1:
            raise ConfigError(
                f"loopback_ranks needs an axis of one device, not {mesh.shape[axis_name]}"
            )
        self.mesh = mesh
        self.axis_name = axis_name
        self.hidden_size = hidden_size
        self.timeout = timeout
        self.is_loopback = loopback_ranks is not None
        self.ranks: int = mesh.shape[axis_name] if loopback_ranks is None else loopback_ranks
        self.platform: str = mesh.devices.flat[0].platform
        self._endpoints: dict[int, Any] = {}  # By flat position in the mesh.
        self._closed = False
        self._require_support()
        with _setup_lock:
            try:
                self._set_up()
            except BaseException:
                self.close()
                raise

    def check(self) -> None:
        """Raises `RankError` if a call gave up on a rank. It never waits for the device.

        Call it after reading a program's results and before trusting them.
        """
        self._require_open()
        for endpoint in self._endpoints.values():
            if failure := endpoint.failure():
                waiting, missing = failure
                names = " and ".join(f"rank {rank}" for rank in missing)
                raise RankError(
                    f"{names} did not answer within {self.timeout:g} s, so rank {waiting} gave up "
                    f"on the exchange along {self.axis_name!r}: a rank died, hung or skipped a call"
                )

    def close(self) -> None:
        """Releases this process's side. Calls that are still waiting give up."""
        self._closed = True
        # All stop before any is freed: ranks in one process write straight to each other's memory.
        for endpoint in self._endpoints.values():
            endpoint.stop()
        for endpoint in self._endpoints.values():
            endpoint.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise EngineError("the workspace is closed")

    def _resolve_axis(self, axis_name: str | tuple[()] | None) -> str | None:
        """The axis that a call with this workspace sums over: None when it has one device."""
        if axis_name not in (None, self.axis_name):
            raise ConfigError(
                f"the workspace exchanges along {self.axis_name!r}, not along {axis_name!r}"
            )
        return self.axis_name if axis_name or self.mesh.shape[self.axis_name] > 1 else None

    def _require_support(self) -> None:
        if self.ranks not in _RANK_COUNTS:
            raise WorkspaceUnavailable(f"the exchange takes 1, 2, 4 or 8 ranks, not {self.ranks}")
        if self.hidden_size % 64 or not 0 < self.hidden_size <= _MAX_HIDDEN:
            raise WorkspaceUnavailable(
                f"the exchange takes hidden sizes in multiples of 64 up to {_MAX_HIDDEN}, "
                f"not {self.hidden_size}"
            )
        if self.platform not in ("cpu", "gpu"):
            raise WorkspaceUnavailable(f"the exchange runs on CPU and CUDA, not {self.platform}")

    def _set_up(self) -> None:
        """Allocates, swaps addresses and connects. Failures are shared, so all ranks agree."""
        addresses: dict[int, dict[str, Any]] = {}
        for position, device in enumerate(self.mesh.devices.flat):
            if device.process_index != jax.process_index():
                continue
            try:
                endpoint = self._endpoints[position] = self._allocate(position, device)
                addresses[position] = {"address": endpoint.address().hex()}
            except RuntimeError as error:
                addresses[position] = {"error": str(error)[:300]}
            addresses[position] |= {"host": _host_id(), "id": self._free_id()}
        everyone = self._share(addresses)
        self.id = max(entry["id"] for entry in everyone)
        self._take_id()

        outcomes: dict[int, dict[str, Any]] = {position: {} for position in self._endpoints}
        for position, endpoint in self._endpoints.items():
            peers = [everyone[peer] for peer in self._group(position)]
            try:
                if len({peer["host"] for peer in peers}) > 1:
                    raise RuntimeError("its peers are on another host")
                endpoint.connect(self.id, [bytes.fromhex(peer["address"]) for peer in peers])
            except RuntimeError as error:
                outcomes[position]["error"] = str(error)[:300]
        # Also the barrier that ends set-up on every rank before any rank can poll.
        self._share(outcomes)
        for endpoint in self._endpoints.values():
            endpoint.seal()

    def _free_id(self) -> int:
        return _next_id

    def _take_id(self) -> None:
        global _next_id
        _next_id = self.id + 1

    def _allocate(self, position: int, device: jax.Device) -> Any:
        on_gpu = self.platform == "gpu"
        if on_gpu:
            native.require_cuda("the exchange between GPUs")
        return native.module().make_endpoint(
            platform=self.platform,
            device=device.local_hardware_id if on_gpu else position,
            rank=self._group(position).index(position),
            ranks=self.ranks,
            hidden=self.hidden_size,
            timeout=self.timeout,
            loopback=self.is_loopback,
        )

    def _group(self, position: int) -> list[int]:
        """The flat positions of the devices that exchange with this one, in rank order."""
        shape = self.mesh.devices.shape
        index: list[Any] = list(np.unravel_index(position, shape))
        index[self.mesh.axis_names.index(self.axis_name)] = slice(None)
        return [int(peer) for peer in np.arange(math.prod(shape)).reshape(shape)[tuple(index)]]

    def _share(self, local: dict[int, dict[str, Any]]) -> list[dict[str, Any]]:
        """Every device's message, given this process's. Raises if any reports an error."""
        if len(local) == self.mesh.size:
            messages = [local[position] for position in range(self.mesh.size)]
        else:
            messages = _gather_messages(self.mesh, local)
        for position, message in enumerate(messages):
            if "error" in message:
                rank = self._group(position).index(position)
                raise WorkspaceUnavailable(
                    f"rank {rank} cannot set up the exchange: {message['error']}"
                )
        return messages


class ReusableWorkspace(Workspace):
    """For an owner whose programs never run once it is closed.

    The next one takes its id, and so finds the same programs in the compile cache.
    """

    def close(self) -> None:
        was_open = not self._closed
        super().close()
        if was_open and hasattr(self, "id"):
            _reusable_ids_in_use.discard(self.id)

    def _free_id(self) -> int:
        return next(n for n in itertools.count(_FIRST_REUSABLE_ID) if n not in _reusable_ids_in_use)

    def _take_id(self) -> None:
        _reusable_ids_in_use.add(self.id)


def max_deferred_tokens(workspace: Workspace | None) -> int:
    """The most tokens for which the fused call runs, and so for which an MoE block may defer."""
    return 0 if workspace is None else _MAX_TOKENS


def _gather_messages(mesh: Mesh, local: dict[int, dict[str, Any]]) -> list[dict[str, Any]]:
    """Uses a collective of XLA's, which involves exactly the mesh's processes."""
    table = np.full((mesh.size, _MESSAGE_BYTES), ord(" "), np.uint8)
    for position, message in local.items():
        encoded = json.dumps(message).encode()
        table[position, : len(encoded)] = np.frombuffer(encoded, np.uint8)
    line = Mesh(mesh.devices.reshape(-1), "devices")
    with jax.set_mesh(line):
        rows = NamedSharding(line, PartitionSpec("devices"))
        mine = jax.make_array_from_callback(table.shape, rows, lambda index: table[index])
        whole = jax.jit(_identity, out_shardings=NamedSharding(line, PartitionSpec()))(mine)
        return [json.loads(row.tobytes()) for row in np.asarray(whole.addressable_data(0))]


def _identity(array: jax.Array) -> jax.Array:
    return array


@functools.cache
def _host_id() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    name = boot.read_bytes() if boot.exists() else socket.gethostname().encode()
    return hashlib.sha256(name).hexdigest()[:16]
