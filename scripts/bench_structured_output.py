"""Milliseconds a decode step through the engine, free and constrained, measured by turns.

    python scripts/bench_structured_output.py scripts/glm-5.2-nvfp4 --load-format dummy -tp 4 \
        --single-rank --max-num-seqs 8 --tokenizer-file tokenizer.json

Prompts are short, which makes the forward pass that hides the masks as short as it gets.
"""

import dataclasses
import functools
import queue
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema_rs
import numpy as np
import pydantic_core

from glm_jax import SamplingParams, StructuredOutputsParams
from glm_jax._src import distributed
from glm_jax._src.cli import flags
from glm_jax._src.cli.outcome import run_to_exit
from glm_jax._src.core.errors import GlmError
from glm_jax._src.engine.deltas import Delta
from glm_jax._src.engine.engine import Engine
from glm_jax._src.text.grammar.matcher import Grammar
from glm_jax._src.text.tags import END_VALUE
from glm_jax._src.tools.bench.report import format_table, write_report

PROMPT_TOKENS = 16
# Steps before the timed ones, in which the requests join.
MARGIN_STEPS = 6

FINDING = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "maxLength": 40},
        "line": {"type": "integer", "minimum": 1, "maximum": 9999},
        "kind": {"enum": ["bug", "style", "question"]},
        "note": {"type": "string", "maxLength": 120},
    },
    "required": ["path", "line", "kind", "note"],
    "additionalProperties": False,
}
WRITE = {"name": "write", "parameters": {"properties": {"text": {}}, "required": ["text"]}}
CALL_START = "<tool_call>write<arg_key>text</arg_key><arg_value>"
# It allows most of the vocabulary, but not all, which is the dearest kind of mask.
WORDS = "[a-zA-Z ]{4000}"


class Case(NamedTuple):
    grammar: Grammar | None
    # Whether a text is the start of a valid reply.
    is_valid: Callable[[str], Any]


def make_cases(engine: Engine) -> dict[str, Case]:
    """None of them can end within the timed steps."""
    compile_grammar = engine.input_processor.grammars.compile
    findings = StructuredOutputsParams(json={"type": "array", "items": FINDING, "minItems": 1000})
    return {
        "free": Case(None, bool),
        "JSON schema": Case(compile_grammar(findings), starts_findings),
        "tool call": Case(
            compile_grammar(None, [WRITE], "required"), lambda text: text.startswith(CALL_START)
        ),
        "regex": Case(
            compile_grammar(StructuredOutputsParams(regex=WORDS)),
            re.compile("[a-zA-Z ]+").fullmatch,
        ),
    }


def starts_findings(text: str) -> bool:
    *whole, _ = pydantic_core.from_json(text, allow_partial=True)
    return all(jsonschema_rs.is_valid(FINDING, finding) for finding in whole)


def time_steps(engine: Engine, case: Case, requests: int, steps: int, seed: int) -> float:
    """Seconds a step, from the times at which the last request to start got its tokens."""
    rng = np.random.default_rng(seed)
    inbox: queue.SimpleQueue[tuple[int, float, Delta]] = queue.SimpleQueue()

    def arrive(index: int, delta: Delta) -> None:
        inbox.put((index, time.perf_counter(), delta))

    handles = []
    for index in range(requests):
        params = SamplingParams(
            temperature=1,
            top_p=0.95,
            seed=int(rng.integers(2**32)),
            ignore_eos=case.grammar is None,
            logit_bias={engine.tokenizer.control_id(END_VALUE): -100},
        )
        prompt = rng.integers(engine.tokenizer.vocab_size, size=PROMPT_TOKENS)
        on_delta = functools.partial(arrive, index)
        handles.append(engine.submit(prompt, params, on_delta, grammar=case.grammar))
    times, texts = [], [""] * requests
    while len(times) <= MARGIN_STEPS + steps:
        index, arrived, delta = inbox.get()
        if delta.finish_reason:
            raise delta.error or GlmError("a request ended inside the timed steps")
        texts[index] += delta.text
        if index == requests - 1:
            times.append(arrived)
    for handle in handles:
        handle.abort()
    for text in texts:
        if not case.is_valid(text):
            raise GlmError(f"this does not start a valid reply: {text!r}")
    return (times[-1] - times[MARGIN_STEPS]) / steps


def measure(engine: Engine, requests: int, steps: int, repeats: int) -> list[dict[str, Any]]:
    cases = make_cases(engine)
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for seed in range(repeats):
        for name, case in cases.items():
            seconds[name].append(time_steps(engine, case, requests, steps, seed))
    ms = {name: 1e3 * statistics.median(own) for name, own in seconds.items()}
    return [
        {
            "requests": requests,
            "case": name,
            "ms": ms[name],
            "slowest_ms": 1e3 * max(seconds[name]),
            "overhead_percent": 100 * (ms[name] / ms["free"] - 1),
        }
        for name in cases
    ]


def main() -> None:
    parser = flags.benchmark_parser(__doc__)
    parser.add_argument("--tokenizer-file", help="for a MODEL that is only a config")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    config = flags.engine_config(arguments)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        if arguments.tokenizer_file:
            shutil.copy(Path(arguments.model, "config.json"), folder)
            shutil.copy(arguments.tokenizer_file, Path(folder, "tokenizer.json"))
            config = dataclasses.replace(config, model=folder)
        with Engine.start(config, processes=distributed.gpu_count() > 0) as engine:
            for requests in arguments.requests:
                own = measure(engine, requests, arguments.steps, arguments.repeats)
                print(format_table(own), flush=True)
                rows += own
    write_report(arguments.json, rows)


if __name__ == "__main__":
    run_to_exit(main)
