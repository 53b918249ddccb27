"""Checkpoints that transformers and compressed-tensors wrote give transformers' results."""

from pathlib import Path

import numpy as np
import pytest

from tests.support import parity


@pytest.mark.parametrize("name", ["stacked-and-tied", "stacked-fp8", "fp8-by-channel"])
def test_prompt_matches_in_float32(name):
    folder = Path(__file__).parent / "vendor" / name
    with np.load(folder / "expected.npz") as stored:
        tokens, expected = stored["tokens"], stored["float32"]
    with parity.open_llm(folder, tensor_parallel_size=2, disable_custom_all_reduce=True) as llm:
        parity.assert_matches(parity.prompt_logprobs(llm, tokens)[1:], expected[1:])
