"""Counts what parsing a JSON text would make, without making it.

A parser holds the GIL from start to end, and ten million empty lists take it seconds.
"""

import dataclasses

from glm_jax._src.core.errors import RequestError

# Strings, arrays and objects. The longest conversation allowed takes about half as many.
MAX_NODES = 1 << 20
# Values of any kind. More token ids of a real vocabulary do not fit a body of the default size.
MAX_VALUES = 6 << 20

_SLICE_BYTES = 1 << 16


@dataclasses.dataclass
class JsonSize:
    """A running count, over all the texts of one request."""

    nodes: int = 0
    values: int = 0

    def add(self, data: bytes | bytearray, what: str) -> None:
        """Raises as soon as the count passes a limit. Other threads run between slices."""
        in_string = escaped = False
        for start in range(0, len(data), _SLICE_BYTES):
            piece = data[start + escaped : start + _SLICE_BYTES].replace(b"\\\\", b"")
            escaped = piece.endswith(b"\\")
            parts = piece.replace(b'\\"', b"").split(b'"')
            outside = b"".join(parts[in_string::2])
            self.nodes += (len(parts) - in_string) // 2 + outside.count(b"[") + outside.count(b"{")
            self.values += outside.count(b",")
            in_string ^= len(parts) % 2 == 0
            for count, most, kind in (
                (self.nodes, MAX_NODES, "strings, arrays and objects"),
                (self.values, MAX_VALUES, "values"),
            ):
                if count > most:
                    raise RequestError(f"{what} holds more than the limit of {most} JSON {kind}.")
