"""`glm-jax generate`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import logging
import sys
from typing import TYPE_CHECKING, Any

from glm_jax._src import distributed
from glm_jax._src.cli import flags
from glm_jax._src.cli.input_file import Input, read_inputs
from glm_jax._src.core.engine_config import MAX_SPECULATIVE_TOKENS, EngineConfig
from glm_jax._src.core.errors import ConfigError, EngineError
from glm_jax._src.core.sampling_params import SamplingParams

if TYPE_CHECKING:
    from glm_jax._src.cli.prompts import Task
    from glm_jax._src.engine.outputs import RequestOutput
    from glm_jax._src.llm import LLM

logger = logging.getLogger(__name__)

_DEFAULT_MAX_TOKENS = 1024
# None of these is above the engine's own default, on any device.
_FEW_INPUTS = 8
_SMALL_STEPS = (64, 256)

_SAMPLING_HELP = {
    "max_tokens": f"most tokens in each reply (default: {_DEFAULT_MAX_TOKENS})",
    "temperature": "0 is greedy (default: the model's generation_config.json)",
    "top_p": "sample from the likeliest tokens that add up to this probability",
    "top_k": "sample from this many likeliest tokens",
    "seed": "makes sampling repeatable",
    "ignore_eos": "go on after an end-of-text token",
}


def add_command(commands: flags.Commands) -> None:
    group = flags.add_command(commands, "generate", "answer a prompt, or a file of them", _run)
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="one chat turn")
    source.add_argument(
        "--input-file",
        metavar="FILE",
        help="JSON Lines, each with `messages`, or with `prompt` as text or token ids; - is stdin",
    )
    group.add_argument("--json", action="store_true", help="print one JSON line for each input")
    flags.add_fields(group, SamplingParams, _SAMPLING_HELP)
    for name, what in (("--logprobs", "generated"), ("--prompt-logprobs", "prompt")):
        group.add_argument(
            name,
            action="store_const",
            const=0,
            help=f"with --json, add the log-probability of each {what} token",
        )
    group.set_defaults(max_tokens=_DEFAULT_MAX_TOKENS)


def _run(arguments: argparse.Namespace, config: EngineConfig) -> None:
    params = flags.read_fields(SamplingParams, arguments)
    if not arguments.json and 0 in (params.logprobs, params.prompt_logprobs):
        raise ConfigError("--logprobs and --prompt-logprobs need --json")
    if arguments.prompt is None:
        inputs = read_inputs(arguments.input_file)
    else:
        inputs = [Input("--prompt", {"messages": [{"role": "user", "content": arguments.prompt}]})]

    from glm_jax._src.cli import prompts
    from glm_jax._src.engine.engine import Engine
    from glm_jax._src.engine.input_processor import InputProcessor
    from glm_jax._src.llm import LLM

    input_processor = InputProcessor(config)
    tasks = prompts.prepare(inputs, params, config, input_processor)
    config = shrink_batch(config, [len(task.prompt.token_ids) for task in tasks])

    with (
        distributed.start(config, processes=flags.as_processes(arguments)) as group,
        Engine(config, group, input_processor=input_processor) as engine,
    ):
        # Only now is the limit known that the memory sets.
        for task in tasks:
            with prompts.naming(task.where):
                engine.check_prompt(task.prompt.token_ids, task.params)
        if len(tasks) == 1 and not arguments.json:
            _stream(LLM._from_engine(engine), tasks[0])
        else:
            _print_batch(LLM._from_engine(engine), tasks, arguments.json)


def shrink_batch(config: EngineConfig, lengths: list[int]) -> EngineConfig:
    """Spares compiling the steps that these prompts could never fill."""
    if len(lengths) <= (config.max_num_seqs or _FEW_INPUTS):
        config = dataclasses.replace(config, max_num_seqs=len(lengths))
    most = sum(max(length, 1 + MAX_SPECULATIVE_TOKENS) for length in lengths)
    step = config.max_num_batched_tokens or next((n for n in _SMALL_STEPS if most <= n), None)
    return dataclasses.replace(config, max_num_batched_tokens=step)


def _stream(llm: LLM, task: Task) -> None:
    # On a terminal, the engine's periodic log line would land in the middle of the reply.
    logging.disable(logging.INFO)
    print(_opening(task), end="")
    try:
        for delta in llm.stream(task.prompt, task.params):
            print(delta.text, end="", flush=True)
    finally:
        logging.disable(logging.NOTSET)
        print()
    if delta.finish_reason == "length" and not task.params.ignore_eos:
        logger.info("The reply was cut at --max-tokens or --max-model-len.")


def _print_batch(llm: LLM, tasks: list[Task], as_json: bool) -> None:
    results = llm.generate(
        [task.prompt for task in tasks],
        [task.params for task in tasks],
        use_tqdm=logger.isEnabledFor(logging.INFO) and sys.stderr.isatty(),
    )
    if as_json:
        print("\n".join(json.dumps(_record(result)) for result in results))
    else:
        texts = (_opening(task) + result.outputs[0].text for task, result in zip(tasks, results))
        print("\n\n".join(texts))
    for task, result in zip(tasks, results):
        if result.error:
            raise EngineError(f"{task.where}: {result.error}")


def _opening(task: Task) -> str:
    """The template opens the reasoning and the model closes it. A reader needs both tags."""
    return "<think>" if task.prompt.starts_in_reasoning else ""


def _record(result: RequestOutput) -> dict[str, Any]:
    output = result.outputs[0]
    record: dict[str, Any] = {
        "text": output.text,
        "token_ids": list(output.token_ids),
        "finish_reason": output.finish_reason,
        "cached_tokens": result.num_cached_tokens,
    }
    for name, token_ids, entries in (
        ("logprobs", output.token_ids, output.logprobs),
        ("prompt_logprobs", result.prompt_token_ids, result.prompt_logprobs),
    ):
        if entries is not None:
            record[name] = [entry and entry[i].logprob for i, entry in zip(token_ids, entries)]
    if result.error:
        record["error"] = str(result.error)
    return record
