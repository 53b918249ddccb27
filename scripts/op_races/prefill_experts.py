"""The race of `experts` at prefill's sizes. Every rank runs all of a chunk's tokens."""

from op_races import experts, harness
from op_races import prefill_workload as workload


def race() -> list[harness.Row]:
    return experts.race_at(workload.NEW_TOKENS, workload.CALLS, workload.kernel_sets())
