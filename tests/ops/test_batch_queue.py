import jax
import numpy as np
import pytest

from glm_jax._src.core.errors import EngineError
from glm_jax._src.ops import batch_queue
from glm_jax._src.ops.batch_queue import BatchQueue, take_batch


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_programs_launched_ahead_take_their_own_batches_over_many_laps(platform):
    queue, rng = BatchQueue(jax.devices(platform)[0], 9000), np.random.default_rng(0)
    # As in a step, each program waits for the state of the one before it.
    take = jax.jit(lambda at, n, state: (take_batch(at, n), state + 1), static_argnums=1)
    batches = [rng.integers(-9, 1 << 30, n, np.int32) for n in rng.choice([1, 17, 9000], 100)]
    taken, state = [], 0
    for batch in batches:
        queue.put(-batch)
        queue.retract()
        queue.put(batch)
        result, state = take(queue.address, len(batch), state)
        taken.append(result)
    for result, batch in zip(taken, batches, strict=True):
        np.testing.assert_array_equal(result, batch)


def test_a_full_queue_overwrites_nothing_and_gives_up(monkeypatch):
    monkeypatch.setattr(batch_queue, "_TIMEOUT_SECONDS", 0.01)
    queue = BatchQueue(jax.devices("cpu")[0], 1)
    with pytest.raises(EngineError, match="no step began"):
        for number in range(100):
            queue.put(np.int32([number]))
    assert take_batch(queue.address, 1).tolist() == [0]
