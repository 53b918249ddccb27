"""The engine as a Python object."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import os
import queue
import time
import weakref
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError, EngineError, RequestError
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.deltas import Delta, EngineStats
from glm_jax._src.engine.engine import Engine
from glm_jax._src.engine.jobs import Job, Params, Prompt, make_job, make_jobs
from glm_jax._src.engine.outputs import RequestOutput, join_deltas, parse_chat
from glm_jax._src.engine.replicas import Replicas
from glm_jax._src.engine.residency import Residency
from glm_jax._src.text.chat_template import ChatPrompt, ChatTemplate
from glm_jax._src.text.declared_tools import DeclaredTools
from glm_jax._src.text.grammar.compiler import ToolChoice
from glm_jax._src.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import jax

    from glm_jax._src.nn.model import GlmForCausalLM

    Weights = GlmForCausalLM | Mapping[str, Any] | Iterable[tuple[str, Any]]

Messages = Sequence[Mapping[str, Any]]


class LLM:
    """Loads a model and serves it from a background thread.

    `model` is a folder or a Hugging Face id; None is the demo model. `options` are the CLI's engine
    flags, with underscores. The ranks are devices of this process, or those of `mesh`. A mesh
    with more devices than ranks holds several replicas, and requests are spread over them.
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
        self._replicas = Replicas.start(config, mesh)
        self._residency = Residency(self._replicas)
        weakref.finalize(self, self._replicas.close)

    @classmethod
    def _from_engine(cls, engine: Engine) -> LLM:
        llm = cls.__new__(cls)
        llm._replicas = Replicas([engine])
        llm._residency = Residency(llm._replicas)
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
        return self._run(make_jobs(self._engine, prompts, sampling_params), use_tqdm)

    async def generate_async(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """`generate` that leaves the event loop free. Cancelling it aborts its requests."""
        jobs = await asyncio.to_thread(make_jobs, self._engine, prompts, sampling_params)
        choices = _empty_choices(jobs)
        async with contextlib.aclosing(self._deltas_async(jobs)) as deltas:
            async for number, delta in deltas:
                choices[number][delta.index].append(delta)
        return await asyncio.to_thread(self._join, jobs, choices)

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

        Each choice also has its `reasoning`, `content` and `tool_calls`.
        `tool_choice`, `parallel_tool_calls` and a tool's `strict` are as in OpenAI's API.
        """
        if isinstance(messages, str | Mapping) or not messages:
            raise RequestError("messages must be a list of messages, or a list of such lists")
        conversations: Any = [messages] if isinstance(messages[0], Mapping) else messages
        prompts = [
            self.encode_chat(conversation, tools=tools, chat_template_kwargs=chat_template_kwargs)
            for conversation in conversations
        ]
        jobs = make_jobs(
            self._engine,
            prompts,
            sampling_params,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
        )
        results, declared = self._run(jobs, use_tqdm), DeclaredTools(tools)
        for job, result in zip(jobs, results):
            for output in result.outputs:
                parse_chat(output, job, self._engine.tokenizer, declared)
        return results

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
        return self._stream(make_job(self._engine, prompt, sampling_params or SamplingParams()))

    async def stream_async(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> AsyncIterator[Delta]:
        """`stream` for `async for`. Cancelling, closing or dropping it aborts the request."""
        params = sampling_params or SamplingParams()
        job = await asyncio.to_thread(make_job, self._engine, prompt, params)
        async with contextlib.aclosing(self._deltas_async([job])) as deltas:
            async for _, delta in deltas:
                yield _streamed(delta)

    def get_tokenizer(self) -> Tokenizer:
        self._engine.input_processor.require_tokenizer("get_tokenizer")
        return self._engine.tokenizer

    def stats(self) -> EngineStats:
        """Summed over the replicas."""
        return self._replicas.stats()

    def reset_prefix_cache(self) -> None:
        for engine in self._replicas.engines:
            engine.reset_prefix_cache()

    def update_weights(self, source: Weights) -> None:
        """Replaces weights in place, once open requests have ended, and clears the caches.

        `source` is a `GlmForCausalLM`, or a mapping or iterator of names and unquantized arrays:
        all of the model or any part. A model or mapping is checked before anything changes. If an
        update fails midway, requests are refused until every weight has been given again.
        """
        state_dict = getattr(source, "state_dict", None)
        self._residency.update_weights(state_dict() if state_dict else source)

    def sleep(self, level: int = 1) -> None:
        """Gives the cache's memory back to JAX, and at level 2 the weights' too.

        It waits for open requests, and refuses new ones until `wake_up`.
        """
        self._residency.sleep(level)

    def wake_up(self) -> None:
        """Takes the memory again. After level 2, `update_weights` must also give every weight."""
        self._residency.wake_up()

    def close(self) -> None:
        """Aborts open requests and frees the devices' memory."""
        self._replicas.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        return self._replicas.smallest

    @functools.cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._engine.folder, self._engine.tokenizer)

    def _run(self, jobs: list[Job], use_tqdm: bool) -> list[RequestOutput]:
        choices, total = _empty_choices(jobs), sum(job.params.n for job in jobs)
        with (
            _ProgressBar(total, visible=use_tqdm and total > 1) as progress,
            contextlib.closing(self._deltas(jobs)) as deltas,
        ):
            for number, delta in deltas:
                choices[number][delta.index].append(delta)
                progress.add(delta)
        return self._join(jobs, choices)

    def _join(self, jobs: list[Job], choices: list[list[list[Delta]]]) -> list[RequestOutput]:
        return [join_deltas(*pair, self._engine.tokenizer) for pair in zip(jobs, choices)]

    def _stream(self, job: Job) -> Iterator[Delta]:
        with contextlib.closing(self._deltas([job])) as deltas:
            for _, delta in deltas:
                yield _streamed(delta)

    def _deltas(self, jobs: list[Job]) -> Generator[tuple[int, Delta]]:
        """Every delta with its job's number, as they come. Closing it aborts what is open."""
        arrivals: queue.SimpleQueue[tuple[int, Delta]] = queue.SimpleQueue()
        num_open = sum(job.params.n for job in jobs)
        with self._replicas.running(jobs, lambda *arrival: arrivals.put(arrival)):
            while num_open:
                number, delta = arrivals.get()
                num_open -= _is_last(delta)
                yield number, delta

    async def _deltas_async(self, jobs: list[Job]) -> AsyncGenerator[tuple[int, Delta]]:
        arrivals: asyncio.Queue[tuple[int, Delta]] = asyncio.Queue()
        loop, num_open = asyncio.get_running_loop(), sum(job.params.n for job in jobs)

        def deliver(*arrival: Any) -> None:
            # An aborted request's last delta may come after the loop has closed.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(arrivals.put_nowait, arrival)

        with self._replicas.running(jobs, deliver):
            while num_open:
                number, delta = await arrivals.get()
                num_open -= _is_last(delta)
                yield number, delta


def _empty_choices(jobs: list[Job]) -> list[list[list[Delta]]]:
    return [[[] for _ in range(job.params.n)] for job in jobs]


def _is_last(delta: Delta) -> bool:
    """Raises if it is the engine that has ended, and not just the request."""
    if isinstance(delta.error, EngineError):
        raise delta.error
    if delta.finish_reason == "abort":
        raise EngineError("the engine was closed while a request was open")
    return delta.finish_reason is not None


def _streamed(delta: Delta) -> Delta:
    if delta.error:
        raise delta.error
    return delta.unpacked()


class _ProgressBar:
    """Counts finished requests, and shows the rate of generated tokens beside them."""

    def __init__(self, total: int, *, visible: bool) -> None:
        self._bar = tqdm(
            total=total, desc="Generating", unit="request", miniters=0, disable=not visible
        )
        self._num_tokens = 0
        self._start = time.monotonic()

    def add(self, delta: Delta) -> None:
        finished = delta.finish_reason is not None
        self._num_tokens += len(delta.token_ids)
        rate = self._num_tokens / max(time.monotonic() - self._start, 1e-9)
        self._bar.set_postfix_str(f"{rate:.0f} tokens/s", refresh=False)
        self._bar.update(int(finished))

    def __enter__(self) -> _ProgressBar:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()
