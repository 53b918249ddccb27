"""The mailbox on the default backend: the CUDA kernel on a GPU, and the CPU handler elsewhere."""

import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax._src.core.errors import EngineError
from glm_jax._src.core.plan import TokenMasks
from glm_jax._src.ops.mask_mailbox import MaskMailbox, receive_masks

ROWS, WORDS = 67, 4841


@jax.jit
def _step(order, x):
    # Enough kernels for XLA to make a CUDA graph of them.
    for _ in range(6):
        x = jnp.sin(x @ x)
    return receive_masks(order, x, (ROWS, WORDS))


def step(mailbox, ticket):
    return np.asarray(_step(mailbox.order(ticket), np.eye(8, dtype=np.float32)))


def open_mailbox(timeout):
    return MaskMailbox(jax.devices()[0], ROWS, WORDS, timeout)


def test_a_step_gets_its_own_masks_whether_they_come_early_or_late():
    mailbox, rng = open_mailbox(10), np.random.default_rng(0)
    step(mailbox, 0)
    for ticket in range(1, 13):
        masks = rng.integers(-(2**31), 2**31, (5, WORDS), np.int32)
        posted = TokenMasks(ticket, masks, rng.integers(0, 5, (ROWS, 1), np.int32))
        poster = threading.Timer(0.03 * (ticket % 3), mailbox.post, [posted])
        poster.start()
        if ticket % 3 == 0:
            poster.join()
        np.testing.assert_array_equal(step(mailbox, ticket), masks[posted.rows[:, 0]])
    mailbox.check()


def test_a_step_gives_up_on_masks_that_never_come():
    mailbox = open_mailbox(0.05)
    step(mailbox, 0)
    mailbox.check()
    step(mailbox, 1)
    with pytest.raises(EngineError, match=r"masks did not arrive in 0\.05 seconds"):
        mailbox.check()


def test_closing_ends_a_wait():
    mailbox, start = open_mailbox(20), time.monotonic()
    threading.Timer(0.05, mailbox.close).start()
    step(mailbox, 1)
    assert time.monotonic() - start < 19
