"""Parses the command line and runs the command."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from glm_jax._src import distributed
from glm_jax._src.cli import flags, generate, measure, serve
from glm_jax._src.cli.outcome import run_to_exit


def main(argv: Sequence[str] | None = None) -> NoReturn:
    arguments = build_parser().parse_args(argv)
    run_to_exit(lambda: _run(arguments))


def build_parser() -> argparse.ArgumentParser:
    parser = flags.Parser(prog="glm-jax", description="Serve GLM-5.x from JAX on NVIDIA GPUs.")
    parser.add_argument("--version", action="version", version=distributed.versions())
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    generate.add_command(commands)
    serve.add_command(commands)
    measure.add_commands(commands)
    return parser


def _run(arguments: argparse.Namespace) -> None:
    config = flags.engine_config(arguments)
    if config.node_rank > 0:
        distributed.follow(config)
    arguments.run(arguments, config)
