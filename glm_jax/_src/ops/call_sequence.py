"""Joins consecutive custom calls into one, so that their kernels can overlap.

XLA starts a custom call only once the one before it has ended, and memory idles meanwhile. Inside
one call, a kernel fetches its weights while the kernel before it still runs.
`custom_calls/sequence/sequence.cu` runs the joined calls' handlers in order.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.extend.core
import numpy as np
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import mlir, partial_eval

from glm_jax._src.ops.custom_call import handler_attributes, keep_even_if_unused, lower_call

TARGET = "glm_sequence"

Result = TypeVar("Result")


class _Call(NamedTuple):
    target: str
    attributes: tuple[tuple[str, Any], ...]
    # Places among the sequence's operands, which its results follow.
    operands: tuple[int, ...]
    results: tuple[int, ...]
    stacked: tuple[int, ...]
    updates: tuple[int, ...]


def join_calls(function: Callable[[], Result], *, exchanges: bool) -> Result:
    """`function()`, with each run of calls that XLA has no work between as one call.

    Calls on a workspace join with `exchanges`. All buffers of a run are alive together.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    primitives = ["glm_custom_call"] + ["glm_exchange"] * exchanges
    equations = [_joined(run) for run in _runs(traced.jaxpr.eqns, primitives)]
    results = jax.core.eval_jaxpr(traced.jaxpr.replace(eqns=equations), traced.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _runs(equations: Sequence[JaxprEqn], primitives: Sequence[str]) -> Iterator[list[JaxprEqn]]:
    """Other work goes ahead of an open run, unless it needs one of the run's results."""
    run: list[JaxprEqn] = []
    for equation in equations:
        joins = equation.primitive.name in primitives
        made = {variable for call in run for variable in call.outvars}
        # XLA can write only an operand of the whole run in place.
        needed = _updated(equation) if joins else equation.invars
        if any(isinstance(x, Var) and x in made for x in needed):
            yield run
            run = []
        if joins:
            run.append(equation)
        else:
            yield [equation]
    if run:
        yield run


def _updated(call: JaxprEqn) -> list[Any]:
    return [call.invars[place] for place in call.params.get("updates", ())]


def _joined(run: Sequence[JaxprEqn]) -> JaxprEqn:
    if len(run) == 1:
        return run[0]
    results = [variable for call in run for variable in call.outvars]
    made = {variable: place for place, variable in enumerate(results)}
    counts = [len(call.invars) - len(call.params["stacked"]) for call in run]
    arrays = [x for call, count in zip(run, counts) for x in call.invars[:count]]
    operands = [x for x in arrays if not (isinstance(x, Var) and x in made)]
    fresh = iter(range(len(operands)))

    def place(x: Any) -> int:
        return len(operands) + made[x] if isinstance(x, Var) and x in made else next(fresh)

    calls = tuple(
        _Call(
            call.params["target"],
            call.params["attributes"],
            tuple(map(place, call.invars[:count])),
            tuple(map(place, call.outvars)),
            call.params["stacked"],
            call.params.get("updates", ()),
        )
        for call, count in zip(run, counts)
    )
    layers = [index for call, count in zip(run, counts) for index in call.invars[count:]]
    # It keeps the first call's scope, by which a profile finds the MoE tail.
    return run[0].replace(
        primitive=_sequence_p,
        invars=operands + layers,
        outvars=results,
        params={"calls": calls, "results": tuple(variable.aval for variable in results)},
    )


def _lower(context: Any, *values: Any, calls: Sequence[_Call], results: Any) -> Any:
    count = len(values) - sum(len(call.stacked) for call in calls)
    layers, attributes = iter(values[count:]), {}
    for number, call in enumerate(calls):
        own_layers = {place: next(layers) for place in call.stacked}
        sizes = len(call.operands), len(call.results)
        # XLA sorts attributes by name.
        attributes[f"call{number:03}"] = {
            "attributes": handler_attributes(
                dict(call.attributes), own_layers, *sizes, call.updates
            ),
            "operands": np.array(call.operands, np.int32),
            "results": np.array(call.results, np.int32),
            "target": call.target,
        }
    aliases = {
        call.operands[place]: result - count
        for call in calls
        for place, result in zip(call.updates, call.results)
    }
    return lower_call(
        context,
        values[:count],
        TARGET,
        attributes,
        stacked=(),
        operand_output_aliases=aliases,
        has_side_effect=True,
    )


_sequence_p = jax.extend.core.Primitive(TARGET)
_sequence_p.multiple_results = True
_sequence_p.def_abstract_eval(lambda *_operands, results, calls: results)
mlir.register_lowering(_sequence_p, _lower, cacheable=False)
# It may hold an exchange, which the other ranks wait for.
partial_eval.dce_rules[_sequence_p] = keep_even_if_unused
