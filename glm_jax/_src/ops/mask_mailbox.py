"""Hands token masks to a step that is already running.

A step's masks depend on the step before it, which is read only after this one is launched. So the
host makes them during the forward pass and leaves them in host memory, and a custom call in front
of the sampler waits for them there. `custom_calls/mailbox/masks.h` has the layout.
"""

import jax
import jax.numpy as jnp
import numpy as np

from glm_jax._src.core.errors import EngineError
from glm_jax._src.core.plan import TokenMasks, mask_words
from glm_jax._src.ops import native
from glm_jax._src.ops.mapped_memory import HEADER_WORDS, allocate_mapped

ORDER_WORDS = 3
NO_ORDER = np.zeros(ORDER_WORDS, np.int32)
# Far above any grammar's time, since the host's thread can also be kept from the GIL.
TIMEOUT_SECONDS = 120.0

_LATE, _TIMEOUT_MS = 1, 2
_CLOSED = 0xFFFFFFFF


class MaskMailbox:
    """One serves all of a process's devices.

    Tickets alternate between two boxes. When rank 0 posts a ticket it has read the step of the one
    before, in which every rank took part, so no rank still needs the box.
    """

    def __init__(
        self, device: jax.Device, max_rows: int, words: int, timeout: float = TIMEOUT_SECONDS
    ) -> None:
        self._timeout, self._closed = timeout, False
        # Whole headers, which keeps the second box aligned.
        box_words = HEADER_WORDS * (1 + -(-max_rows * words // HEADER_WORDS))
        self._boxes = allocate_mapped(device, 2 * box_words).reshape(2, box_words)
        self._boxes[:, _TIMEOUT_MS] = round(1000 * timeout)
        self._masks = [
            box[HEADER_WORDS:][: max_rows * words].reshape(max_rows, words) for box in self._boxes
        ]

    def order(self, ticket: int) -> np.ndarray:
        """The words that tell `receive_masks` what to wait for."""
        self.check()  # Only rank 0 reads results, so this is where the others notice.
        high, low = divmod(self._boxes[ticket % 2].ctypes.data, 2**32)
        return np.array([ticket, low, high], np.uint32).view(np.int32)

    def post(self, posted: TokenMasks) -> None:
        """Never waits for the device, and may come before the step's launch."""
        if self._closed:
            return
        box, rows = posted.ticket % 2, posted.rows.ravel()
        if len(rows):
            # Any mode but the default writes in place.
            np.take(posted.masks, rows, axis=0, out=self._masks[box][: len(rows)], mode="clip")
        self._publish(box, posted.ticket)

    def check(self) -> None:
        """Raises if a step has sampled without its masks."""
        if self._boxes[0, _LATE] or self._boxes[1, _LATE]:
            raise EngineError(f"a step's token masks did not arrive in {self._timeout:g} seconds")

    def close(self) -> None:
        """Steps that wait, now or later, give up at once."""
        self._closed = True
        for box in range(2):
            self._publish(box, _CLOSED)

    def _publish(self, box: int, ticket: int) -> None:
        native.module().publish_masks(self._boxes[box].ctypes.data, ticket)


@jax.named_scope("masks")
def forbidden_tokens(order: jax.Array, after: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Booleans for logits of this `shape`. All are false for `NO_ORDER`."""
    *rows, vocab_size = shape
    masks = receive_masks(order, after, (*rows, mask_words(vocab_size)))
    bits = (masks[..., None] >> jnp.arange(32)) & 1
    return (order[0] != 0) & (bits.reshape(*rows, -1)[..., :vocab_size] == 0)


def receive_masks(order: jax.Array, after: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The masks that were posted for `order`, as int32 `shape`. Junk if its ticket is 0.

    `order` may go on past its own words. The wait starts once `after` has been computed.
    """
    native.module()
    return jax.ffi.ffi_call("glm_receive_masks", jax.ShapeDtypeStruct(shape, np.int32))(
        order, after
    )
