"""`glm-jax doctor`: checks the installation, devices, kernels, links and weights."""

import dataclasses
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from glm_jax._src import distributed
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import ConfigError, GlmError
from glm_jax._src.distributed import process
from glm_jax._src.engine.engine import Engine
from glm_jax._src.engine.input_processor import InputProcessor
from glm_jax._src.llm import LLM
from glm_jax._src.ops.kernels import REFERENCE
from glm_jax._src.tools.bench.report import installed_versions
from glm_jax._src.tools.doctor import layer_checks, one_process, speed_checks
from glm_jax._src.tools.doctor.exam import Exam
from glm_jax._src.tools.doctor.examiner import ON_REFERENCES, Examiner
from glm_jax._src.tools.doctor.findings import Finding, Status, skipped

logger = logging.getLogger(__name__)

_MACHINE_CHECKS = (
    Examiner.installation,
    Examiner.memory,
    Examiner.kernels,
    Examiner.all_reduce,
    Examiner.peer_access,
    Examiner.exchange,
    Examiner.links,
)
# The model cannot be loaded after one of these has failed.
_NEEDED_TO_LOAD = {"build", "model", "model kernels"}
# Reported variables. None of them holds a secret.
_VARIABLES = ("CUDA_", "JAX_", "NCCL_", "XLA_")


class UnhealthyError(GlmError):
    """At least one of the doctor's checks failed."""


def run(
    config: EngineConfig, *, processes: bool, weights: bool = False, json_path: Path | None = None
) -> None:
    """Prints each finding as it comes, and raises at the end if any is a failure."""
    if weights and (config.load_format == "dummy" or config.single_rank):
        raise ConfigError(
            "--weights needs the whole model: no --load-format dummy or --single-rank"
        )
    findings: list[Finding] = []
    try:
        for finding in _examine(config, processes, weights):
            print(finding, flush=True)
            findings.append(finding)
            # Each time, so that a hang or a crash leaves what was found before it.
            _write_report(json_path, config, findings, "unfinished")
    except BaseException as error:
        _write_report(json_path, config, findings, process.describe_error(error))
        raise
    _write_report(json_path, config, findings, None)
    if failed := [finding.subject for finding in findings if finding.status is Status.FAILED]:
        raise UnhealthyError(f"{len(failed)} check(s) failed: {'; '.join(failed)}")
    print("No check failed.")


def _examine(config: EngineConfig, processes: bool, weights: bool) -> Iterator[Finding]:
    leads = config.node_rank == 0
    input_processor = InputProcessor(config) if leads else None
    if weights and input_processor:
        input_processor.require_tokenizer("--weights")
    as_llm = skipped("one process", "the ranks of this run are one process already")
    if leads and (processes or config.share_gpu or config.nnodes > 1):
        logger.info("trying the demo model in one process, as LLM runs it")
        as_llm = one_process.check(config)

    with distributed.start(config, processes=processes, make_runner=Examiner) as group:
        failed = set()
        for check in _MACHINE_CHECKS:
            for finding in group.call(check):
                failed |= {finding.subject} if finding.status is Status.FAILED else set()
                yield finding
        yield as_llm
        if failed & _NEEDED_TO_LOAD:
            yield skipped("loaded model", "it cannot be loaded, as said above")
            return
        on_gpu = group.runner.on_gpu
        if weights or on_gpu:
            group.call(Examiner.load, weights)
        if weights and input_processor:
            yield from _examine_weights(_LoadedRanks(group), input_processor)
        if on_gpu:
            yield from _LoadedRanks(group).call(speed_checks.check_speed)
        else:
            yield skipped("speed", "times on CPU say nothing of a GPU")


def _examine_weights(ranks: "_LoadedRanks", input_processor: InputProcessor) -> Iterator[Finding]:
    runner = ranks.runner
    if runner.kernels is REFERENCE:
        yield skipped("layers", ON_REFERENCES)
    else:
        # Code and prose that every installation has.
        text = "".join(
            path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))
        )
        length = layer_checks.text_length(runner.model_config)
        token_ids = np.resize(np.array(input_processor.encode(text), np.int32), length)
        yield ranks.call(layer_checks.check_layers, token_ids)
    with Engine(runner.config, ranks, input_processor=input_processor) as engine:
        exam = Exam(LLM._from_engine(engine), runner.model_config, runner.sizes.max_model_len)
        yield from exam.findings()


class _LoadedRanks(distributed.RankGroup[Any]):
    """The examiners' runners as a group of their own, which an engine can borrow."""

    def __init__(self, examiners: distributed.RankGroup[Examiner]) -> None:
        super().__init__(examiners.runner.runner, examiners._followers)
        self._examiners = examiners

    def call(self, target: process.Target, *args: Any) -> Any:
        return self._examiners.call(_on_runner, target, args)

    def close(self, error: BaseException | None = None) -> None:
        if error is not None:
            self._examiners.close(error)


def _on_runner(examiner: Examiner, target: process.Target, args: tuple[Any, ...]) -> Any:
    return process.invoke(examiner.runner, target, args)


def _write_report(
    path: Path | None, config: EngineConfig, findings: list[Finding], error: str | None
) -> None:
    if path is None:
        return
    report = {
        "versions": installed_versions(),
        "settings": dataclasses.asdict(config),
        "environment": {k: v for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLES)},
        "error": error,
        "rows": [finding.as_row() for finding in findings],
    }
    # A NaN is a finding too, and JSON has no number for it.
    report = json.loads(json.dumps(report), parse_constant=str)
    try:
        path.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as cause:
        raise ConfigError(f"cannot write {path}: {cause.strerror}") from None
