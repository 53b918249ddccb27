"""Runs an engine along a stored sequence, and judges its log-probabilities."""

import contextlib
import json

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


def prompt_logprobs(llm, tokens):
    entries = generate(llm, tokens, 1, prompt_logprobs=0).prompt_logprobs
    return np.array([e[token].logprob if e else np.nan for e, token in zip(entries, tokens)])


def decode_logprobs(llm, tokens, greedy):
    """Generates the greedy runs of `tokens`, and scores each stored token. Others are NaN.

    Where the engine picks another token, generation starts again from the stored one.
    """
    logprobs = np.full(len(tokens), np.nan)
    edges = np.flatnonzero(np.diff(greedy, prepend=False, append=False))
    for at, end in edges.reshape(-1, 2).tolist():
        while at < end:
            params = SamplingParams(max_tokens=end - at, temperature=0, ignore_eos=True, logprobs=8)
            with contextlib.closing(llm.stream(tokens[:at].tolist(), params)) as deltas:
                for entry in (entry for delta in deltas for entry in delta.logprobs or ()):
                    logprobs[at] = dict(entry.top).get(tokens[at], -np.inf)
                    at += 1
                    if entry.token_id != tokens[at - 1]:
                        break
    return logprobs


def assert_matches(actual, expected):
    """Within 0.001 at 95% of positions: a near tie can flip an expert or a selected position."""
    error = np.abs(actual - expected)
    print(f"largest error {error.max():.1e}")
    assert error.size and np.mean(error < 1e-3) >= 0.95, f"errors: {error}"


def error_ratio(actual, yardstick, exact):
    """Our median error, in units of transformers' own at the same precision. The bound is 2."""
    assert np.isfinite(yardstick).all() and not np.isnan(actual).any()
    return float(np.median(np.abs(actual - exact)) / np.median(np.abs(yardstick - exact)))


def error_ratios(folder, stored, cache, *, decode, ranks=4, **options):
    """`error_ratio` of a BF16 engine in each part of the stored sequences."""
    tokens, greedy = stored["tokens"], stored["greedy"]
    positions = np.arange(len(greedy))
    # The token at position p is predicted from p others, so up to index_topk all are selected.
    beyond = positions > json.loads((folder / "config.json").read_text())["index_topk"]
    below = ~beyond & (positions > 0)

    def ratio(actual, where):
        results = (actual, stored[cache], stored["float32"])
        return error_ratio(*(x[: len(actual), where] for x in results))

    options |= {"dtype": "bfloat16", "kv_cache_dtype": cache, "moe_finalize": "fused"}
    with open_llm(folder, tensor_parallel_size=ranks, **options) as llm:
        prompt = np.array([prompt_logprobs(llm, row) for row in tokens])
        ratios = {"prompt, below": ratio(prompt, below), "prompt, beyond": ratio(prompt, beyond)}
        if decode:
            decoded = np.array([decode_logprobs(llm, row, greedy) for row in tokens[:4]])
            ratios["decode, below"] = ratio(decoded, below & greedy)
            ratios["decode, beyond"] = ratio(decoded, beyond & greedy)
    print(cache, ratios)
    return ratios


def deferred_calls(llm):
    """For each compiled step, how many of its custom calls take an unfinalized MoE output."""
    runner = llm._engine.ranks.runner
    (stage,) = runner.stages
    steps = [
        stage.compiled_step(runner.program(stage, bucket)).compiled for bucket in runner.buckets
    ]
    return [step.as_text().count("unfinalized = true") for step in steps]
