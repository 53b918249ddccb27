"""Turns `generate`'s inputs into checked token ids, before the slow start of the engine."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from glm_jax._src.cli.input_file import Input
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import RequestError
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.engine.input_processor import InputProcessor
from glm_jax._src.text.chat_template import ChatPrompt, ChatTemplate

# The settings that an input line may give for itself.
LINE_SETTINGS = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop")


@dataclasses.dataclass(frozen=True)
class Task:
    where: str
    prompt: ChatPrompt
    params: SamplingParams


@contextlib.contextmanager
def naming(where: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise type(error)(f"{where}: {error}") from None


def _whole(value: Any) -> Any:
    """pandas writes 20 as 20.0 in a column with an empty cell. Past 2**53 it has lost digits."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def prepare(
    inputs: list[Input],
    params: SamplingParams,
    config: EngineConfig,
    input_processor: InputProcessor,
) -> list[Task]:
    model = ModelConfig.from_folder(input_processor.folder)
    model.check_tensor_parallel(config.tensor_parallel_size)
    longest = config.max_model_len or model.max_position_embeddings
    template = functools.cache(
        lambda: ChatTemplate(input_processor.folder, input_processor.tokenizer)
    )

    def encode(fields: dict[str, Any]) -> ChatPrompt:
        if "messages" in fields:
            input_processor.require_tokenizer("a chat")
            variables = fields.get("chat_template_kwargs")
            if not isinstance(variables, dict | None):
                raise RequestError("`chat_template_kwargs` must be an object")
            return template().encode(fields["messages"], fields.get("tools"), variables)
        prompt = fields["prompt"]
        if not isinstance(prompt, str | list):
            raise RequestError(f"`prompt` must be text or a list of token ids, not {prompt!r:.80}")
        return ChatPrompt(
            input_processor.encode(prompt) if isinstance(prompt, str) else [*map(_whole, prompt)],
            False,
        )

    tasks = []
    for line in inputs:
        with naming(line.where):
            own = {key: _whole(line.fields[key]) for key in LINE_SETTINGS if key in line.fields}
            task = Task(line.where, encode(line.fields), dataclasses.replace(params, **own))
            input_processor.check_prompt(task.prompt.token_ids, longest, task.params)
            input_processor.check_params(task.params)
        tasks.append(task)
    return tasks
