"""Drives host offload alone, on stages that hold nothing but caches of random bytes.

As a job of several processes: `python -m tests.support.offload '{"tensor_parallel_size": 2}'`.
"""

import json
import sys
import time
from types import SimpleNamespace

import jax
import numpy as np

from glm_jax._src import distributed
from glm_jax._src.cli.outcome import run_to_exit
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.page_moves import PageMoves
from glm_jax._src.runner import offload

NUM_PAGES, HOST_PAGES, BATCH = 12, 6, 4
# The layers, row length and type of each stack.
STACKS = [(2, 656, np.uint8), (1, 40, np.uint16)]
STAGE_PAGE_BYTES = 64 * (656 + 80 + 656)


class SlowStream:
    def __init__(self, stream, seconds):
        self._stream, self._seconds, self.wait = stream, seconds, stream.wait

    def enqueue(self, copies):
        time.sleep(self._seconds)
        self._stream.enqueue(copies)


def slow_down(host_offload, *, stores=0.0, loads=0.0):
    for mover in host_offload._movers:
        for streams, seconds in zip(mover._streams, (stores, loads)):
            streams.update({key: SlowStream(stream, seconds) for key, stream in streams.items()})


def size_in_gib(stage_copies):
    return (HOST_PAGES + 0.5) * stage_copies * STAGE_PAGE_BYTES / 2**30


class Rehearsal:
    """Makes the same random moves on the devices and on numpy arrays."""

    def __init__(self, config, devices):
        self._random = np.random.default_rng(0)
        self._expected = [self._random_caches() for _ in devices]
        self.stages = [_stage(row, caches) for row, caches in zip(devices, self._expected)]
        self.offload = offload.HostOffload(config, self.stages)
        assert self.offload.num_pages == HOST_PAGES
        self.offload.batch_pages = BATCH

    def run(self, rounds):
        """Returns how many pages came back, once every device's cache has been compared."""
        # One rank is late to store and the others are late to load.
        slow_down(self.offload, **{"stores" if jax.process_index() == 1 else "loads": 0.01})
        arrays = [array for caches in self._expected for array in caches]
        host, travelling, restored = {}, [], 0
        for _ in range(rounds):
            stores = dict(zip(self._pick(HOST_PAGES, 6), self._pick(NUM_PAGES, 6)))
            host |= {to: [a[:, page].copy() for a in arrays] for to, page in stores.items()}
            restore = self._random.permutation(NUM_PAGES)[: len(travelling)].tolist()
            prefetch = [page for page in self._pick(HOST_PAGES, BATCH) if page in host]
            self.offload.move(PageMoves(stores, restore, prefetch))
            for page, contents in zip(restore, travelling):
                for array, rows in zip(arrays, contents):
                    array[:, page] = rows
            travelling = [host[page] for page in prefetch]
            restored += len(restore)
            self._change_every_page()
        for stage, expected in zip(self.stages, self._expected):
            for cache, array in zip(stage.cache if stage.is_local else (), expected):
                for shard in cache.addressable_shards:
                    np.testing.assert_array_equal(shard.data, array)
        return restored

    def close(self):
        self.offload.close()

    def _pick(self, count, most):
        return self._random.permutation(count)[: self._random.integers(most + 1)].tolist()

    def _random_caches(self):
        return [
            self._random.integers(0, 256, (layers, NUM_PAGES, 64, n), dtype)
            for layers, n, dtype in STACKS
        ]

    def _change_every_page(self):
        """As a step would, so that a copy made too early or too late shows."""
        for stage, expected in zip(self.stages, self._expected):
            for array in expected:
                array += 1
            if stage.is_local:
                stage.cache = _add_one(stage.cache)


_add_one = jax.jit(lambda caches: [cache + 1 for cache in caches], donate_argnums=0)


def _stage(devices, caches):
    mesh = jax.sharding.Mesh(devices, ("tp",))
    everywhere = jax.NamedSharding(mesh, jax.P())
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=everywhere) for a in caches]
    stage = SimpleNamespace(mesh=mesh, is_local=bool(mesh.local_devices))
    stage.state_shapes = SimpleNamespace(cache=shapes)
    stage.sizes = SimpleNamespace(num_pages=NUM_PAGES)
    if stage.is_local:
        stage.cache = [
            jax.make_array_from_callback(a.shape, everywhere, lambda _, a=a: a.copy())
            for a in caches
        ]
    return stage


def _job(settings):
    from tests.support.offload import Rehearsal  # By name, as followers can import it.

    with distributed.start(
        EngineConfig(**settings), processes=True, make_runner=Rehearsal
    ) as group:
        print(group.call("run", 40), flush=True)


if __name__ == "__main__":
    run_to_exit(lambda: _job(json.loads(sys.argv[1])))
