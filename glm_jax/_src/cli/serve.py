"""`glm-jax serve`."""

import argparse
import dataclasses
import functools
import logging

from glm_jax._src.cli import flags, vllm_flags
from glm_jax._src.cli.parser import Parser
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.server.config import ServerConfig

logger = logging.getLogger(__name__)

_EVERYDAY = ("host", "port", "api_key", "served_model_name", "shutdown_timeout")
_SAMPLING_HELP = {
    "seed": "seeds the requests that bring no seed",
    "override_generation_config": "sampling defaults, in place of the checkpoint's",
}


def add_command(commands: flags.Commands) -> None:
    group = flags.add_command(commands, "serve", "serve the model over HTTP", _run)
    parser = commands.choices["serve"]
    helps = {field.name: field.metadata["help"] for field in dataclasses.fields(ServerConfig)}
    limits = [name for name in helps if name.startswith("max_")]
    flags.add_fields(group, ServerConfig, {name: helps.pop(name) for name in _EVERYDAY})
    group = parser.add_argument_group("limits on clients")
    flags.add_fields(group, ServerConfig, {name: helps.pop(name) for name in limits})
    group = parser.add_argument_group("as in vllm serve (docs/deployment.md has all that it takes)")
    flags.add_fields(group, ServerConfig, helps)
    flags.add_fields(group, EngineConfig, _SAMPLING_HELP)
    vllm_flags.add_flags(parser, group)
    parser.finishers.append(functools.partial(_find_model, parser))


def _find_model(parser: Parser, arguments: argparse.Namespace) -> None:
    """MODEL may stand right after a flag that takes several words, which has then swallowed it."""
    if arguments.model is None:
        arguments.model = arguments.model_flag
    lists = getattr(arguments, "word_lists", [])
    candidates = [
        (flag, words)
        for flag, words in lists
        if flag in ("--api-key", "--served-model-name") and len(words) > 1
    ]
    if arguments.model is None and candidates:
        if len(candidates) > 1:
            parser.error("give MODEL before the flags that take several words")
        arguments.model = candidates[0][1].pop()


def _run(arguments: argparse.Namespace, config: EngineConfig) -> None:
    server = flags.read_fields(ServerConfig, arguments)
    for note in arguments.notes:
        logger.info("%s", note)
    from glm_jax._src.server.run import serve

    backend = arguments.distributed_executor_backend
    serve(
        config,
        server,
        # Left open, so that the port answers before the CUDA driver is asked.
        processes=backend and backend == "mp",
        check_folder=functools.partial(vllm_flags.check_quantization, arguments.quantization),
    )
