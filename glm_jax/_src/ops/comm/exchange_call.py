"""Traces a custom call on a workspace, so that every rank runs it, and in the same order.

This is a primitive of its own because `ffi_call(has_side_effect=True)` adds a JAX effect, and a
program with an effect loses JAX's C++ dispatch: about ten times the host time for each argument.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec

from glm_jax._src.core.errors import ConfigError
from glm_jax._src.ops.comm.workspace import Workspace
from glm_jax._src.ops.custom_call import keep_even_if_unused, lower_call, split_layers
from glm_jax._src.ops.layer_slice import Operand


class Rules(Protocol):
    """How JAX transforms one call. Hashable, since it is a parameter of the primitive."""

    def tangents(
        self,
        operands: Sequence[jax.Array],
        tangents: Sequence[jax.Array],
        results: Sequence[jax.Array],
    ) -> Sequence[jax.Array]:
        """The results' tangents. JAX transposes this for the gradient."""

    def batched(
        self, operands: Sequence[jax.Array], axes: Sequence[int | None]
    ) -> Sequence[jax.Array]:
        """The results for a batch of operands, with the batch on their first axis."""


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
    arguments: Sequence[Operand],
    *,
    result_shapes: Sequence[tuple[int, ...]],
    replicated: bool,
    rules: Rules | None = None,
    **attributes: Any,
) -> Sequence[jax.Array]:
    """Calls the handler `target`. Its results have the type of the first operand.

    `replicated` tells `shard_map` that the results are equal along the workspace's axis.
    Without `rules`, the call has no derivative and no `vmap`.
    """
    workspace._require_open()
    _require_shard_map(workspace)
    arrays, layers, stacked = split_layers(arguments)
    operands = [jnp.asarray(array) for array in arrays]
    num_operands = len(operands)
    varying = frozenset().union(*map(varying_axes, operands))

    # XLA may reorder calls that share no data, and on CPU each rank picks its own order. So the
    # previous call's result rides along as an operand that nothing reads.
    last_result = _last_results.take(workspace)
    if last_result is not None and not any(operand is last_result for operand in operands):
        operands.append(last_result)
    # A CUDA handler knows its device. A CPU handler is told, by its last operand.
    if workspace.platform == "cpu":
        split_axes = tuple(_split(workspace.mesh.shape))
        operands.append(jax.lax.axis_index(split_axes) if split_axes else jnp.int32(0))

    results: Sequence[jax.Array] = _exchange_p.bind(
        *operands,
        *layers,
        target=target,
        stacked=stacked,
        result_shapes=tuple(result_shapes),
        varying=varying - {workspace.axis_name} if replicated else varying,
        attributes=(("workspace", np.int64(workspace.id)), *attributes.items()),
        rules=None if stacked else rules,
        num_operands=num_operands,
    )
    if isinstance(results[-1], jax.core.Tracer):
        _last_results.put(workspace, results[-1])
    return results


def on_each_device(
    workspace: Workspace,
    call: Callable[..., Sequence[jax.Array]],
    operands: Sequence[jax.Array],
    by_token: Sequence[bool],
) -> Sequence[jax.Array]:
    """`call(*operands)`, with the axes that the caller's `shard_map` left to XLA made manual too.

    Operands that are `by_token`, the first and all results among them, are divided over those axes.
    """
    mesh = jax.sharding.get_abstract_mesh()
    others = tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)
    devices = math.prod(mesh.shape[name] for name in others)
    if workspace.axis_name not in mesh.manual_axes or devices == 1:
        return call(*operands)
    tokens = PartitionSpec(None if len(operands[0]) % devices else others)
    last_result = _last_results.take(workspace)

    def inner(after: jax.Array | None, *operands: jax.Array) -> Sequence[jax.Array]:
        if after is not None:
            _last_results.put(workspace, after)
        return call(*operands)

    def outer(*arguments: Any) -> Sequence[jax.Array]:
        specs = (PartitionSpec(), *(tokens if split else PartitionSpec() for split in by_token))
        return jax.shard_map(
            inner,
            in_specs=specs,
            out_specs=tokens,
            axis_names=set(others),
            check_vma=tracks_varying(workspace.axis_name),
        )(*arguments)

    if mesh.explicit_axes:
        like_first = jax.typeof(operands[0]).sharding.spec
        outer = jax.sharding.auto_axes(outer, axes=mesh.explicit_axes, out_sharding=like_first)
    results = outer(last_result, *operands)
    if isinstance(results[-1], jax.core.Tracer):
        _last_results.put(workspace, results[-1])
    return results


def varying_axes(x: jax.Array) -> frozenset[str]:
    """The manual axes along which JAX knows `x` to differ: none under `check_vma=False`."""
    return jax.typeof(x).manual_axis_type.varying


def tracks_varying(axis_name: str) -> bool:
    """Whether the enclosing `shard_map` has `check_vma` on."""
    return bool(varying_axes(jax.lax.axis_index(axis_name)))


def _split(sizes: Mapping[str, int]) -> dict[str, int]:
    return {name: size for name, size in sizes.items() if size > 1}


def _require_shard_map(workspace: Workspace) -> None:
    """Outside `shard_map`, XLA would gather the operands and run the call on whole arrays."""
    current = jax.sharding.get_abstract_mesh()
    manual = {name: current.shape[name] for name in current.manual_axes}
    if _split(manual) != (split_axes := _split(workspace.mesh.shape)):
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


def _lower(
    context: Any, *values: Any, target: str, stacked: Any, attributes: Any, **_params: Any
) -> Any:
    return lower_call(context, values, target, dict(attributes), stacked, has_side_effect=True)


def _jvp(
    operands: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
    results = _exchange_p.bind(*operands, **params)
    count = params["num_operands"]
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents[:count]]
    return results, _rules(params, "derivative").tangents(operands[:count], tangents, results)


def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], **params: Any
) -> tuple[Sequence[jax.Array], list[int]]:
    count = params["num_operands"]
    results = _rules(params, "vmap").batched(operands[:count], axes[:count])
    return results, [0] * len(results)


def _rules(params: dict[str, Any], what: str) -> Rules:
    if params["rules"] is None:
        raise NotImplementedError(f"{params['target']} has no {what}")
    return params["rules"]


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
mlir.register_lowering(_exchange_p, _lower, cacheable=False)
ad.primitive_jvps[_exchange_p] = _jvp
batching.primitive_batchers[_exchange_p] = _batch
partial_eval.dce_rules[_exchange_p] = keep_even_if_unused
