"""Turns step plans into launches. Every rank process has one, and all get the same calls."""

import dataclasses
import functools
import gc
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from glm_jax._src.core import progress
from glm_jax._src.core.engine_config import GIB, EngineConfig
from glm_jax._src.core.page_moves import PageMoves
from glm_jax._src.core.plan import Admission, StepPlan, TokenMasks, mask_words
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.core.xla_settings import Graphs
from glm_jax._src.model.execution import Execution
from glm_jax._src.ops.comm.workspace import Workspace
from glm_jax._src.ops.kernels import choose_kernels
from glm_jax._src.ops.mapped_memory import has_mapped_memory
from glm_jax._src.ops.mask_mailbox import NO_ORDER, MaskMailbox
from glm_jax._src.runner import exchange
from glm_jax._src.runner.buckets import make_buckets, pick_bucket
from glm_jax._src.runner.budget import available_bytes, plan_budget
from glm_jax._src.runner.layout import Layout
from glm_jax._src.runner.offload import HostOffload, count_host_pages, open_offload
from glm_jax._src.runner.pending import PendingStep
from glm_jax._src.runner.relay import relay
from glm_jax._src.runner.stage import Stage
from glm_jax._src.step.batch import Bucket, RowRange, lay_out, pack
from glm_jax._src.step.scoring import ROWS_PER_CALL
from glm_jax._src.step.state import settings_row
from glm_jax._src.step.step import Finish, Output, Program
from glm_jax._src.weights.arrays import Piece
from glm_jax._src.weights.placement import AXIS

logger = logging.getLogger(__name__)

_NEVER = 1 << 30
_SWITCH_SECONDS = 2e-4


@contextmanager
def _tuned_for_tracing() -> Iterator[None]:
    young, middle, old = gc.get_threshold()
    interval = sys.getswitchinterval()
    # Tracing makes objects that live on, and the collector would walk them all again and again.
    gc.set_threshold(young, middle, _NEVER)
    # The loader gives up the GIL thousands of times, and would wait 5 ms for it after each.
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        if old != _NEVER:  # Otherwise another thread's start came first, and restores them.
            gc.set_threshold(young, middle, old)
            sys.setswitchinterval(interval)


class Runner:
    def __init__(self, config: EngineConfig, devices: np.ndarray, *, warm_up: bool = True) -> None:
        """`devices` is [stages, ranks]. Without `warm_up`, each program compiles at first use."""
        started = time.perf_counter()
        self.config = config
        self.layout = layout = Layout.settle(config)
        self.model_config = layout.model
        self.platform: str = devices.flat[0].platform
        self.kernels = choose_kernels(
            layout.model, layout.ranks, layout.dtype, self.platform, config.kernels
        )
        self.budget = plan_budget(config, layout, available_bytes(config, devices))
        self.sizes = dataclasses.replace(
            self.budget.sizes, takes_masks=has_mapped_memory(self.platform)
        )
        self.buckets = make_buckets(
            self.sizes, fine=self.platform == "gpu" and not config.share_gpu
        )
        # Rank 0 belongs to the last stage, where the tokens come out.
        self.stages = [
            Stage(layout, span, self.sizes, Mesh(row, (AXIS,)))
            for span, row in zip(layout.spans, devices[::-1], strict=True)
        ]
        self.local_stages = [stage for stage in self.stages if stage.is_local]
        count_host_pages(config, self.stages)
        self._workspaces: dict[Stage, Workspace] = {}
        self._scored_slots: set[int] = set()
        self._steps_run = 0
        # For `profile`, whose baseline deserves one graph too, though it holds XLA's collectives.
        self.graphs_hold_collectives = False
        self.offload: HostOffload | None = None
        self._mailbox: MaskMailbox | None = None
        try:
            if self.sizes.takes_masks and self.stages[-1].is_local:
                rows = self.sizes.max_num_seqs * (1 + self.sizes.num_speculative_tokens)
                device = self.stages[-1].mesh.local_devices[0]
                self._mailbox = MaskMailbox(device, rows, mask_words(layout.model.vocab_size))
            # The first collective connects the ranks, and waits only briefly for one that is late.
            self._barrier()
            self.reconfigure()
            logger.info("%s; cache in %s", self.budget.describe(), layout.kv_dtype)
            self._load_and_compile(self.buckets if warm_up else ())
            self.offload = open_offload(config, self.stages)
            if warm_up:
                self.warm_up()
            self._barrier()
        except BaseException:
            self.close()
            raise
        logger.info("ready in %.1f s", time.perf_counter() - started)

    def reconfigure(self, **changes: Any) -> None:
        """Switches `moe_finalize` or `disable_custom_all_reduce`, keeping weights and cache."""
        self.config = config = dataclasses.replace(self.config, **changes)
        for stage in self.local_stages:
            workspace = None if config.disable_custom_all_reduce else self._workspaces.get(stage)
            if workspace := workspace or exchange.open_workspace(config, self.layout, stage.mesh):
                self._workspaces[stage] = workspace
            fuse = config.moe_finalize != "unfused"
            stage.execution = Execution(AXIS, self.layout.ranks, self.kernels, workspace, fuse)
        if not changes:
            logger.info("%s", exchange.describe(self.local_stages[0].execution))

    def launch(self, plan: StepPlan, finish: Finish | None = None) -> PendingStep | None:
        """Enqueues a step and returns at once. None in processes outside the last stage."""
        self.prepare(plan)
        decode_rows = 1 + self.sizes.num_speculative_tokens
        runs = lay_out(plan, decode_rows)
        bucket = pick_bucket(self.buckets, plan, sum(run.rows for run in runs))
        output = self.run(bucket, pack(plan, runs, bucket), finish, plan.mask_ticket)
        if output is None:
            return None
        rows = self._rows_to_score(plan, runs)
        padded = np.pad(np.array(rows, np.int32), (0, -len(rows) % ROWS_PER_CALL))
        scores = [self.stages[-1].score(batch) for batch in padded.reshape(-1, ROWS_PER_CALL)]
        return PendingStep(plan, runs, decode_rows, output, rows, scores, self.check)

    def prepare(self, plan: StepPlan) -> None:
        """Applies a plan's admissions and page writes."""
        for admission in plan.admissions:
            self._scored_slots.discard(admission.slot)
            if (
                admission.params.logprobs is not None
                and self.config.logprobs_mode == "raw_logprobs"
            ):
                self._scored_slots.add(admission.slot)
            if self.stages[-1].is_local:
                row = settings_row(admission, self.model_config.vocab_size)
                self.stages[-1].admit(admission.slot, row)
        if plan.page_writes:
            entries = np.concatenate(
                [
                    np.column_stack(
                        [np.full(len(pages), slot), first + np.arange(len(pages)), pages]
                    )
                    for slot, first, pages in plan.page_writes
                ]
            )
            for stage in self.local_stages:
                stage.write_pages(entries)

    def run(
        self, bucket: Bucket, packed: np.ndarray, finish: Finish | None = None, mask_ticket: int = 0
    ) -> Output | None:
        """Takes a packed batch through the stages."""
        self._steps_run += 1
        order = self._mailbox.order(mask_ticket) if mask_ticket and self._mailbox else NO_ORDER
        packed = np.concatenate([order, packed, [self._steps_run % 2**31]], dtype=np.int32)
        result: Any = None
        first, last = self.stages[0], self.stages[-1]
        for before, stage in zip([None, *self.stages], self.stages, strict=False):
            if before is not None:
                like = stage.incoming_shapes(self.program(self.local_stages[0], bucket))
                result = relay(result, like, before.mesh, stage.mesh)
            if stage.is_local:
                result = stage.step(self.program(stage, bucket, finish), packed, result)
        if first is not last:
            cursor = last.cursor if last.is_local else None
            cursor = relay(cursor, first.state_shapes.cursor, last.mesh, first.mesh)
            if first.is_local:
                first.set_cursor(cursor)
        return result

    def program(self, stage: Stage, bucket: Bucket, finish: Finish | None = None) -> Program:
        aux_layers = self.config.aux_hidden_state_layers
        synthetic = self.config.synthetic_acceptance_length
        widen = self.graphs_hold_collectives and stage.execution.workspace is None
        graphs: Graphs = "with collectives" if widen else "default"
        return Program(
            bucket,
            self.sizes,
            stage.execution,
            aux_layers,
            synthetic,
            finish,
            graphs,
            self.config.enable_return_routed_experts,
            self.config.logprobs_mode == "processed_logprobs",
        )

    def compile(self, steps: Iterable[tuple[Bucket, Finish | None]]) -> None:
        """Compiles these steps side by side, ahead of their first use."""
        self._in_parallel(self._step_compilations(steps))
        self._barrier()

    def warm_up(self) -> None:
        """Runs each program on nothing, so that no request pays for setting one up.

        Call it after the last one is loaded: loading a program throws all CUDA graphs away.
        """
        neutral = SamplingParams(temperature=0, top_p=1, min_p=0, repetition_penalty=1)
        self.prepare(StepPlan([Admission(0, neutral, np.zeros(0, np.int32), 0, (), 1)]))
        for stage in self.local_stages:
            stage.write_pages(np.zeros((0, 3), np.int32))
        # A lone stage on CPU has nothing left to set up: no graphs, kernels or links.
        if self.platform == "cpu" and len(self.stages) == 1:
            return
        self._barrier()
        # The first round also loads the links between stages. XLA builds a graph on a second run.
        for bucket in self.buckets * (2 if self.platform == "gpu" else 1):
            jax.block_until_ready(self.run(bucket, pack(StepPlan(), [], bucket)))
        if self.stages[-1].is_local:
            jax.block_until_ready(self.stages[-1].score(np.zeros(ROWS_PER_CALL, np.int32)))
        self.check()

    def reserve_weights(self) -> None:
        for stage in self.local_stages:
            stage.reserve_weights()

    def write_weights(self, piece: Piece) -> None:
        for stage in self.local_stages:
            stage.write_weights(piece)

    def wait_for_weights(self) -> None:
        jax.block_until_ready([getattr(stage, "weights", None) for stage in self.local_stages])

    def sleep(self, with_weights: bool) -> None:
        for stage in self.local_stages:
            stage.sleep(with_weights)

    def wake_up(self) -> None:
        for stage in self.local_stages:
            stage.wake_up()
        self.warm_up()

    def move_pages(self, moves: PageMoves) -> None:
        assert self.offload is not None
        self.offload.move(moves)

    def post_masks(self, masks: TokenMasks) -> None:
        """May be called while another thread is inside `launch`."""
        if self._mailbox is not None:
            self._mailbox.post(masks)

    def check(self) -> None:
        """Raises if an exchange gave up on a rank, or a step on its masks."""
        if self._mailbox is not None:
            self._mailbox.check()
        for workspace in self._workspaces.values():
            workspace.check()

    def close(self) -> None:
        # First, since the rest may wait for a step that waits for masks.
        if self._mailbox is not None:
            self._mailbox.close()
        if self.offload is not None:
            self.offload.close()
        for workspace in self._workspaces.values():
            workspace.close()
        for stage in self.stages:
            stage.release()

    def _rows_to_score(self, plan: StepPlan, runs: Sequence[RowRange]) -> list[int]:
        rows: list[int] = []
        for run, chunk in zip(runs, [None] * len(plan.decodes) + list(plan.chunks), strict=True):
            own = range(run.first_row, run.first_row + run.rows)
            if chunk and chunk.prompt_logprobs is not None:
                rows += own
            elif run.slot in self._scored_slots and not (chunk and chunk.next_token is not None):
                rows += own[-1:] if chunk else own
        return rows

    def _load_and_compile(self, buckets: Sequence[Bucket]) -> None:
        # The largest steps take longest to compile, so they start first.
        compilations = self._step_compilations((bucket, None) for bucket in buckets[::-1])
        if buckets and self.stages[-1].is_local:
            compilations.append(self.stages[-1].compiled_scorer)
        self._in_parallel(compilations, meanwhile=self._load)

    def _load(self) -> None:
        groups = sum(len(stage.store.groups) for stage in self.local_stages)
        with _progress("Loading weights", groups, "part") as bar:
            for stage in self.local_stages:
                stage.load(bar.update)

    def _step_compilations(
        self, steps: Iterable[tuple[Bucket, Finish | None]]
    ) -> list[Callable[[], jax.stages.Compiled]]:
        return [
            functools.partial(_compile_step, stage, self.program(stage, bucket, finish))
            for bucket, finish in steps
            for stage in self.local_stages
        ]

    @_tuned_for_tracing()
    def _in_parallel(
        self,
        compilations: Sequence[Callable[[], jax.stages.Compiled]],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "glm-compile")
        try:
            futures = [pool.submit(compilation) for compilation in compilations]
            meanwhile()
            with _progress("Compiling", len(futures), "program") as bar:
                for future in as_completed(futures):
                    self._check_temporaries(future.result())
                    bar.update()
        finally:
            pool.shutdown(cancel_futures=True)

    def _check_temporaries(self, compiled: jax.stages.Compiled) -> None:
        if self.budget.available is None:
            return
        memory: Any = compiled.memory_analysis()
        needed = memory.temp_size_in_bytes
        if needed > self.budget.work - self.budget.staging:
            logger.warning(
                "a step needs %.2f GiB of working memory, above the %.2f GiB set aside; "
                "lower --max-num-batched-tokens or --kv-cache-tokens",
                needed / GIB,
                (self.budget.work - self.budget.staging) / GIB,
            )

    def _barrier(self) -> None:
        """No rank may wait in an exchange while another still loads or compiles."""
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("glm-jax")


def _compile_step(stage: Stage, program: Program) -> jax.stages.Compiled:
    return stage.compiled_step(program).compiled


def _progress(what: str, total: int, unit: str) -> AbstractContextManager[progress.Phase]:
    return progress.phase(what, total, unit, quiet=not total or jax.process_index() != 0)
