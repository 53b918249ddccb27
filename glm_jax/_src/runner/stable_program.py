"""Runs a step on buffers whose addresses never change.

XLA replays a step as a CUDA graph, and updates the graph's nodes whenever a buffer has moved, which
takes the host longer than the launch itself. Weights stay where they are, and donated state is
written in place. The batch comes through a `BatchQueue`. What an earlier pipeline stage hands over,
and what goes back to the host, would still move: the next step is launched while this one's are
alive. So those are copied into and out of fixed storage, by tiny programs that are no graphs.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from glm_jax._src.core.xla_settings import compiler_options
from glm_jax._src.ops.custom_call import INLINE
from glm_jax._src.weights.placement import REPLICATED, shardings_of

_GAP_BYTES, _GAPS = 16 * 1024, 4


def trace_in_place(
    step: Callable[..., Any], shapes: tuple[Any, Any, Any], result_shardings: Any
) -> jax.stages.Traced:
    """Traces `step(fixed, state, inputs) -> (state, results)` to write both into donated arrays.

    `shapes` are those of its arguments, and `result_shardings` is a prefix of its results.
    """
    fixed, state, inputs = shapes
    # This `jit` keeps the trace that finds the results' shapes, for the one below.
    once = jax.jit(step, inline=INLINE)
    results = jax.tree.map(
        lambda sharding, part: jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), part
        ),
        result_shardings,
        once.eval_shape(*shapes)[1],
    )

    def run_step(fixed: Any, donated: tuple[Any, Any], inputs: Any) -> Any:
        return once(fixed, donated[0], inputs)

    # With stated shardings, jax pairs donated arrays with results in order: none swap places.
    shardings = shardings_of((state, results))
    jitted = jax.jit(run_step, donate_argnums=1, keep_unused=True, out_shardings=shardings)
    return jitted.trace(fixed, (state, results), inputs)


class StableProgram:
    """A compiled step of `trace_in_place`, with the storage of its inputs and results."""

    def __init__(self, compiled: jax.stages.Compiled) -> None:
        self.compiled = compiled
        arguments = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            compiled.args_info[0],
            compiled.input_shardings[0],
        )
        self.num_arguments = len(jax.tree.leaves(arguments))
        _, (_, results), inputs = arguments
        self._stored_shapes = inputs, results
        self._feed = (
            _compile_copy(overwrite, inputs, inputs) if jax.tree.leaves(inputs) else overwrite
        )
        self._fetch = _compile_copy(_identity, results)
        # Made at the first launch: beside weights that are still loading, it would split the pool.
        self.storage: Any = None

    def __call__(self, fixed: Any, state: Any, inputs: Any) -> tuple[Any, Any]:
        """Returns the new state, and results that the caller may keep."""
        stored_inputs, results = self.storage or jax.tree.map(_host_zeros, self._stored_shapes)
        stored_inputs = self._feed(stored_inputs, inputs)
        state, results = self.compiled(fixed, (state, results), stored_inputs)
        self.storage = stored_inputs, results
        return state, self._fetch(results)


@functools.cache
def updater(update: Callable[..., Any], platform: str) -> Callable[..., Any]:
    """`update(state, ...) -> state` as a small program that writes in place."""
    options = compiler_options(platform, "none")
    return jax.jit(update, donate_argnums=0, keep_unused=True, compiler_options=options)


def overwrite(storage: Any, values: Any) -> Any:
    return values


def leave_small_gaps(mesh: Mesh) -> list[jax.Array]:
    """Returns arrays that keep a few small gaps open in the devices' pools while they live.

    XLA allocates a step's temporaries anew at each launch, from the smallest gap that fits. Without
    gaps of their own, the small arrays in flight would come from the same one, and push them about.
    """
    like = jax.ShapeDtypeStruct((_GAP_BYTES,), np.uint8, sharding=NamedSharding(mesh, REPLICATED))
    return jax.block_until_ready([_host_zeros(like) for _ in range(2 * _GAPS + 1)])[::2]


def _identity(results: Any) -> Any:
    return results


def _host_zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    """Needs no program of its own."""
    shard = np.zeros(like.sharding.shard_shape(like.shape), like.dtype)
    return jax.make_array_from_callback(like.shape, like.sharding, lambda _: shard)


def _compile_copy(copy: Callable[..., Any], *shapes: Any) -> jax.stages.Compiled:
    leaves, tree = jax.tree.flatten(shapes)
    return _compile_flat(copy, tuple(leaves), tree)


@functools.lru_cache(maxsize=256)
def _compile_flat(copy: Callable[..., Any], leaves: Any, tree: Any) -> jax.stages.Compiled:
    shapes = tree.unflatten(leaves)
    jitted = jax.jit(
        copy,
        donate_argnums=(0,) if copy is overwrite else (),
        keep_unused=True,
        out_shardings=shardings_of(shapes[0]),
    )
    platform = leaves[0].sharding.mesh.devices.flat[0].platform
    return jitted.lower(*shapes).compile(compiler_options(platform, "none"))
