"""Prompts as `LLM`'s callers give them, checked and made ready to submit."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from glm_jax._src.core.errors import RequestError
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.deltas import Delta
from glm_jax._src.engine.engine import Engine, RequestHandle
from glm_jax._src.engine.input_processor import TokenIds
from glm_jax._src.engine.tokens import Tokens
from glm_jax._src.text.chat_template import ChatPrompt
from glm_jax._src.text.grammar.matcher import Grammar

# A mapping holds "prompt" or "prompt_token_ids", as in vLLM.
Prompt = str | TokenIds | ChatPrompt | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


class Job(NamedTuple):
    """One prompt. Each of its `params.n` choices is a request of its own."""

    text: str | None
    tokens: Tokens
    starts_in_reasoning: bool
    params: SamplingParams
    grammar: Grammar | None

    def submit(
        self, engine: Engine, index: int, on_delta: Callable[[Delta], None]
    ) -> RequestHandle:
        params = self.params
        if index and params.seed is not None:
            params = dataclasses.replace(params, seed=(params.seed + index) % 2**63)
        if index and params.prompt_logprobs is not None:
            # The first has them, and the others may take the prompt from the cache.
            params = dataclasses.replace(params, prompt_logprobs=None)
        return engine.submit(
            self.tokens,
            params,
            on_delta,
            starts_in_reasoning=self.starts_in_reasoning,
            grammar=self.grammar,
        )


def make_jobs(engine: Engine, prompts: Any, params: Params, **tool_use: Any) -> list[Job]:
    """From one prompt or many."""
    if hasattr(prompts, "__array__"):
        prompts = np.asarray(prompts)
    elif isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping):
        prompts = list(prompts)
    is_batch = isinstance(prompts, list) or getattr(prompts, "ndim", 0) > 0
    if not is_batch or (len(prompts) and isinstance(prompts[0], numbers.Number)):
        prompts = [prompts]
    if not isinstance(params, list | tuple):
        params = [params or SamplingParams()] * len(prompts)  # type: ignore[list-item]
    if len(params) != len(prompts):
        raise RequestError(f"{len(prompts)} prompts came with {len(params)} SamplingParams")
    jobs = []
    for index, pair in enumerate(zip(prompts, params)):
        try:
            jobs.append(make_job(engine, *pair, **tool_use))
        except RequestError as error:
            if len(prompts) == 1:
                raise
            raise type(error)(f"prompt {index}: {error}") from None
    return jobs


def make_job(engine: Engine, prompt: Any, params: SamplingParams, **tool_use: Any) -> Job:
    if not isinstance(params, SamplingParams):
        raise RequestError(f"sampling_params must be SamplingParams, not {params!r:.80}")
    if isinstance(prompt, Mapping):
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    processor, text, starts_in_reasoning = engine.input_processor, None, False
    if isinstance(prompt, str):
        text, prompt = prompt, processor.encode(prompt)
    elif isinstance(prompt, ChatPrompt):
        prompt, starts_in_reasoning = prompt.token_ids, prompt.starts_in_reasoning
    grammar = processor.grammars.compile(params.structured_outputs, **tool_use)
    processor.check_params(params, grammar)
    return Job(text, engine.prepare_prompt(prompt, params), starts_in_reasoning, params, grammar)
