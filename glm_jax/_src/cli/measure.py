"""`glm-jax bench`, `glm-jax profile` and `glm-jax doctor`."""

import argparse
import importlib
from pathlib import Path

from glm_jax._src.cli import flags
from glm_jax._src.core.engine_config import EngineConfig


def add_commands(commands: flags.Commands) -> None:
    bench = commands.add_parser("bench", help="time the model's steps")
    kinds = bench.add_subparsers(title="benchmarks", metavar="KIND", required=True)

    run = _runner("tools.bench.forward", "json_path")
    _add_json(flags.add_command(kinds, "forward", "time a decode step beside its floor", run))

    run = _runner("tools.bench.prefill", "json_path", "tokens", "context")
    group = flags.add_command(kinds, "prefill", "time the prefill of a long prompt", run)
    group.add_argument("--tokens", type=int, metavar="N", help="new tokens (default: 32000)")
    group.add_argument("--context", type=int, metavar="N", help="cached before them (default: 0)")
    _add_json(group)

    run = _runner("tools.profile.profile", "json_path", "output", "requests", "context", "rounds")
    summary = "trace a decode step fused, unfused and with XLA's own all-reduce"
    group = flags.add_command(commands, "profile", summary, run)
    group.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="for the page, the JSON and the traces (default: glm-jax-profile)",
    )
    group.add_argument("--requests", type=int, metavar="N", help="profile this batch alone")
    group.add_argument("--context", type=int, metavar="N", help="profile this length alone")
    group.add_argument("--rounds", type=int, metavar="N", help="of timing (default: 20)")
    _add_json(group)

    summary = "check the devices, the kernels and that the model fits"
    run = _runner("tools.doctor.doctor", "json_path", "weights")
    group = flags.add_command(commands, "doctor", summary, run)
    group.add_argument(
        "--weights", action="store_true", help="load MODEL, and check its layers and its answers"
    )
    _add_json(group)


def _runner(module: str, *options: str) -> flags.Command:
    """Calls the module's `run` with those of `options` that were given. The module imports jax."""

    def run(arguments: argparse.Namespace, config: EngineConfig) -> None:
        given = {name: value for name in options if (value := getattr(arguments, name)) is not None}
        processes = flags.as_processes(arguments)
        importlib.import_module(f"glm_jax._src.{module}").run(config, processes=processes, **given)

    return run


def _add_json(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--json", dest="json_path", type=_new_file, metavar="FILE", help="write the rows here too"
    )


def _new_file(text: str) -> Path:
    """Checked now, so that minutes of measuring are not lost to a typing error."""
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder, and a file is needed")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    return path
