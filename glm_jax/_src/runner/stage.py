"""One pipeline stage on its tensor-parallel ranks: its arrays and its compiled programs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from glm_jax._src.core.plan import Sizes
from glm_jax._src.core.xla_settings import compiler_options
from glm_jax._src.model.decoder import Decoder, Span
from glm_jax._src.model.execution import Execution
from glm_jax._src.ops.attention.cache import KVCache
from glm_jax._src.ops.batch_queue import BatchQueue, take_batch
from glm_jax._src.ops.mapped_memory import has_mapped_memory
from glm_jax._src.ops.mask_mailbox import ORDER_WORDS
from glm_jax._src.runner.exchange import after_meeting
from glm_jax._src.runner.gil_turns import gil_turn
from glm_jax._src.runner.layout import Layout
from glm_jax._src.runner.stable_program import (
    StableProgram,
    leave_small_gaps,
    overwrite,
    trace_in_place,
    updater,
)
from glm_jax._src.runner.step_cache import load_or_compile
from glm_jax._src.step import state as slot_state
from glm_jax._src.step.batch import Bucket
from glm_jax._src.step.scoring import ROWS_PER_CALL, score
from glm_jax._src.step.state import Cursor, LastStep, SamplerState, Settings
from glm_jax._src.step.step import Handoff, Output, Program, State, run_step
from glm_jax._src.weights.arrays import Piece
from glm_jax._src.weights.placement import (
    PER_RANK,
    REPLICATED,
    abstract_shapes,
    device_zeros,
    join_ranks,
    local_ranks,
)
from glm_jax._src.weights.rewrite import Rewriter

_PAGE_ENTRIES_PER_CALL = 512
_STATE = ("cache", "cursor", "sampler", "page_table", "_gaps")
_HANDOFF_SPECS = Handoff._make([PER_RANK] + [REPLICATED] * 5)
# A CPU's programs also depend on its instruction set, and its models are small.
_CACHES_STEPS = {"gpu"}


@dataclasses.dataclass(frozen=True)
class _Stack:
    """Stands for a stack of weights."""

    number: int


class Stage:
    """Every process has every stage's shapes. Only a stage's own processes use the rest."""

    execution: Execution
    # The stacks of `store`, with the ranks' own laid end to end.
    weights: list[jax.Array]
    cache: KVCache
    cursor: Cursor
    sampler: SamplerState | None
    page_table: jax.Array
    # One for each local rank. In a build without our handlers, batches are arguments instead.
    _queues: list[BatchQueue]

    def __init__(self, layout: Layout, span: Span, sizes: Sizes, mesh: Mesh) -> None:
        self.layout, self.span, self.sizes, self.mesh = layout, span, sizes, mesh
        self.is_local = bool(mesh.local_devices)
        self.platform: str = mesh.devices.flat[0].platform
        self._has_queues = has_mapped_memory(self.platform)
        self.store = layout.stores[span]
        self.weight_shapes = abstract_shapes(self.store.shapes, mesh, PER_RANK)
        self.state_shapes, self._table_shape = self._replicated(jax.eval_shape(self._empty))
        self._rewriter = Rewriter(self.store, mesh, layout.ranks, layout.dtype)
        self._steps: dict[Program, StableProgram] = {}
        self._scorers: dict[Execution, jax.stages.Compiled] = {}

    def load(self, on_group: Callable[[], object]) -> None:
        """Reads each of this process's ranks onto its device, then makes the empty state."""
        self._queues, self._queue_addresses = [], None
        if self._has_queues:
            # A benchmark verifies four tokens per request, whatever the limit on tokens.
            slots = self.sizes.max_num_seqs
            words = _packed_words(Bucket(slots, max(self.sizes.max_num_batched_tokens, 4 * slots)))
            self._queues = [BatchQueue(d, words) for d in local_ranks(self.mesh).values()]
            self._queue_addresses = join_ranks([queue.address for queue in self._queues], self.mesh)
        self.weights = self.store.load(self.layout.source, self.mesh, on_group)
        self.wake_up()

    def reserve_weights(self) -> None:
        """Makes zeros for the weights, unless the stage has them."""
        # A write that was interrupted may have lost the stacks that it donated.
        if not hasattr(self, "weights") or any(stack.is_deleted() for stack in self.weights):
            self.__dict__.pop("weights", None)
            self.weights = self.store.allocate(self.mesh)

    def write_weights(self, piece: Piece) -> None:
        self.reserve_weights()
        self._rewriter.write(self.weights, piece)

    def sleep(self, with_weights: bool) -> None:
        """Gives the memory of the state back to JAX's pool. The compiled programs stay."""
        for name in _STATE + ("weights",) * with_weights:
            for array in jax.tree.leaves(self.__dict__.pop(name, None)):
                if not array.is_deleted():
                    array.block_until_ready().delete()

    def wake_up(self) -> None:
        """Makes the empty state, and zeros for any weights that `sleep` gave back."""
        self.sleep(with_weights=False)
        self.reserve_weights()
        state, self.page_table = device_zeros((self.state_shapes, self._table_shape))
        self.cache, self.cursor, self.sampler = state
        self._gaps = leave_small_gaps(self.mesh)

    def model(self, weights: Sequence[jax.Array]) -> Decoder:
        """The modules on one rank's stacks."""
        leaves, tree = self._model_outline
        return tree.unflatten(weights[x.number] if isinstance(x, _Stack) else x for x in leaves)

    @functools.cached_property
    def _model_outline(self) -> tuple[list[Any], Any]:
        """Building hundreds of NNX modules takes as long as tracing them, so it is done once."""
        stacks = [_Stack(number) for number in range(len(self.store.shapes))]
        return jax.tree.flatten(Decoder(self.span, self.store.modules(stacks)))

    def step(
        self, program: Program, packed: np.ndarray, incoming: Handoff | None
    ) -> Output | Handoff:
        step = self.compiled_step(program)
        for queue in self._queues:
            queue.put(packed)
        try:
            state, result = step(
                (self.weights, self.page_table, self._queue_addresses),
                State(self.cache, self.cursor, self.sampler),
                (None if self._queues else packed, incoming),
            )
        except BaseException:
            for queue in self._queues:
                queue.retract()
            raise
        self.cache, self.cursor, self.sampler = state
        return result

    def score(self, rows: np.ndarray) -> tuple[jax.Array, ...]:
        assert self.sampler is not None
        return self.compiled_scorer()(self.weights, self.sampler.last_step, rows)

    def admit(self, slot: int, row: Settings) -> None:
        assert self.sampler is not None
        admit = updater(slot_state.admit, self.platform)
        settings = admit(self.sampler.settings, np.int32(slot), row)
        self.sampler = self.sampler._replace(settings=settings)

    def write_pages(self, entries: np.ndarray) -> None:
        """Each row of `entries` is (slot, index, page)."""
        write = updater(slot_state.write_pages, self.platform)
        for batch in np.split(entries, range(0, len(entries), _PAGE_ENTRIES_PER_CALL)[1:]):
            padded = np.full((_PAGE_ENTRIES_PER_CALL, 3), self.sizes.max_num_seqs, np.int32)
            padded[: len(batch)] = batch
            self.page_table = write(self.page_table, padded)

    def set_cursor(self, cursor: Cursor) -> None:
        """Takes the last stage's cursor into this stage's own arrays."""
        self.cursor = updater(overwrite, self.platform)(self.cursor, cursor)

    def compiled_step(self, program: Program) -> StableProgram:
        if program not in self._steps:
            options = compiler_options(self.platform, program.graphs)

            def compile() -> jax.stages.Compiled:
                # The largest steps take XLA longest, so they are traced first.
                with gil_turn(priority=program.bucket.tokens):
                    lowered = self.trace_step(program).lower()
                return lowered.compile(options)

            if self.platform in _CACHES_STEPS and program.finish is None:
                made_of = (program, options, self.span, self.weight_shapes, self.state_shapes)
                compiled = load_or_compile((*made_of, self.store.places), self.mesh, compile)
            else:
                compiled = compile()
            self._steps[program] = StableProgram(compiled)
        return self._steps[program]

    def trace_step(self, program: Program) -> jax.stages.Traced:
        def step(fixed: Any, state: State, inputs: Any) -> Any:
            (weights, page_table, queue), (packed, incoming) = fixed, inputs
            if queue is not None:
                packed = take_batch(queue, words)
            packed = after_meeting(packed, program.execution.workspace)
            return run_step(program, self.model(weights), state, page_table, packed, incoming)

        first, last = self.span.is_first, self.span.is_last
        words = _packed_words(program.bucket)
        result_specs = REPLICATED if last else _HANDOFF_SPECS
        sharded = jax.shard_map(
            step,
            mesh=self.mesh,
            in_specs=(
                (PER_RANK, REPLICATED, PER_RANK),
                REPLICATED,
                (REPLICATED, None if first else _HANDOFF_SPECS),
            ),
            out_specs=(REPLICATED, result_specs),
            check_vma=False,
        )
        inputs = (
            None if self._has_queues else self._int32_spec(words),
            None if first else self.incoming_shapes(program),
        )
        address = abstract_shapes(jax.ShapeDtypeStruct((2,), np.uint32), self.mesh, PER_RANK)
        queue = address if self._has_queues else None
        return trace_in_place(
            sharded,
            ((self.weight_shapes, self._table_shape, queue), self.state_shapes, inputs),
            jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), result_specs),
        )

    def compiled_scorer(self) -> jax.stages.Compiled:
        execution = self.execution

        def score_rows(weights: list[jax.Array], last_step: LastStep, rows: jax.Array) -> Any:
            rows = after_meeting(rows, execution.workspace)
            return score(self.model(weights).head, last_step, rows, execution)

        if execution not in self._scorers:
            sharded = jax.shard_map(
                score_rows,
                mesh=self.mesh,
                in_specs=(PER_RANK, REPLICATED, REPLICATED),
                out_specs=REPLICATED,
                check_vma=False,
            )
            last_step = self.state_shapes.sampler.last_step
            rows = self._int32_spec(ROWS_PER_CALL)
            lowered = jax.jit(sharded).lower(self.weight_shapes, last_step, rows)
            # No graph: its results move, and it has few kernels.
            self._scorers[execution] = lowered.compile(compiler_options(self.platform, "none"))
        return self._scorers[execution]

    def incoming_shapes(self, program: Program) -> Handoff:
        config, bucket = self.span.config, program.bucket
        routes = (bucket.tokens, self.span.layers.start, config.num_experts_per_tok)
        rows = jax.ShapeDtypeStruct((bucket.tokens, config.hidden_size), self.layout.dtype)
        earlier = {layer for layer in program.aux_layers if layer < self.span.layers.start}
        return Handoff(
            abstract_shapes(rows, self.mesh, PER_RANK),
            self._replicated(rows),
            self._int32_spec(bucket.tokens, config.index_topk),
            self._replicated((rows,) * len(earlier)),
            self.state_shapes.cursor,
            self._replicated(
                jax.ShapeDtypeStruct(routes, np.int16) if program.returns_routes else None
            ),
        )

    def release(self) -> None:
        """Frees the device memory now, whoever may still refer to the stage."""
        for name in ("weights", *_STATE):
            self.__dict__.pop(name, None)
        self._steps.clear()
        self._scorers.clear()

    def _empty(self) -> tuple[State, jax.Array]:
        shapes = self.layout.cache_shapes(self.span, self.sizes.num_pages)
        cache = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        sampler = None
        if self.span.is_last:
            sampler = slot_state.empty_sampler_state(
                self.span.config, self.sizes, self.layout.dtype
            )
        state = State(cache, slot_state.empty_cursor(self.sizes), sampler)
        return state, slot_state.empty_page_table(self.sizes)

    def _replicated(self, shapes: Any) -> Any:
        return abstract_shapes(shapes, self.mesh, REPLICATED)

    def _int32_spec(self, *shape: int) -> Any:
        return self._replicated(jax.ShapeDtypeStruct(shape, np.int32))


def _packed_words(bucket: Bucket) -> int:
    return ORDER_WORDS + bucket.packed_size + 1
