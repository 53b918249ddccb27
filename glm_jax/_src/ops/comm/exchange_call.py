"""Traces a custom call on a workspace, so that every rank runs it, and in the same order.

This is a primitive of its own because `ffi_call(has_side_effect=True)` adds a JAX effect, and a
program with an effect loses JAX's C++ dispatch: about ten times the host time for each argument.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir, partial_eval
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec

from glm_jax._src.core.errors import ConfigError
from glm_jax._src.ops.comm.workspace import Workspace


class _LastResults(threading.local):
    """A result of the latest call on each workspace, in each of this thread's recent traces.

    One for each trace, so that tracing an inner `jit` does not erase its caller's. The caller's
    program would then depend on whether the inner one was already in JAX's cache.
    """

    _REMEMBERED = 64

    def __init__(self) -> None:
        self._traces: weakref.WeakKeyDictionary[Workspace, list[tuple[Any, jax.Array]]]
        self._traces = weakref.WeakKeyDictionary()

    def take(self, workspace: Workspace) -> jax.Array | None:
        traces, current = self._traces.get(workspace, []), jax.extend.core.get_opaque_trace_state()
        for index, (trace, result) in enumerate(traces):
            if trace == current:
                # Those after it were nested in it, and have ended.
                del traces[index:]
                return result
        return None

    def put(self, workspace: Workspace, result: jax.Array) -> None:
        traces = self._traces.setdefault(workspace, [])
        traces.append((jax.extend.core.get_opaque_trace_state(), result))
        del traces[: -self._REMEMBERED]


_last_results = _LastResults()


def exchange_call(
    workspace: Workspace,
    target: str,
    operands: Sequence[jax.Array],
    *,
    result_shapes: Sequence[tuple[int, ...]],
    replicated: bool,
    **attributes: Any,
) -> Sequence[jax.Array]:
    """Calls the handler `target`. Its results have the type of the first operand.

    `replicated` tells `shard_map` that the results are equal along the workspace's axis.
    """
    workspace._require_open()
    split_axes = {name: size for name, size in workspace.mesh.shape.items() if size > 1}
    _require_shard_map(split_axes)
    operands = [jnp.asarray(operand) for operand in operands]
    varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in operands))

    # XLA may reorder calls that share no data, and on CPU each rank picks its own order. So the
    # previous call's result rides along as an operand that nothing reads.
    last_result = _last_results.take(workspace)
    if last_result is not None and not any(operand is last_result for operand in operands):
        operands.append(last_result)
    # A CUDA handler knows its device. A CPU handler is told, by its last operand.
    if workspace.platform == "cpu":
        operands.append(jax.lax.axis_index(tuple(split_axes)) if split_axes else jnp.int32(0))

    results: Sequence[jax.Array] = _exchange_p.bind(
        *operands,
        target=target,
        result_shapes=tuple(result_shapes),
        varying=varying - {workspace.axis_name} if replicated else varying,
        attributes=(("workspace", np.int64(workspace.id)), *attributes.items()),
    )
    if isinstance(results[-1], jax.core.Tracer):
        _last_results.put(workspace, results[-1])
    return results


def _require_shard_map(split_axes: dict[str, int]) -> None:
    """Outside `shard_map`, XLA would gather the operands and run the call on whole arrays."""
    current = jax.sharding.get_abstract_mesh()
    manual = {name: current.shape[name] for name in current.manual_axes}
    if {name: size for name, size in manual.items() if size > 1} != split_axes:
        raise ConfigError(
            f"this call must be inside a shard_map over the workspace's mesh {split_axes}, "
            f"but the manual axes here are {manual}"
        )


def _result_types(
    first: Any,
    *_operands: Any,
    result_shapes: tuple[tuple[int, ...], ...],
    varying: frozenset[str],
    **_params: Any,
) -> list[Any]:
    return [
        first.update(
            shape=shape,
            weak_type=False,
            sharding=NamedSharding(first.sharding.mesh, PartitionSpec(*[None] * len(shape))),
            manual_axis_type=ManualAxisType(varying=varying),
        )
        for shape in result_shapes
    ]


def _lower(context: Any, *operands: Any, target: str, attributes: Any, **_params: Any) -> Any:
    lowering = jax.ffi.ffi_lowering(target, has_side_effect=True)
    return lowering(context, *operands, **dict(attributes))


def _keep_even_if_unused(*arguments: Any) -> tuple[list[bool], Any]:
    equation = arguments[-1]  # What comes before it differs between JAX versions.
    return [True] * len(equation.invars), equation


@functools.lru_cache(maxsize=256)
def _jitted(**params: Any) -> Callable[..., Any]:
    return jax.jit(lambda *operands: _exchange_p.bind(*operands, **params))


def _run_eagerly(*operands: jax.Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _jitted(**params)(*operands)


_exchange_p = jax.extend.core.Primitive("glm_exchange")
_exchange_p.multiple_results = True
_exchange_p.def_abstract_eval(_result_types)
_exchange_p.def_impl(_run_eagerly)
mlir.register_lowering(_exchange_p, _lower)
partial_eval.dce_rules[_exchange_p] = _keep_even_if_unused
