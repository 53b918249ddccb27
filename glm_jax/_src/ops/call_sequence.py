"""Joins consecutive custom calls into one, so that their kernels can overlap.

XLA starts a custom call only once the one before it has ended, and memory idles meanwhile. Inside
one call, a kernel fetches its weights while the kernel before it still runs.
`custom_calls/sequence/sequence.cu` runs the joined calls' handlers in order.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.extend.core
import numpy as np
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import mlir, partial_eval

from glm_jax._src.ops.custom_call import handler_attributes, keep_even_if_unused, lower_call

TARGET = "glm_sequence"

Result = TypeVar("Result")
# The last equation that makes or reads each variable, or None for a result of the whole.
_Readers = Mapping[Var, JaxprEqn | None]


class _Call(NamedTuple):
    target: str
    attributes: tuple[tuple[str, Any], ...]
    # Places among the sequence's operands, which its results follow.
    operands: tuple[int, ...]
    results: tuple[int, ...]
    stacked: tuple[int, ...]
    updates: tuple[int, ...]
    # The `jax.named_scope`s around it, by which a profile finds the MoE tail.
    scope: str


def join_calls(function: Callable[[], Result], *, exchanges: bool) -> Result:
    """`function()`, with each run of calls that XLA has no work between as one call.

    Calls on a workspace join with `exchanges`.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    primitives = ["glm_custom_call"] + ["glm_exchange"] * exchanges
    readers = _last_readers(traced.jaxpr.eqns, traced.jaxpr.outvars)
    equations = [_joined(run, readers) for run in _runs(traced.jaxpr.eqns, primitives, readers)]
    results = jax.core.eval_jaxpr(traced.jaxpr.replace(eqns=equations), traced.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _last_readers(equations: Sequence[JaxprEqn], results: Sequence[Any]) -> _Readers:
    readers: dict[Var, JaxprEqn | None] = {}
    for equation in equations:
        readers |= dict.fromkeys(_variables([*equation.invars, *equation.outvars]), equation)
    return readers | dict.fromkeys(_variables(results))


def _runs(
    equations: Sequence[JaxprEqn], primitives: Sequence[str], readers: _Readers
) -> Iterator[list[JaxprEqn]]:
    """Other work goes ahead of an open run, unless it needs one of the run's results."""
    run: list[JaxprEqn] = []
    made: set[Var] = set()
    for equation in equations:
        joins = equation.primitive.name in primitives
        needed = _variables(equation.invars)
        if joins:
            # What a call overwrites and a later one still reads, XLA must copy first.
            needed = [x for x in _variables(_updated(equation)) if readers[x] is not equation]
        if made.intersection(needed):
            yield run
            run, made = [], set()
        if joins:
            run.append(equation)
            made.update(equation.outvars)
        else:
            yield [equation]
    if run:
        yield run


def _variables(atoms: Sequence[Any]) -> list[Var]:
    return [x for x in atoms if isinstance(x, Var)]


def _updated(call: JaxprEqn) -> list[Any]:
    return [call.invars[place] for place in call.params.get("updates", ())]


def _arrays(call: JaxprEqn) -> list[Any]:
    """The layers of its stacks follow them."""
    return call.invars[: len(call.invars) - len(call.params["stacked"])]


def _share_buffers(run: Sequence[JaxprEqn], readers: _Readers) -> dict[Var, int]:
    """The buffer of each result. To XLA they are all alive at once, so the run reuses them itself.

    That is safe because no kernel writes before the handlers ahead of its own have ended.
    """
    buffers: dict[Var, int] = {}
    unused: dict[Any, list[int]] = collections.defaultdict(list)
    count = 0
    for call in run:
        updated = dict(zip(call.outvars, _updated(call)))
        for result in call.outvars:
            if isinstance(old := updated.get(result), Var) and old in buffers:
                buffers[result] = buffers[old]
            elif result not in updated and unused[result.aval]:
                buffers[result] = unused[result.aval].pop()
            else:
                buffers[result], count = count, count + 1
        overwritten = _variables(list(updated.values()))
        for x in dict.fromkeys(_variables([*call.invars, *call.outvars])):
            if x in buffers and readers[x] is call and x not in overwritten:
                unused[x.aval].append(buffers[x])
    return buffers


def _joined(run: Sequence[JaxprEqn], readers: _Readers) -> JaxprEqn:
    if len(run) == 1:
        return run[0]
    buffers = _share_buffers(run, readers)
    # The last result in each buffer is the one that the program gets.
    results = list({buffer: variable for variable, buffer in buffers.items()}.values())

    def key(call: JaxprEqn, place: int) -> Any:
        """Calls share an operand, unless one writes to it."""
        x = call.invars[place]
        is_shared = isinstance(x, Var) and place not in call.params.get("updates", ())
        return x if is_shared else (id(call), place)

    def is_made(x: Any) -> bool:
        return isinstance(x, Var) and x in buffers

    operands = {
        key(call, place): x
        for call in run
        for place, x in enumerate(_arrays(call))
        if not is_made(x)
    }
    places = {name: place for place, name in enumerate(operands)}
    calls = tuple(
        _Call(
            call.params["target"],
            call.params["attributes"],
            tuple(
                len(operands) + buffers[x] if is_made(x) else places[key(call, place)]
                for place, x in enumerate(_arrays(call))
            ),
            tuple(len(operands) + buffers[x] for x in call.outvars),
            call.params["stacked"],
            call.params.get("updates", ()),
            str(call.source_info.name_stack),
        )
        for call in run
    )
    layers = [index for call in run for index in call.invars[len(_arrays(call)) :]]
    return run[0].replace(
        primitive=_sequence_p,
        invars=[*operands.values(), *layers],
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
        attributes[f"call{number:04}"] = {
            "attributes": handler_attributes(
                dict(call.attributes), own_layers, *sizes, call.updates
            ),
            "operands": np.array(call.operands, np.int32),
            "results": np.array(call.results, np.int32),
            "target": call.target,
            "traced_in": call.scope,
        }
    aliases = {
        call.operands[place]: result - count
        for call in calls
        for place, result in zip(call.updates, call.results)
        if call.operands[place] < count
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
