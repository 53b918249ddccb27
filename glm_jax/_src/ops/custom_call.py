"""Calls a handler of `custom_calls/` on arrays, or on layers of stacked arrays.

A slice in front of a custom call would be a copy, and an index in device memory would cost every
kernel a dependent load. So the call gets the whole stack, and the layer's index becomes an
attribute when the program is lowered. `custom_calls/common/layer_views.h` applies it.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.extend.core
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from glm_jax._src.ops import native
from glm_jax._src.ops.layer_slice import LayerSlice, Operand

# For `jax.jit(inline=...)`: inlined as it is traced, so that a layer's index is still a constant.
INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def cuda_call(
    target: str,
    operands: Sequence[Operand],
    results: Sequence[jax.ShapeDtypeStruct],
    *,
    updates: Sequence[int] = (),
    **attributes: Any,
) -> list[Any]:
    """Returns the operands at the places `updates`, written in place, and then `results`."""
    native.require_cuda(target)
    arrays, indices, stacked = split_layers(operands)
    outputs = _call_p.bind(
        *arrays,
        *indices,
        target=target,
        stacked=stacked,
        updates=tuple(updates),
        results=tuple((result.shape, result.dtype) for result in results),
        attributes=tuple(attributes.items()),
    )
    for at, place in enumerate(updates):
        if isinstance(operand := operands[place], LayerSlice):
            outputs[at] = LayerSlice(outputs[at], operand.index)
    return outputs


def split_layers(operands: Sequence[Operand]) -> tuple[list[Any], list[Any], tuple[int, ...]]:
    """The arrays to pass, the layer of each stack among them, and the places of those stacks."""
    slices = {at: x for at, x in enumerate(operands) if isinstance(x, LayerSlice)}
    arrays = [x.stack if isinstance(x, LayerSlice) else x for x in operands]
    return arrays, [x.index for x in slices.values()], tuple(slices)


def lower_call(
    context: Any,
    values: Sequence[Any],
    target: str,
    attributes: Mapping[str, Any],
    stacked: tuple[int, ...],
    updates: tuple[int, ...] = (),
    **options: Any,
) -> Any:
    """`values` are the operands, then the layer of each that is `stacked`.

    The rule that calls this must be registered as not cacheable, or it would not see constants.
    """
    count = len(values) - len(stacked)
    layers = dict(zip(stacked, values[count:], strict=True))
    attributes = handler_attributes(attributes, layers, count, len(context.avals_out), updates)
    if updates:
        options["operand_output_aliases"] = {place: at for at, place in enumerate(updates)}
    context = context.replace(avals_in=context.avals_in[:count])
    return jax.ffi.ffi_lowering(target, **options)(context, *values[:count], **attributes)


def handler_attributes(
    attributes: Mapping[str, Any],
    layers: Mapping[int, Any],
    operands: int,
    results: int,
    updates: tuple[int, ...],
) -> dict[str, Any]:
    """As the handler takes them. `layers` has the lowered index of each stack, by its place."""
    # Tuples stand for arrays, which a primitive's parameters cannot be.
    lowered = {k: np.array(v) if isinstance(v, tuple) else v for k, v in attributes.items()}
    if layers:
        views = np.full(operands + results, -1, np.int32)
        views[list(layers)] = [_constant(index) for index in layers.values()]
        views[operands:][: len(updates)] = views[list(updates)]
        lowered["~layers"] = views
    return lowered


def keep_even_if_unused(*arguments: Any) -> tuple[list[bool], Any]:
    """A rule for JAX's removal of dead code."""
    equation = arguments[-1]  # What comes before it differs between JAX versions.
    return [True] * len(equation.invars), equation


def _constant(value: Any) -> int:
    if getattr(value.owner, "name", None) != "stablehlo.constant":
        raise ValueError(
            "a layer's index must be a constant of the program: "
            "make the LayerSlice inside it, and pass it only to `jit(inline=INLINE)`"
        )
    return ir.DenseIntElementsAttr(value.owner.attributes["value"])[0]


def _result_types(*operands: Any, updates: Any, results: Any, **_params: Any) -> list[Any]:
    first = operands[0]
    return [operands[place] for place in updates] + [
        first.update(
            shape=shape,
            dtype=dtype,
            weak_type=False,
            sharding=NamedSharding(first.sharding.mesh, PartitionSpec(*[None] * len(shape))),
        )
        for shape, dtype in results
    ]


def _lower(context: Any, *values: Any, attributes: Any, results: Any, **params: Any) -> Any:
    return lower_call(context, values, attributes=dict(attributes), **params)


@functools.lru_cache(maxsize=256)
def _jitted(layers: tuple[np.int32, ...], **params: Any) -> Any:
    return jax.jit(lambda *arrays: _call_p.bind(*arrays, *layers, **params))


def _run_eagerly(*values: Any, **params: Any) -> Any:
    count = len(values) - len(params["stacked"])
    return _jitted(tuple(map(np.int32, values[count:])), **params)(*values[:count])


_call_p = jax.extend.core.Primitive("glm_custom_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(_result_types)
_call_p.def_impl(_run_eagerly)
mlir.register_lowering(_call_p, _lower, cacheable=False)
