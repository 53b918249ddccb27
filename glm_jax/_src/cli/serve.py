"""`glm-jax serve`."""

import argparse
import dataclasses

from glm_jax._src.cli import flags
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.server.config import ServerConfig


def add_command(commands: flags.Commands) -> None:
    group = flags.add_command(commands, "serve", "serve the OpenAI API over HTTP", _run)
    helps = {field.name: field.metadata["help"] for field in dataclasses.fields(ServerConfig)}
    flags.add_fields(group, ServerConfig, helps)


def _run(arguments: argparse.Namespace, config: EngineConfig, processes: bool) -> None:
    server = flags.read_fields(ServerConfig, arguments)
    from glm_jax._src.server.run import serve

    serve(config, server, processes=processes)
