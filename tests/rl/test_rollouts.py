"""What a rollout tells a trainer, against the public model on the same tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax import GlmForCausalLM, SamplingParams
from tests.support import tiny_tokenizer
from tests.support.checkpoints import KERNEL_SIZES, make_checkpoint, make_prompt
from tests.support.runners import lazy_llm

OPTIONS = {
    "enable_return_routed_experts": True,
    "logprobs_mode": "processed_logprobs",
    "aux_hidden_state_layers": (2, 1),
}
SAMPLING = {"temperature": 0.7, "top_k": 50, "logit_bias": {5: 3}, "ignore_eos": True, "seed": 0}


def rollouts(folder, **options):
    """Two choices of a prompt of over a page, and the model's view of them."""
    prompt = make_prompt(70)
    params = SamplingParams(n=2, max_tokens=10, logprobs=2, **SAMPLING)
    with lazy_llm(folder, **OPTIONS, **options) as llm:
        outputs = llm.generate(prompt, params, use_tqdm=False)[0].outputs
    tokens = np.array([prompt + output.token_ids[:-1] for output in outputs])
    model = GlmForCausalLM.from_pretrained(folder, dtype=jnp.float32)
    shown = {"output_hidden_states": True, "output_routed_experts": True}
    return outputs, jax.device_get(jax.jit(lambda model: model(tokens, **shown))(model))


@pytest.mark.slow
def test_routes_final_states_and_processed_logprobs_match_the_model(tmp_path):
    make_checkpoint(tmp_path, mtp=True, num_hidden_layers=2, first_k_dense_replace=0)
    options = {"pipeline_parallel_size": 2, "num_speculative_tokens": 1}
    outputs, expected = rollouts(tmp_path, **options)
    assert outputs[0].token_ids != outputs[1].token_ids
    for row, output in enumerate(outputs):
        np.testing.assert_array_equal(output.routed_experts, expected.routed_experts[row])
        states = np.stack([expected.hidden_states[layer][row] for layer in (2, 1)], axis=1)
        np.testing.assert_allclose(output.aux_hidden_states, states, 0, 1e-4)

        logits = expected.logits[row, 69:, : tiny_tokenizer.VOCAB_SIZE].copy()
        logits[:, 5] += 3
        logits[logits < np.sort(logits)[:, -50, None]] = -np.inf
        logprobs = np.asarray(jax.nn.log_softmax(logits / 0.7))
        for entry, scores in zip(output.logprobs, logprobs, strict=True):
            np.testing.assert_allclose(
                [e.logprob for e in entry.values()], scores[list(entry)], 0, 1e-4
            )


@pytest.mark.gpu
def test_the_cuda_kernels_report_their_routes(tmp_path):
    make_checkpoint(tmp_path, num_hidden_layers=2, **KERNEL_SIZES)
    outputs, expected = rollouts(tmp_path, dtype="bfloat16", kv_cache_tokens=1024)
    for output, routes in zip(outputs, expected.routed_experts, strict=True):
        # In BF16, a near tie may fall the other way.
        assert (output.routed_experts[:, 0] == -1).all()
        assert (output.routed_experts[:, 1] == routes[:, 1]).mean() > 0.8
