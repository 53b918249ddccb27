"""Flags made from the fields of a settings dataclass, so that each setting is declared once."""

import argparse
import dataclasses
import json
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

from glm_jax._src import distributed
from glm_jax._src.cli.parser import MergeObjects, json_object, size
from glm_jax._src.cli.parser import Parser as Parser
from glm_jax._src.core.engine_config import EngineConfig

Settings = TypeVar("Settings")
Commands: TypeAlias = "argparse._SubParsersAction[Any]"
Command = Callable[[argparse.Namespace, EngineConfig], None]

ENGINE_HELP = {
    "ranks": {
        "tensor_parallel_size": "ranks that split each layer; on CPU they are virtual devices",
        "pipeline_parallel_size": "stages that split the layers",
        "share_gpu": "put all ranks on one GPU, to check results; it is slow",
        "single_rank": "run only rank 0's shard, to time it on one GPU; the text is meaningless",
        "nnodes": "hosts that split the ranks",
        "node_rank": "this host's number; host 0 takes the input and decides the settings",
        "master_addr": "the address of host 0",
        "master_port": "the port on which host 0 waits for the others",
    },
    "model": {
        "moe_finalize": "sum the experts inside the all-reduce kernel, or before it in XLA",
        "disable_custom_all_reduce": "use XLA's own all-reduce and norm throughout",
        "kernels": "portable leaves out the kernels that only this kind of GPU can run",
        "dtype": "of arithmetic and caches; float32 is for checking against a reference",
        "kv_cache_dtype": "of latents and indexer keys; auto follows the checkpoint",
        "dense_weight_dtype": "of the projections and shared experts; auto keeps FP8 ones",
        "load_format": "dummy makes seeded random weights from the config alone",
        "revision": "the branch, tag or commit of a Hugging Face id",
        "download_dir": "the cache folder for Hugging Face downloads",
    },
    "sizes (chosen from the model and the device unless given)": {
        "max_model_len": "most tokens in one sequence, prompt included",
        "max_num_seqs": "most requests in one step",
        "max_num_batched_tokens": "most tokens in one step; longer prompts go in chunks",
        "long_prefill_token_threshold": "most tokens in a chunk beside other requests; 0 is off",
        "kv_cache_tokens": "size of the cache",
        "gpu_memory_utilization": "share of each GPU's memory to use",
    },
    "features": {
        "num_speculative_tokens": "MTP drafts a step, 0 to 5; 3 if the model has the layer",
        "synthetic_acceptance_length": "force this mean of tokens per step; the text is WRONG",
        "enable_prefix_caching": "reuse the cache of prompts seen before",
        "kv_offloading_size": "GiB of host memory, in all, for evicted cache pages",
    },
}
_SHORT = {"tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"]}
_METAVARS = {int: "N", float: "X", str: "TEXT"}
_SIZES = ("max_model_len", "max_num_batched_tokens", "kv_cache_tokens", "max_num_queued_tokens")


def add_command(
    commands: Commands, name: str, summary: str, run: Command
) -> argparse._ArgumentGroup:
    """Adds a command that takes MODEL and the engine's flags. Returns the group for its own."""
    parser = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:])
    parser.usage = "%(prog)s [MODEL] [flags]"
    parser.set_defaults(run=run)
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a checkpoint folder or a Hugging Face id; without it, the built-in demo model",
    )
    own = parser.add_argument_group(name)
    for title, helps in ENGINE_HELP.items():
        group = parser.add_argument_group(title)
        add_fields(group, EngineConfig, helps)
        if title == "ranks":
            group.add_argument(
                "--distributed-executor-backend",
                choices=["mp", "uni"],
                help="a process for each rank (the default on GPUs), or one for all (on CPU)",
            )
    return own


def benchmark_parser(description: str | None) -> Parser:
    """For a script that times an engine: MODEL, `--json` and the engine's flags."""
    parser = Parser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", metavar="MODEL")
    parser.add_argument("--json", type=Path, metavar="FILE")
    for title, helps in ENGINE_HELP.items():
        add_fields(parser.add_argument_group(title), EngineConfig, helps)
    return parser


def engine_config(arguments: argparse.Namespace) -> EngineConfig:
    return read_fields(EngineConfig, arguments)


def as_processes(arguments: argparse.Namespace) -> bool:
    """Whether each rank is to be a process."""
    backend = arguments.distributed_executor_backend
    return backend == "mp" if backend else distributed.gpu_count() > 0


def add_fields(group: argparse._ArgumentGroup, settings: type, helps: Mapping[str, str]) -> None:
    """Adds a flag for each field that `helps` names."""
    hints = typing.get_type_hints(settings)
    defaults: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(settings)}
    for name, text in helps.items():
        options = _options(hints[name], defaults[name])
        if name in _SIZES:
            options["type"] = _length if name == "max_model_len" else size
        if isinstance(defaults[name], tuple):
            text += f" (default: {' '.join(defaults[name])})" if defaults[name] else ""
        elif defaults[name] is not None and hints[name] is not bool:
            text += f" (default: {defaults[name]})"
        group.add_argument(
            "--" + name.replace("_", "-"),
            *_SHORT.get(name, []),
            default=defaults[name],
            help=text.replace("%", "%%"),
            **options,
        )


def read_fields(settings: type[Settings], arguments: argparse.Namespace) -> Settings:
    names = typing.get_type_hints(settings)
    return settings(**{name: value for name, value in vars(arguments).items() if name in names})


def _options(hint: Any, default: Any) -> dict[str, Any]:
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction if default else "store_true"}
    if typing.get_origin(hint) is Literal:
        choices = typing.get_args(hint)
        return {"choices": choices, "type": type(choices[0])}
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is Sequence:
        return {"action": _Words, "nargs": "+", "metavar": "TEXT"}
    if typing.get_origin(hint) in (dict, Mapping):
        return {"action": MergeObjects, "type": json_object, "metavar": "JSON"}
    return {"type": hint, "metavar": _METAVARS[hint]}


def _length(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else size(text)


_length.__name__ = "length"  # argparse names a bad value's type by it


class _Words(argparse.Action):
    """Takes several words. vLLM's CORS flags take one JSON list instead."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        if option.startswith("--allowed-") and values[0].startswith("["):
            try:
                values = list(map(str, json.loads(" ".join(values))))
            except ValueError as error:
                raise argparse.ArgumentError(self, f"not a JSON list: {error}") from None
        setattr(namespace, self.dest, values)
        namespace.word_lists = [*getattr(namespace, "word_lists", []), (option, values)]
