"""The engine through the CUDA kernels, the FP8 cache and pinned host memory."""

import dataclasses

import numpy as np
import pytest

from glm_jax import LLM, SamplingParams
from tests.support.checkpoints import KERNEL_SIZES, make_checkpoint, make_prompt
from tests.support.constraints import random_case, run_cases


@pytest.mark.gpu
def test_a_hit_on_the_host_equals_one_on_the_device(tmp_path):
    make_checkpoint(tmp_path, "modelopt-nvfp4", mtp=True, num_hidden_layers=2, **KERNEL_SIZES)
    options = {"kv_cache_dtype": "fp8", "kv_cache_tokens": 3200, "kv_offloading_size": 0.1}
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
    prompt, other = make_prompt(3000), make_prompt(3190, seed=1)
    with LLM(tmp_path, max_num_seqs=1, max_num_batched_tokens=128, **options) as llm:
        _, device, _, host = (llm.generate(p, params)[0] for p in (prompt, prompt, other, prompt))
        stats = llm.stats()
    assert device.num_cached_tokens == host.num_cached_tokens == 2944
    assert stats.prefix_cache_hits == stats.host_cache_hits == 2944
    assert host.outputs[0].token_ids == device.outputs[0].token_ids
    np.testing.assert_allclose(
        host.outputs[0].cumulative_logprob, device.outputs[0].cumulative_logprob, atol=0.02
    )


@pytest.mark.gpu
def test_masks_reach_steps_that_are_already_running(tmp_path):
    make_checkpoint(tmp_path, "modelopt-nvfp4", mtp=True, num_hidden_layers=2, **KERNEL_SIZES)
    with LLM(tmp_path, max_num_seqs=2, max_num_batched_tokens=128, kv_cache_tokens=1024) as llm:
        tokenizer, kinds = llm.get_tokenizer(), ["json", "required", "free", "named"] * 6
        cases = [random_case(seed, tokenizer, kind, 200) for seed, kind in enumerate(kinds)]
        # Scoring is launched behind a step that still waits.
        scored = dataclasses.replace(cases[0].params, logprobs=2, prompt_logprobs=2)
        cases[0] = cases[0]._replace(params=scored)
        outputs = run_cases(llm._engine, cases)
    ended = [pair for pair in zip(cases, outputs) if pair[1].finish_reason == "stop"]
    for case, output in ended:
        case.check(tokenizer, output.token_ids)
    assert len(ended) >= 12
