"""GLM-5.2's own tokenizer, against the ids that transformers gives."""

import json
import lzma
from pathlib import Path

import pytest

from glm_jax._src.text.tokenizer import Tokenizer
from tests.support.jobs import ROOT

PUBLISHED = ROOT.parent / "shared" / "reference" / "GLM-5.2_tokenizer.json.xz"
STORED = json.loads(Path(__file__).with_name("published_tokenizer_ids.json").read_bytes())


@pytest.mark.skipif(not PUBLISHED.exists(), reason="no published tokenizer here")
def test_ids_are_those_of_transformers_and_decode_to_the_text(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(lzma.decompress(PUBLISHED.read_bytes()))
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.vocab_size == 154856
    assert [[text, tokenizer.encode(text)] for text, _ in STORED] == STORED
    assert [[tokenizer.decode(ids), ids] for _, ids in STORED] == STORED
