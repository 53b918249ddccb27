"""The bytes that a rank sends in a step whose tokens are split, read from the step's program."""

from typing import Any

from glm_jax._src.ops.comm import token_split
from glm_jax._src.runner.runner import Runner
from glm_jax._src.step.batch import Bucket


def bytes_sent(runner: Runner, bucket: Bucket) -> int:
    """By one rank of each local stage. It receives as many. The few rows of logits are left out."""
    steps = [stage.trace_step(runner.program(stage, bucket)) for stage in runner.local_stages]
    ranks = runner.layout.ranks
    return sum(_exchanged(step.jaxpr) for step in steps) * (ranks - 1) // ranks


def _exchanged(jaxpr: Any) -> int:
    """Each exchange counts with its whole array, of which a rank's own share stays where it is."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.params.get("name") in token_split.EXCHANGES:
            arrays = (equation.invars[0].aval, equation.outvars[0].aval)
            total += max(array.size * array.dtype.itemsize for array in arrays)
        elif "jaxpr" in equation.params:
            total += _exchanged(equation.params["jaxpr"])
    return total
