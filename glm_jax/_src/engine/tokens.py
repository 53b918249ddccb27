"""A request's tokens, and the keys under which their pages are cached."""

import copy
import hashlib

import numpy as np

from glm_jax._src.core.model_config import PAGE_SIZE


class Tokens:
    """A prompt and what was generated after it.

    A page's key is a SHA-256 of the key before it and its own tokens, so it stands for the whole
    prefix. With drafting, the key also covers the token after the page: the MTP layer's row at
    position i is computed from token i + 1.
    """

    def __init__(self, prompt: np.ndarray, *, drafting: bool, cacheable: bool = True) -> None:
        self.prompt = prompt
        self.generated: list[int] = []
        self.keys: list[bytes] = []
        self._key_span = PAGE_SIZE + drafting
        self._cacheable = cacheable
        self.extend_keys()

    def fork(self) -> "Tokens":
        """Another sequence from the same start. It shares the prompt, and hashes nothing again."""
        twin = copy.copy(self)
        twin.generated, twin.keys = list(self.generated), list(self.keys)
        return twin

    def __len__(self) -> int:
        return len(self.prompt) + len(self.generated)

    def between(self, start: int, end: int) -> np.ndarray:
        split = len(self.prompt)
        if end <= split:
            return self.prompt[start:end]
        generated = np.array(self.generated[max(start - split, 0) : end - split], np.int32)
        return np.concatenate([self.prompt[start:], generated])

    def extend_keys(self) -> None:
        """Computes the key of every page whose tokens have become known."""
        keys, span = self.keys, self._key_span
        first = len(keys) * PAGE_SIZE
        if first + span > len(self) or not self._cacheable:
            return
        data = self.between(first, len(self)).tobytes()
        key = keys[-1] if keys else b""
        for offset in range(0, len(data) - 4 * span + 1, 4 * PAGE_SIZE):
            key = hashlib.sha256(key + data[offset : offset + 4 * span]).digest()
            keys.append(key)
