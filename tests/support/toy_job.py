"""A job whose runner only adds numbers across ranks: `python -m tests.support.toy_job`."""

import json
import queue
import sys
import threading
import time

import numpy as np

from glm_jax._src import distributed
from glm_jax._src.cli.outcome import run_to_exit
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import CheckpointError


class Adder:
    def __init__(self, config, devices):
        import jax

        self.rank = jax.process_index()
        if config.model == f"broken on {self.rank}":
            raise CheckpointError("shard-2.safetensors is cut short")
        self.total = 0
        self._posted = queue.SimpleQueue()
        self.shape = devices.shape
        mesh = jax.sharding.Mesh(devices.reshape(-1), ("ranks",))
        self._sharding = jax.NamedSharding(mesh, jax.P("ranks"))
        self._sum = jax.jit(lambda x: x.sum(), out_shardings=jax.NamedSharding(mesh, jax.P()))

    def fold(self, digit):
        self.total = self.total * 10 + digit

    def fold_posted(self):
        """As a launch may, this blocks until masks have been posted."""
        self.fold(self._posted.get())

    def post_masks(self, digit):
        self._posted.put(digit)

    def sum_over_ranks(self, late_rank=None):
        import jax

        if self.rank == late_rank:
            time.sleep(600)
        mine = np.array([self.total * (self.rank + 1)], np.int32)
        return int(self._sum(jax.make_array_from_process_local_data(self._sharding, mine)))


def fail_on(runner, rank):
    return 1 // (runner.rank - rank)


def job(scenario, settings):
    # By name, as followers can import it.
    from tests.support.toy_job import Adder, fail_on

    with distributed.start(EngineConfig(**settings), processes=True, make_runner=Adder) as group:
        for digit in (1, 2):
            group.call("fold", digit)
        threading.Timer(0.05, group.post_masks, [3]).start()
        group.call("fold_posted")
        print(json.dumps([group.runner.shape, group.call("sum_over_ranks")]), flush=True)
        if scenario == "raise":
            group.call(fail_on, 1)
            group.call("sum_over_ranks")
        elif scenario == "stuck":
            # Rank 1 never comes, so all the others wait in the collective.
            group.call("sum_over_ranks", 1)


if __name__ == "__main__":
    run_to_exit(lambda: job(sys.argv[1], json.loads(sys.argv[2])))
