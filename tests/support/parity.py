"""Runs an engine along a stored sequence, and judges its log-probabilities."""

import numpy as np

from glm_jax import LLM, SamplingParams


def open_llm(folder, **options):
    """Chunks of 64 tokens are small enough to defer, and one request needs only two programs."""
    sizes = {"max_model_len": 256, "kv_cache_tokens": 512, "max_num_batched_tokens": 64}
    defaults = {**sizes, "max_num_seqs": 1, "dtype": "float32", "num_speculative_tokens": 0}
    return LLM(folder, **{**defaults, **options})


def generate(llm, prompt, max_tokens, **params):
    params = SamplingParams(
        max_tokens=max_tokens, temperature=0, ignore_eos=True, logprobs=0, **params
    )
    (result,) = llm.generate([list(map(int, prompt))], params)
    assert result.error is None
    return result


def _own_logprobs(entries, tokens):
    return np.array([e[token].logprob if e else np.nan for e, token in zip(entries, tokens)])


def prompt_logprobs(llm, tokens):
    return _own_logprobs(generate(llm, tokens, 1, prompt_logprobs=0).prompt_logprobs, tokens)


def decode_logprobs(llm, tokens, greedy):
    """Generates the greedy runs of `tokens`. Other positions are NaN.

    Where the engine picks another token, that position counts as infinitely wrong, and generation
    resumes from the stored token.
    """
    logprobs = np.full(len(tokens), np.nan)
    edges = np.flatnonzero(np.diff(greedy, prepend=False, append=False))
    for start, end in edges.reshape(-1, 2):
        while start < end:
            (output,) = generate(llm, tokens[:start], int(end - start)).outputs
            agreed = int(np.cumprod(output.token_ids == tokens[start:end]).sum())
            logprobs[start:end] = -np.inf
            own = _own_logprobs(output.logprobs, output.token_ids)
            logprobs[start : start + agreed] = own[:agreed]
            start += agreed + 1
    return logprobs


def assert_matches(actual, expected):
    """Within 0.001 at 95% of positions: a near tie can flip an expert or a selected position."""
    error = np.abs(actual - expected)
    assert error.size and np.mean(error < 1e-3) >= 0.95, f"errors: {error}"


def error_ratio(actual, yardstick, exact):
    """Our median error, in units of transformers' own at the same precision. The bound is 2."""
    assert np.isfinite(yardstick).all() and not np.isnan(actual).any()
    return float(np.median(np.abs(actual - exact)) / np.median(np.abs(yardstick - exact)))


def deferred_calls(llm):
    """For each compiled step, how many of its custom calls take an unfinalized MoE output."""
    runner = llm.engine.ranks.runner
    (stage,) = runner.stages
    steps = [stage.compiled_step(runner.program(stage, bucket)) for bucket in runner.buckets]
    return [step.as_text().count("unfinalized = true") for step in steps]
