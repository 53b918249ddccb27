"""The engine as a Python object."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import os
import queue
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError, EngineError, RequestError
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.deltas import Delta, EngineStats
from glm_jax._src.engine.engine import Engine, RequestHandle
from glm_jax._src.engine.input_processor import TokenIds
from glm_jax._src.engine.outputs import RequestOutput, join_deltas
from glm_jax._src.text.chat_template import ChatPrompt, ChatTemplate
from glm_jax._src.text.grammar.compiler import ToolChoice
from glm_jax._src.text.grammar.matcher import Grammar
from glm_jax._src.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import jax

# A mapping holds "prompt" or "prompt_token_ids", as in vLLM.
Prompt = str | TokenIds | ChatPrompt | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class _Job(NamedTuple):
    text: str | None
    token_ids: np.ndarray
    starts_in_reasoning: bool
    params: SamplingParams
    grammar: Grammar | None


class LLM:
    """Loads a model and serves it from a background thread.

    `model` is a folder or a Hugging Face id; None is the demo model. `options` are the CLI's engine
    flags, with underscores. The ranks are devices of this process, or those of `mesh`.
    Several threads may call one `LLM`, and their requests share steps.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        mesh: jax.sharding.Mesh | None = None,
        **options: Any,
    ) -> None:
        known = [field.name for field in dataclasses.fields(EngineConfig)]
        if unknown := sorted(options.keys() - known):
            raise ConfigError(f"LLM has no option {unknown[0]}; it takes {', '.join(known)}")
        if mesh is not None:
            stages = options.get("pipeline_parallel_size") or 1
            options.setdefault("tensor_parallel_size", max(mesh.size // stages, 1))
        config = EngineConfig(model=None if model is None else os.fspath(model), **options)
        self._engine = Engine.start(config, mesh=mesh)
        weakref.finalize(self, self._engine.close)

    @classmethod
    def _from_engine(cls, engine: Engine) -> LLM:
        llm = cls.__new__(cls)
        llm._engine = engine
        return llm

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Runs one prompt or many, as text or token ids, and returns their results in order.

        An invalid prompt raises before any runs. One that fails later has its `error` set.
        """
        return self._run(self._prepare_all(prompts, sampling_params), use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or many, through the checkpoint's chat template.

        `tool_choice`, `parallel_tool_calls` and a tool's `strict` are as in OpenAI's API.
        """
        if isinstance(messages, str | Mapping) or not messages:
            raise RequestError("messages must be a list of messages, or a list of such lists")
        conversations: Any = [messages] if isinstance(messages[0], Mapping) else messages
        prompts = [
            self.encode_chat(conversation, tools=tools, chat_template_kwargs=chat_template_kwargs)
            for conversation in conversations
        ]
        jobs = self._prepare_all(
            prompts,
            sampling_params,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
        )
        return self._run(jobs, use_tqdm)

    def encode_chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> ChatPrompt:
        """A conversation as a prompt for `generate` or `stream`."""
        self._engine.input_processor.require_tokenizer("a chat")
        return self._chat_template.encode(messages, tools, chat_template_kwargs)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> Iterator[Delta]:
        """Yields each step's tokens and text. Dropping the iterator aborts the request."""
        return self._stream(self._prepare(prompt, sampling_params or SamplingParams()))

    def get_tokenizer(self) -> Tokenizer:
        self._engine.input_processor.require_tokenizer("get_tokenizer")
        return self._engine.tokenizer

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def reset_prefix_cache(self) -> None:
        self._engine.reset_prefix_cache()

    def close(self) -> None:
        """Aborts open requests and frees the devices' memory."""
        self._engine.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @functools.cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._engine.folder, self._engine.tokenizer)

    def _prepare_all(self, prompts: Any, params: Params, **tool_use: Any) -> list[_Job]:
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
                jobs.append(self._prepare(*pair, **tool_use))
            except RequestError as error:
                if len(prompts) == 1:
                    raise
                raise type(error)(f"prompt {index}: {error}") from None
        return jobs

    def _prepare(self, prompt: Any, params: SamplingParams, **tool_use: Any) -> _Job:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling_params must be SamplingParams, not {params!r:.80}")
        if isinstance(prompt, Mapping):
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
        text, starts_in_reasoning = None, False
        if isinstance(prompt, str):
            text, prompt = prompt, self._engine.input_processor.encode(prompt)
        elif isinstance(prompt, ChatPrompt):
            prompt, starts_in_reasoning = prompt.token_ids, prompt.starts_in_reasoning
        processor = self._engine.input_processor
        grammar = processor.grammars.compile(params.structured_outputs, **tool_use)
        processor.check_params(params, grammar)
        return _Job(text, self._engine.check_prompt(prompt), starts_in_reasoning, params, grammar)

    def _run(self, jobs: list[_Job], use_tqdm: bool) -> list[RequestOutput]:
        arrivals: queue.SimpleQueue[tuple[int, Delta]] = queue.SimpleQueue()
        deltas: list[list[Delta]] = [[] for _ in jobs]
        handles = []
        try:
            for index, job in enumerate(jobs):
                handles.append(self._submit(job, lambda delta, i=index: arrivals.put((i, delta))))
            with _ProgressBar(len(jobs), visible=use_tqdm and len(jobs) > 1) as progress:
                while progress.num_open:
                    index, delta = arrivals.get()
                    _raise_if_engine_ended(delta)
                    deltas[index].append(delta)
                    progress.add(delta)
        except BaseException:
            for handle in handles:
                handle.abort()
            raise
        return [
            join_deltas(job.text, job.token_ids.tolist(), parts, self._engine.tokenizer)
            for job, parts in zip(jobs, deltas)
        ]

    def _submit(self, job: _Job, on_delta: Callable[..., None]) -> RequestHandle:
        return self._engine.submit(
            job.token_ids,
            job.params,
            on_delta,
            starts_in_reasoning=job.starts_in_reasoning,
            grammar=job.grammar,
        )

    def _stream(self, job: _Job) -> Iterator[Delta]:
        arrivals: queue.SimpleQueue[Delta] = queue.SimpleQueue()
        handle = self._submit(job, arrivals.put)
        try:
            while True:
                delta = arrivals.get()
                _raise_if_engine_ended(delta)
                if delta.error:
                    raise delta.error
                yield delta.unpacked()
                if delta.finish_reason:
                    return
        finally:
            handle.abort()


def _raise_if_engine_ended(delta: Delta) -> None:
    if isinstance(delta.error, EngineError):
        raise delta.error
    if delta.finish_reason == "abort":
        raise EngineError("the engine was closed while a request was open")


class _ProgressBar:
    """Counts finished prompts, and shows the rate of generated tokens beside them."""

    def __init__(self, total: int, *, visible: bool) -> None:
        self.num_open = total
        self._bar = tqdm(
            total=total, desc="Generating", unit="prompt", miniters=0, disable=not visible
        )
        self._num_tokens = 0
        self._start = time.monotonic()

    def add(self, delta: Delta) -> None:
        finished = delta.finish_reason is not None
        self.num_open -= finished
        self._num_tokens += len(delta.token_ids)
        rate = self._num_tokens / max(time.monotonic() - self._start, 1e-9)
        self._bar.set_postfix_str(f"{rate:.0f} tokens/s", refresh=False)
        self._bar.update(int(finished))

    def __enter__(self) -> _ProgressBar:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()
