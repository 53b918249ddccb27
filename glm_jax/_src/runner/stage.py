"""One pipeline stage on its tensor-parallel ranks: its arrays and its compiled programs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from glm_jax._src.core.plan import Sizes
from glm_jax._src.model.decoder import Decoder, Span
from glm_jax._src.model.execution import Execution
from glm_jax._src.ops.attention.cache import LayerCache
from glm_jax._src.runner.layout import Layout
from glm_jax._src.runner.placement import PER_RANK, REPLICATED, abstract_shapes, assemble
from glm_jax._src.step import state as slot_state
from glm_jax._src.step.batch import Bucket
from glm_jax._src.step.scoring import ROWS_PER_CALL, score
from glm_jax._src.step.state import Cursor, SamplerState, Settings
from glm_jax._src.step.step import Handoff, Output, Program, State, run_step

_PAGE_ENTRIES_PER_CALL = 512


class Stage:
    """Every process has every stage's shapes. Only a stage's own processes use the rest."""

    execution: Execution
    caches: list[LayerCache]
    cursor: Cursor
    sampler: SamplerState | None
    page_table: jax.Array

    def __init__(self, layout: Layout, span: Span, sizes: Sizes, mesh: Mesh) -> None:
        self.layout, self.span, self.sizes, self.mesh = layout, span, sizes, mesh
        self.is_local = bool(mesh.local_devices)
        self._model_shapes = abstract_shapes(layout.abstract_models[span], mesh, PER_RANK)
        self._weight_shapes, self._model_tree = jax.tree.flatten(self._model_shapes)
        self.state_shapes, self._table_shape = self._replicated(jax.eval_shape(self._empty))
        # On CPU, higher levels cost seconds of compiling for a few percent of a step.
        on_cpu = mesh.devices.flat[0].platform == "cpu"
        self._compiler_options = {"xla_backend_optimization_level": 1} if on_cpu else None
        self._steps: dict[Program, jax.stages.Compiled] = {}
        self._scorers: dict[Execution, jax.stages.Compiled] = {}

    def load(self, on_layer: Callable[[], object]) -> None:
        """Reads each of this process's ranks onto its device, then makes the empty state."""

        def wait_for(layer: Any) -> None:
            # Running ahead would hold several layers' unpacked weights at once.
            jax.block_until_ready(layer)
            on_layer()

        by_rank = []
        for rank, device in enumerate(self.mesh.devices):
            if device.process_index == jax.process_index():
                with jax.default_device(device):
                    model = Decoder(self.span, self.layout.source(rank), wait_for)
                by_rank.append(jax.device_put(jax.tree.leaves(model), device))
        self._weights = [
            assemble(like, own) for like, *own in zip(self._weight_shapes, *by_rank, strict=True)
        ]
        self.model: Decoder = jax.tree.unflatten(self._model_tree, self._weights)
        empty = jax.jit(self._empty, out_shardings=NamedSharding(self.mesh, REPLICATED))
        (self.caches, self.cursor, self.sampler), self.page_table = empty()

    def step(
        self, program: Program, packed: np.ndarray, incoming: Handoff | None
    ) -> Output | Handoff:
        state = State(self.caches, self.cursor, self.sampler)
        state, result = self.compiled_step(program)(
            self._weights, state, self.page_table, packed, incoming
        )
        self.caches, self.cursor, self.sampler = state
        return result

    def score(self, rows: np.ndarray) -> tuple[jax.Array, ...]:
        assert self.sampler is not None
        return self.compiled_scorer()(self.model.head, self.sampler.last_step, rows)

    def admit(self, slot: int, row: Settings) -> None:
        assert self.sampler is not None
        settings = _admit(self.sampler.settings, np.int32(slot), row)
        self.sampler = self.sampler._replace(settings=settings)

    def write_pages(self, entries: np.ndarray) -> None:
        """Each row of `entries` is (slot, index, page)."""
        for batch in np.split(entries, range(0, len(entries), _PAGE_ENTRIES_PER_CALL)[1:]):
            padded = np.full((_PAGE_ENTRIES_PER_CALL, 3), self.sizes.max_num_seqs, np.int32)
            padded[: len(batch)] = batch
            self.page_table = _write_pages(self.page_table, padded)

    def compiled_step(self, program: Program) -> jax.stages.Compiled:
        if program not in self._steps:
            self._steps[program] = self.trace_step(program).lower().compile(self._compiler_options)
        return self._steps[program]

    def trace_step(self, program: Program) -> jax.stages.Traced:
        def step(weights: list[jax.Array], *rest: Any) -> Any:
            return run_step(program, jax.tree.unflatten(self._model_tree, weights), *rest)

        handoff = Handoff._make([PER_RANK] + [REPLICATED] * 4)
        first, last = self.span.is_first, self.span.is_last
        sharded = jax.shard_map(
            step,
            mesh=self.mesh,
            in_specs=(PER_RANK, REPLICATED, REPLICATED, REPLICATED, None if first else handoff),
            out_specs=(REPLICATED, REPLICATED if last else handoff),
            check_vma=False,
        )
        return jax.jit(sharded, donate_argnums=1).trace(
            self._weight_shapes,
            self.state_shapes,
            self._table_shape,
            self._int32_spec(program.bucket.packed_size + 1),
            None if first else self.incoming_shapes(program.bucket, program.aux_layers),
        )

    def compiled_scorer(self) -> jax.stages.Compiled:
        if self.execution not in self._scorers:
            sharded = jax.shard_map(
                functools.partial(score, execution=self.execution),
                mesh=self.mesh,
                in_specs=(PER_RANK, REPLICATED, REPLICATED),
                out_specs=REPLICATED,
                check_vma=False,
            )
            last_step = self.state_shapes.sampler.last_step
            rows = self._int32_spec(ROWS_PER_CALL)
            lowered = jax.jit(sharded).lower(self._model_shapes.head, last_step, rows)
            self._scorers[self.execution] = lowered.compile()
        return self._scorers[self.execution]

    def incoming_shapes(self, bucket: Bucket, aux_layers: tuple[int, ...]) -> Handoff:
        config = self.span.config
        rows = jax.ShapeDtypeStruct((bucket.tokens, config.hidden_size), self.layout.dtype)
        earlier = {layer for layer in aux_layers if layer < self.span.layers.start}
        return Handoff(
            abstract_shapes(rows, self.mesh, PER_RANK),
            self._replicated(rows),
            self._int32_spec(bucket.tokens, config.index_topk),
            self._replicated((rows,) * len(earlier)),
            self.state_shapes.cursor,
        )

    def release(self) -> None:
        """Frees the device memory now, whoever may still refer to the stage."""
        for name in ("_weights", "model", "caches", "cursor", "sampler", "page_table"):
            self.__dict__.pop(name, None)
        self._steps.clear()
        self._scorers.clear()

    def _empty(self) -> tuple[State, jax.Array]:
        shapes = self.layout.cache_shapes(self.span, self.sizes.num_pages)
        caches = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        sampler = None
        if self.span.is_last:
            sampler = slot_state.empty_sampler_state(
                self.span.config, self.sizes, self.layout.dtype
            )
        state = State(caches, slot_state.empty_cursor(self.sizes), sampler)
        return state, slot_state.empty_page_table(self.sizes)

    def _replicated(self, shapes: Any) -> Any:
        return abstract_shapes(shapes, self.mesh, REPLICATED)

    def _int32_spec(self, *shape: int) -> Any:
        return self._replicated(jax.ShapeDtypeStruct(shape, np.int32))


_admit = jax.jit(slot_state.admit, donate_argnums=0)
_write_pages = jax.jit(slot_state.write_pages, donate_argnums=0)
