"""The CUDA kernels at GLM-5.2's widths and TP4, through the command line, against transformers.

The checkpoint takes 2 GB, and transformers runs beside the test, so this needs torch with CUDA.
"""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from glm_jax._src.ops import native
from tests.support import parity
from tests.support.checkpoints import KERNEL_SIZES, make_checkpoint, make_prompt
from tests.support.references import sharpen_attention

pytestmark = pytest.mark.gpu

SIZES = {
    **KERNEL_SIZES,
    "hidden_size": 6144,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "index_topk": 2048,
    "rope_parameters": {"rope_theta": 8_000_000, "rope_type": "default"},
    "intermediate_size": 2048,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 16,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 3,
    "vocab_size": 1024,
}
PROMPT_LENGTHS = (2500, 2040, 100)
NEW_TOKENS = 48


@pytest.fixture(scope="module")
def oracle():
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs torch with CUDA")
    pytest.importorskip("transformers")
    from tests.support import oracle

    return oracle


@pytest.fixture(scope="module")
def checkpoint(oracle, tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("full-width")
    yield make_checkpoint(folder, request.param, edit=sharpen_attention, **SIZES)
    shutil.rmtree(folder)


def run_engine(checkpoint, prompts, cache, chunk, ranks, kernels):
    flags = f"""-tp {ranks} --share-gpu --moe-finalize fused --kv-cache-dtype {cache}
        --max-num-batched-tokens {chunk} --max-model-len 2624 --kv-cache-tokens 8192
        --kernels {kernels} --input-file - --json --logprobs --prompt-logprobs
        --temperature 1 --seed 0 --ignore-eos --max-tokens {NEW_TOKENS}"""
    done = subprocess.run(
        [sys.executable, "-m", "glm_jax", "generate", checkpoint, *flags.split()],
        input="\n".join(json.dumps({"prompt": prompt}) for prompt in prompts),
        capture_output=True,
        text=True,
        timeout=600,
    )
    print(done.stderr)
    assert done.returncode == 0
    assert "CUDA kernels" in done.stderr and "fused into one custom call" in done.stderr
    on_hopper = kernels == "auto" and native.runs_hopper_kernels()
    assert ("Hopper" in done.stderr) == on_hopper
    return [json.loads(line) for line in done.stdout.splitlines()]


def run_transformers(oracle, checkpoint, sequences, cache):
    """Returns the log-probabilities in float32, with a reversed top-k, and in BF16."""
    torch = oracle.torch

    def score(model):
        return np.concatenate([oracle.logprobs(model, tokens) for tokens in sequences])

    model = oracle.load(checkpoint, device="cuda")
    exact = score(model)
    oracle.reverse_top_k(model)
    wrong = score(model)
    del model
    torch.cuda.empty_cache()
    rough = score(oracle.load(checkpoint, torch.bfloat16, fp8_cache=cache == "fp8", device="cuda"))
    torch.cuda.empty_cache()
    return exact, wrong, rough


# Chunks of 128 tokens defer into the fused call. Larger ones run the prefill kernels on split
# tokens.
@pytest.mark.parametrize(
    ("checkpoint", "cache", "chunk", "ranks", "kernels"),
    [
        *(
            ("modelopt-nvfp4", cache, chunk, 4, kernels)
            for cache in ("bfloat16", "fp8")
            for chunk, kernels in [(128, "auto"), (1024, "auto"), (1024, "portable")]
        ),
        ("fp8-block", "bfloat16", 1024, 4, "auto"),
    ],
    indirect=["checkpoint"],
    scope="module",
)
def test_error_is_within_the_bound_in_chunks_and_in_decode(
    oracle, checkpoint, cache, chunk, ranks, kernels
):
    prompts = [make_prompt(length) for length in PROMPT_LENGTHS]
    replies = run_engine(checkpoint, prompts, cache, chunk, ranks, kernels)
    sequences = [prompt + r["token_ids"] for prompt, r in zip(prompts, replies, strict=True)]
    ours = np.array([x for r in replies for x in r["prompt_logprobs"] + r["logprobs"]], float)
    exact, wrong, rough = run_transformers(oracle, checkpoint, sequences, cache)

    position = np.concatenate([np.arange(len(tokens)) for tokens in sequences])
    decoded = np.concatenate([np.arange(n + NEW_TOKENS) > n for n in PROMPT_LENGTHS])
    beyond = position > SIZES["index_topk"]
    parts = {
        "prompt, below": ~decoded & ~beyond & (position > 0),
        "prompt, beyond": ~decoded & beyond,
        "decode, below": decoded & ~beyond,
        "decode, beyond": decoded & beyond,
    }
    ratios = {}
    for name, at in parts.items():
        ratios[name] = parity.error_ratio(ours[at], rough[at], exact[at])
        medians = [np.median(np.abs(x[at] - exact[at])) for x in (ours, rough, wrong)]
        print(name, "| ours {:.4f} | transformers {:.4f} | reversed {:.4f}".format(*medians))
    assert max(ratios.values()) < 2, ratios
    assert parity.error_ratio(wrong[beyond], rough[beyond], exact[beyond]) > 2
