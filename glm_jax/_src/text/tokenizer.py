"""A checkpoint's tokenizer, with control tokens told apart from text that only spells them."""

from __future__ import annotations

import hashlib
import json
import re
import threading
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import cachetools
import tokenizers

from glm_jax._src.core.errors import CheckpointError, ContextLengthError, RequestError
from glm_jax._src.core.json_file import read_json_object

# Put inside a control token's spelling, it keeps that spelling from matching. Valid text never
# holds a lone surrogate, so no input can forge it.
LITERAL_MARK = "\udfff"

_SURROGATE = re.compile("[\ud800-\udfff]")
_MIN_CACHED_CHARS = 256
_MAX_CACHED_TOKENS = 1 << 24
# Prose and code come to about four characters a token.
_PLAUSIBLE_CHARS_PER_TOKEN = 6
_SLICE_CHARS = 1 << 18


def require_valid_text(text: str) -> None:
    if not text.isascii() and _SURROGATE.search(text):
        raise RequestError("The text is not valid Unicode: it holds a lone surrogate.")


def byte_alphabet() -> list[str]:
    """The character that stands for each byte in a byte-level BPE vocabulary."""
    stand_ins = iter(range(256, 512))
    return [
        chr(byte if chr(byte).isprintable() and byte != 0x20 else next(stand_ins))
        for byte in range(256)
    ]


class _ByteTable(dict[int, str]):
    """For `str.translate`, to bytes as Latin-1. A character outside the alphabet is its UTF-8."""

    def __missing__(self, code: int) -> str:
        return chr(code).encode().decode("latin-1")


_BYTES_OF = _ByteTable({ord(char): chr(byte) for byte, char in enumerate(byte_alphabet())})


class Tokenizer:
    """Reads `tokenizer.json`. Thread-safe, and encodes without holding the GIL."""

    def __init__(self, folder: str | Path) -> None:
        path = Path(folder) / "tokenizer.json"
        if not path.is_file():
            raise CheckpointError(f"{folder} has no tokenizer.json.")
        spec = read_json_object(path)
        try:
            self._build(spec)
        except Exception as error:  # tokenizers 0.23 raises a bare Exception.
            raise CheckpointError(f"{path} is not a valid tokenizer: {error}") from error

    @classmethod
    def placeholder(cls, vocab_size: int) -> Tokenizer:
        """For dummy weights with no tokenizer: text encodes as bytes, and every id decodes."""
        alphabet = byte_alphabet()
        names = [*alphabet, *(f"{alphabet[0x20]}t{i}" for i in range(256, vocab_size))]
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        vocab = {name: i for i, name in enumerate(names[:vocab_size])}
        tokenizer = cls.__new__(cls)
        tokenizer._build(
            {
                "version": "1.0",
                "pre_tokenizer": byte_level,
                "decoder": byte_level,
                "model": {"type": "BPE", "vocab": vocab, "merges": []},
            }
        )
        return tokenizer

    def _build(self, spec: dict[str, Any]) -> None:
        added = spec.get("added_tokens") or []
        self._control_ids: dict[str, int] = {token["content"]: token["id"] for token in added}
        self.special_ids = frozenset(token["id"] for token in added if token.get("special"))
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

        # The library sees only the text between control tokens, so it is built without them.
        plain: dict[str, Any] = {**spec, "added_tokens": [], "truncation": None, "padding": None}
        backend: Any = tokenizers.Tokenizer.from_str(json.dumps(plain))
        self._backend = backend.compile() if hasattr(backend, "compile") else backend
        self._encode_batch = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)
        self._is_byte_level = (spec.get("decoder") or {}).get("type") == "ByteLevel"
        self._bytes = {i: text.encode() for text, i in self._control_ids.items()}
        # Tokens of long texts, by hash. An agent resends its whole history on every turn.
        self._cache: cachetools.LRUCache[bytes, array[int]] = cachetools.LRUCache(
            _MAX_CACHED_TOKENS, getsizeof=len
        )
        self._cache_lock = threading.Lock()
        self.vocab_size: int = 1 + max([*self._backend.get_vocab().values(), *self._bytes])

    def control_id(self, spelling: str) -> int | None:
        return self._control_ids.get(spelling)

    def encode(self, text: str, context_length: int | None = None) -> list[int]:
        """Encodes a raw prompt, in which `<|user|>` means the role token. Adds no BOS.

        A text far beyond `context_length` is refused without being read to its end.
        """
        require_valid_text(text)
        return self.encode_marked(text, context_length)

    def mark_literal(self, text: str) -> str:
        """Marks the control tokens in `text`, so that `encode_marked` spells them out."""
        require_valid_text(text)
        return self._control.sub(lambda found: LITERAL_MARK.join(found[0]), text)

    def encode_marked(self, text: str, context_length: int | None = None) -> list[int]:
        if context_length is not None:
            self._refuse_hopeless(text, context_length)
        pieces = self._control.split(text)
        segments = self._encode_plain([piece.replace(LITERAL_MARK, "") for piece in pieces[::2]])
        token_ids = list(segments[0])
        for control, segment in zip(pieces[1::2], segments[1:], strict=True):
            token_ids.append(self._control_ids[control])
            token_ids.extend(segment)
        return token_ids

    def _refuse_hopeless(self, text: str, context_length: int) -> None:
        """Counts in slices, since the library needs gigabytes for megabytes of text."""
        if len(text) <= max(_SLICE_CHARS, _PLAUSIBLE_CHARS_PER_TOKEN * context_length):
            return
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            count += len(self.encode_marked(text[start : start + _SLICE_CHARS]))
            # The margin covers the few tokens that cutting adds.
            if count > 1.1 * context_length:
                estimate = count * len(text) // min(start + _SLICE_CHARS, len(text))
                raise ContextLengthError(
                    f"The prompt has about {estimate} tokens, "
                    f"and this model's maximum context length is {context_length} tokens."
                )

    def _encode_plain(self, texts: list[str]) -> list[Sequence[int]]:
        known: dict[str, Sequence[int]] = {"": ()}
        long_texts = (text for text in texts if len(text) >= _MIN_CACHED_CHARS)
        keys = {text: hashlib.sha256(text.encode()).digest() for text in long_texts}
        with self._cache_lock:
            known |= {text: self._cache[key] for text, key in keys.items() if key in self._cache}
        new = [text for text in dict.fromkeys(texts) if text not in known]
        # Unlike `encode`, the batch call releases the GIL in every version of the library.
        encodings = self._encode_batch(new, add_special_tokens=False)
        for text, encoding in zip(new, encodings, strict=True):
            known[text] = encoding.ids
            if text in keys and len(known[text]) <= self._cache.maxsize:
                entry = array("i", known[text])
                with self._cache_lock:
                    self._cache[keys[text]] = entry
        return [known[text] for text in texts]

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes, which may be part of a character. Empty for an id with no token."""
        if (known := self._bytes.get(token_id)) is not None:
            return known
        name = self._backend.id_to_token(token_id) if 0 <= token_id < self.vocab_size else None
        if name is None:
            return b""
        if self._is_byte_level:
            data = name.translate(_BYTES_OF).encode("latin-1")
        else:
            # Other decoders put spaces between tokens, so read this one after another.
            alone = self._backend.decode([token_id])
            data = self._backend.decode([token_id, token_id])[len(alone) :].encode()
        self._bytes[token_id] = data
        return data

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        skipped = self.special_ids if skip_special_tokens else frozenset()
        data = b"".join(self.token_bytes(i) for i in token_ids if i not in skipped)
        return data.decode(errors="replace")
