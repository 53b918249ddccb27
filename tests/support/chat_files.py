"""A small tokenizer in GLM's format, and the chat templates that tests run under."""

import json
from pathlib import Path

import pytest

from glm_jax._src.text.tokenizer import byte_alphabet

REPOSITORY = Path(__file__).parents[2]
TEMPLATES = {
    "demo": REPOSITORY / "glm_jax/demo/chat_template.jinja",
    "5.1": REPOSITORY.parent / "shared/reference/GLM-5.1_chat_template.jinja",
    "5.2": REPOSITORY.parent / "shared/reference/GLM-5.2_chat_template.jinja",
}
SPECIAL_TOKENS = ["<|endoftext|>", "[gMASK]", "<sop>"] + [
    f"<|{role}|>" for role in ("system", "user", "assistant", "observation")
]
TAG_TOKENS = [
    f"<{slash}{name}>"
    for name in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
    for slash in ("", "/")
]
_WORDS = ["Question", "the", "Ġthe", "Ġsum", "return", "ĠĠĠĠ", "system"]


def write_tokenizer(folder):
    """Bytes, a few merged words, then the control tokens."""
    names, merges = byte_alphabet(), []
    for word in _WORDS:
        for end in range(2, len(word) + 1):
            if word[:end] not in names:
                names.append(word[:end])
                merges.append([word[: end - 1], word[end - 1]])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": token, "special": token in SPECIAL_TOKENS, **flags}
            for i, token in enumerate(SPECIAL_TOKENS + TAG_TOKENS, len(names))
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {n: i for i, n in enumerate(names)}, "merges": merges},
    }
    (Path(folder) / "tokenizer.json").write_text(json.dumps(spec))
    return Path(folder)


def write_chat_files(folder, template):
    """`template` names an entry of TEMPLATES. Skips the test when that file is absent."""
    if not TEMPLATES[template].is_file():
        pytest.skip(f"{TEMPLATES[template]} is absent")
    (Path(folder) / "chat_template.jinja").write_text(TEMPLATES[template].read_text())
    return write_tokenizer(folder)
