import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from glm_jax._src.runner import gil_turns
from glm_jax._src.runner.gil_turns import gil_turn


def test_the_highest_priority_goes_next_even_after_a_failure():
    priorities, order = [0, 640, 4, 4096, 4, 128], []

    def take(priority):
        with gil_turn(priority=priority):
            order.append(priority)

    pool = ThreadPoolExecutor(len(priorities))
    with pool, pytest.raises(ZeroDivisionError), gil_turn(priority=1):
        pool.map(take, priorities)
        while len(gil_turns._waiting) + len(order) < len(priorities):
            time.sleep(0.001)
        raise ZeroDivisionError
    assert order == [4096, 640, 128, 4, 4, 0]
