"""The device half of host offload: moves batches of whole pages to the host and back.

Only programs on the compute stream touch the caches, in order with the steps: one gathers evicted
pages into staging arrays, and one scatters returned pages out of them. Threads move the staging
arrays over PCIe meanwhile, on streams of their own.

A stage's ranks hold equal caches, so those on one host share one copy. Each stores a share of the
evicted pages, and each loads all. Every rank numbers its stores and loads alike and publishes how
many it has finished, which is all that the others need to know when a host page is safe to use.
"""

from __future__ import annotations

import collections
import dataclasses
import logging
import mmap
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from glm_jax._src.core.engine_config import GIB, EngineConfig
from glm_jax._src.core.errors import ConfigError, EngineError
from glm_jax._src.core.host import memory_bytes
from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.core.page_moves import PageMoves
from glm_jax._src.core.xla_settings import compiler_options
from glm_jax._src.ops.attention.cache import KVCache
from glm_jax._src.runner.host_memory import Copy, HostMemory, copy_stream
from glm_jax._src.weights.placement import REPLICATED

if TYPE_CHECKING:
    from glm_jax._src.runner.stage import Stage

logger = logging.getLogger(__name__)

# Device memory to set aside: two batches coming in, two going out, and one of temporaries.
STAGING_BYTES = GIB
_BATCH_BYTES = STAGING_BYTES // 5
_MOST_BATCH_PAGES = 64
_STORES, _LOADS = 0, 1
_POLL_SECONDS = 50e-6


class HostOffload:
    """Every process makes one, once its stages are loaded, and is given the same moves."""

    def __init__(self, config: EngineConfig, stages: Sequence[Stage]) -> None:
        page_bytes = [sum(_group_bytes(stage)) for stage in stages]
        self.num_pages = count_host_pages(config, stages)
        self.batch_pages = int(np.clip(_BATCH_BYTES // max(page_bytes), 1, _MOST_BATCH_PAGES))
        host = _host_of(jax.local_devices()[0], config.nnodes)

        # By stage: its ranks on this host.
        sharers = [
            [d for d in stage.mesh.devices.flat if _host_of(d, config.nnodes) == host]
            for stage in stages
        ]
        memories = _map_memories([mmap.PAGESIZE + self.num_pages * n for n in page_bytes], sharers)
        self._movers = [
            _StageMover(stage, memories[index], sharers[index], self.num_pages, self.batch_pages)
            for index, stage in enumerate(stages)
            if stage.is_local
        ]
        if jax.process_count() > 1:
            # Nobody stores while a neighbour still fills the memory with zeros.
            multihost_utils.sync_global_devices("glm-jax-offload")
        logger.info("host memory holds %s more tokens", f"{self.num_pages * PAGE_SIZE:,}")

    def move(self, moves: PageMoves) -> None:
        """Waits only for the batch that `moves.restore` needs, or for room to stage a store."""
        stores = list(moves.stores.items())
        for mover in self._movers:
            for first in range(0, len(stores), self.batch_pages):
                mover.store(*zip(*stores[first : first + self.batch_pages]))
            previous = mover.latest
            # The next batch is queued first, so that the link has no pause between two.
            if moves.prefetch:
                mover.prefetch(moves.prefetch)
            if moves.restore:
                mover.restore(previous, moves.restore)

    def close(self) -> None:
        while self._movers:
            self._movers.pop().close()


def count_host_pages(config: EngineConfig, stages: Sequence[Stage]) -> int:
    """0 without offload. It needs only shapes, so a bad size is refused before any loading."""
    if not (config.kv_offloading_size and config.enable_prefix_caching):
        return 0
    page_bytes = [sum(_group_bytes(stage)) for stage in stages]
    hosts = [{_host_of(d, config.nnodes) for d in stage.mesh.devices.flat} for stage in stages]
    page_in_all = sum(size * len(copies) for size, copies in zip(page_bytes, hosts))
    num_pages = int(config.kv_offloading_size * GIB) // page_in_all
    if not num_pages:
        raise ConfigError(
            f"--kv-offloading-size {config.kv_offloading_size} GiB holds no page of "
            f"{page_in_all:,} bytes"
        )
    host = _host_of(jax.local_devices()[0], config.nnodes)
    needed = num_pages * sum(size for size, on in zip(page_bytes, hosts) if host in on)
    if needed > (present := memory_bytes()):
        raise ConfigError(
            f"--kv-offloading-size asks for {needed / GIB:.1f} GiB on a host that has "
            f"{present / GIB:.1f} GiB, beside its CPUs and within this process's cgroup"
        )
    return num_pages


def open_offload(config: EngineConfig, stages: Sequence[Stage]) -> HostOffload | None:
    return HostOffload(config, stages) if count_host_pages(config, stages) else None


@dataclasses.dataclass
class _Inbox:
    """Staging arrays for a batch from the host. They are written behind XLA's back."""

    arrays: list[jax.Array]
    filled: Future[None] | None = None
    # Ready once the last program that reads `arrays` has run.
    emptied: jax.Array | None = None


class _StageMover:
    """Moves the pages of this process's ranks of one stage."""

    def __init__(
        self,
        stage: Stage,
        memory: HostMemory,
        sharers: Sequence[jax.Device],
        num_pages: int,
        batch_pages: int,
    ) -> None:
        self._stage, self._memory, self._batch_pages = stage, memory, batch_pages
        self._group_bytes = _group_bytes(stage)
        self._num_sharers = len(sharers)
        self._places = {device: sharers.index(device) for device in stage.mesh.local_devices}
        # The memory's first page: [stores or loads, rank on this host] batches finished.
        self._finished = memory.bytes[: 16 * len(sharers)].view(np.int64).reshape(2, -1)
        # [stores or loads, host page]: the number of the last batch that used the page.
        self._last_use = np.zeros((2, num_pages), np.int64)
        self._issued = [0, 0]
        self._threads = [ThreadPoolExecutor(1, f"offload-{name}") for name in ("store", "load")]
        self._open_stores: collections.deque[Future[None]] = collections.deque()
        self._stopped: BaseException | None = None

        # Pinning takes a while, so it runs beside the compiler.
        connected = self._threads[_STORES].submit(self._connect)
        self._gather, self._scatter = _compile(stage, batch_pages)
        self._streams = connected.result()
        self.latest, self._spare = (_Inbox(self._gather_pages([])) for _ in range(2))
        self.restore(self.latest, [])
        jax.block_until_ready((self.latest.emptied, self._spare.arrays))

    def store(self, host_pages: Sequence[int], pages: Sequence[int]) -> None:
        while len(self._open_stores) > 1:
            self._open_stores.popleft().result()
        staged = self._gather_pages(pages)
        self._open_stores.append(self._submit(_STORES, host_pages, staged, staged))

    def prefetch(self, host_pages: Sequence[int]) -> None:
        self.latest, self._spare = self._spare, self.latest
        inbox = self.latest
        inbox.filled = self._submit(_LOADS, host_pages, inbox.arrays, inbox.emptied)

    def restore(self, inbox: _Inbox, pages: Sequence[int]) -> None:
        if inbox.filled is not None:
            inbox.filled.result()
        stage = self._stage
        stage.cache, inbox.emptied = self._scatter(stage.cache, self._padded(pages), inbox.arrays)

    def close(self) -> None:
        self._stopped = EngineError("the engine is closed")
        for thread in self._threads:
            thread.shutdown()
        self._memory.close()

    def _connect(self) -> list[dict[jax.Device, Any]]:
        devices = list(self._places)
        if devices[0].platform != "cpu":
            for place in self._places.values():
                self._memory.populate(place, self._num_sharers)
            self._memory.pin(devices[0])
        return [{device: copy_stream(device) for device in devices} for _ in self._threads]

    def _gather_pages(self, pages: Sequence[int]) -> list[jax.Array]:
        return self._gather(self._stage.cache, self._padded(pages))

    def _padded(self, pages: Sequence[int]) -> np.ndarray:
        """Padding is distinct pages past the end, which a gather clips and a scatter drops."""
        padded = self._stage.sizes.num_pages + np.arange(self._batch_pages, dtype=np.int32)
        padded[: len(pages)] = pages
        return padded

    def _submit(
        self, kind: int, host_pages: Sequence[int], staged: list[jax.Array], ready: Any
    ) -> Future[None]:
        after = self._last_use[:, list(host_pages)].max(axis=1)
        if kind == _LOADS:
            after[_LOADS] = 0  # Readers need not wait for each other.
        self._issued[kind] += 1
        self._last_use[kind, list(host_pages)] = self._issued[kind]
        return self._threads[kind].submit(self._copy, kind, host_pages, staged, ready, after)

    def _copy(
        self,
        kind: int,
        host_pages: Sequence[int],
        staged: list[jax.Array],
        ready: Any,
        after: np.ndarray,
    ) -> None:
        try:
            jax.block_until_ready(ready)
            while self._stopped is None and (self._finished.min(axis=1) < after).any():
                time.sleep(_POLL_SECONDS)
            if self._stopped is not None:
                raise self._stopped
            for device, stream in self._streams[kind].items():
                stream.enqueue(self._copies(kind, device, host_pages, staged))
            for device, stream in self._streams[kind].items():
                stream.wait()
                self._finished[kind, self._places[device]] += 1
        except BaseException as error:
            self._stopped = error
            raise

    def _copies(
        self, kind: int, device: jax.Device, host_pages: Sequence[int], staged: list[jax.Array]
    ) -> list[Copy]:
        rows = list(enumerate(host_pages))
        if kind == _STORES:
            rows = rows[self._places[device] :: self._num_sharers]
        copies, page_bytes = [], sum(self._group_bytes)
        host_base = self._memory.address + mmap.PAGESIZE
        for array, size in zip(staged, self._group_bytes):
            own = next(shard.data for shard in array.addressable_shards if shard.device == device)
            device_base = own.unsafe_buffer_pointer()
            for row, page in rows:
                ends = (host_base + page * page_bytes, device_base + row * size)
                copies.append((*ends, size) if kind == _STORES else (ends[1], ends[0], size))
            host_base += size
        return copies


def _group_bytes(stage: Stage) -> list[int]:
    """A page's bytes in each stack of the cache. Each travels as one copy, with all its layers."""
    stacks = jax.tree.leaves(stage.state_shapes.cache)
    return [stack.size // stack.shape[1] * stack.dtype.itemsize for stack in stacks]


def _page_indices(stack: jax.Array, pages: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[pages, layers]. Indexing the leading axes keeps XLA from transposing the whole stack."""
    return jnp.arange(len(stack))[None], pages[:, None]


def _gather(cache: KVCache, pages: jax.Array) -> list[jax.Array]:
    stacks = jax.tree.leaves(cache)
    return [stack.at[_page_indices(stack, pages)].get(mode="clip") for stack in stacks]


def _scatter(cache: KVCache, pages: jax.Array, staged: list[jax.Array]) -> tuple[Any, jax.Array]:
    stacks, tree = jax.tree.flatten(cache)
    stacks = [
        stack.at[_page_indices(stack, pages)].set(array, mode="drop", unique_indices=True)
        for stack, array in zip(stacks, staged, strict=True)
    ]
    # The next step takes the cache, so a thread needs something else to wait on.
    return jax.tree.unflatten(tree, stacks), pages[0]


def _compile(stage: Stage, batch_pages: int) -> tuple[jax.stages.Compiled, jax.stages.Compiled]:
    everywhere = NamedSharding(stage.mesh, REPLICATED)
    shardings: dict[str, Any] = {"in_shardings": everywhere, "out_shardings": everywhere}
    cache, pages = stage.state_shapes.cache, jax.ShapeDtypeStruct((batch_pages,), np.int32)
    staged = jax.eval_shape(_gather, cache, pages)
    gather = jax.jit(_gather, **shardings).lower(cache, pages)
    scatter = jax.jit(_scatter, donate_argnums=0, **shardings).lower(cache, pages, staged)
    options = compiler_options(stage.mesh.devices.flat[0].platform, "none")
    return gather.compile(options), scatter.compile(options)


def _host_of(device: jax.Device, num_hosts: int) -> int:
    return device.process_index * num_hosts // jax.process_count()


def _map_memories(sizes: list[int], sharers: list[list[jax.Device]]) -> dict[int, HostMemory]:
    """The memory of each stage that has a rank in this process. The first sharer makes it."""
    if jax.process_count() == 1:
        return {index: HostMemory(size) for index, size in enumerate(sizes)}
    me = jax.process_index()
    # A process of a job with several is one rank, of one stage.
    ((index, processes),) = [
        (index, processes)
        for index, devices in enumerate(sharers)
        if me in (processes := [device.process_index for device in devices])
    ]
    memory = HostMemory.shareable(sizes[index]) if me == processes[0] else None
    offer = np.array([os.getpid(), memory.descriptor if memory else -1], np.int32)
    offers = multihost_utils.process_allgather(offer)
    return {index: memory or HostMemory.of_process(sizes[index], *offers[processes[0]].tolist())}
