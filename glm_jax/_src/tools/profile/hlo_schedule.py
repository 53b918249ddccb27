"""Finds the MoE tail in the text of a compiled XLA program."""

import dataclasses
import re

from glm_jax._src.ops.call_sequence import TARGET as SEQUENCE
from glm_jax._src.ops.comm.allreduce_norm import MOE_SCOPE, TARGET

# The tail's stages, in order, by the `jax.named_scope` that each is traced under.
STAGES = {
    "finalize": "finalize",
    "shared_add": "shared add",
    "all_reduce": "all-reduce",
    "norm": "norm",
}
EXCHANGE, ALL_REDUCE = "exchange", "all-reduce"

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%([\w.\-]+) = .*? ([a-z][\w\-]*)\(.*$", re.MULTILINE)
_OP_NAME = re.compile(r'(?:op_name=|traced_in = )"([^"]*)"')
_JOINED_CALL = re.compile(r'call\d+ = .*?traced_in = "[^"]*"')
_NAMES = re.compile(r"%[\w.\-]+|, metadata=\{[^}]*\}")
_NO_WORK = {"parameter", "constant", "broadcast", "bitcast", "tuple", "get-tuple-element"}


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    # Equal for instructions that may launch one and the same kernel.
    family: str
    # What it does of an MoE layer's tail, such as "all-reduce + norm". Empty for the rest.
    stages: str


def read_schedule(hlo_text: str) -> list[Instruction]:
    """The instructions of the entry computation that do work, in the order in which they run."""
    bodies, entry = {}, ""
    for is_entry, name, body in _COMPUTATION.findall(hlo_text):
        bodies[name] = body
        entry = body if is_entry else entry
    schedule = []
    for match in _INSTRUCTION.finditer(entry):
        line, name, opcode = match[0], match[1], match[2]
        if opcode in _NO_WORK or opcode.endswith("-done"):
            continue
        callee = re.search(r"calls=%([\w.\-]+)", line)
        body = bodies[callee[1]] if callee else ""
        if f'"{SEQUENCE}"' in line:
            schedule += _exchanges_in_sequence(name, line)
            continue
        if f'"{TARGET}"' in line:
            family = EXCHANGE
        elif opcode.startswith("all-reduce") or re.search(r" all-reduce(-start)?\(", body):
            family = ALL_REDUCE
        else:
            family = _NAMES.sub("", body) or name
        schedule.append(Instruction(name, family, _stages(line, body, family)))
    return schedule


def _exchanges_in_sequence(name: str, line: str) -> list[Instruction]:
    calls = [call for call in _JOINED_CALL.findall(line) if f'"{TARGET}"' in call]
    return [Instruction(name, EXCHANGE, _stages(call, "", EXCHANGE)) for call in calls]


def _scopes(line: str) -> set[str]:
    return {scope for path in _OP_NAME.findall(line) for scope in re.split("[/;]", path)}


def _stages(line: str, body: str, family: str) -> str:
    parts = [_scopes(inner[0]) for inner in _INSTRUCTION.finditer(body) if inner[2] not in _NO_WORK]
    parts = [scopes for scopes in parts if scopes]
    # A fusion belongs where its result does, even if it repeats a cheap op from elsewhere.
    owner = _scopes(line) or (parts[-1] if parts else set())
    in_tail = {MOE_SCOPE, "finalize"}
    if not owner & in_tail:
        return ""
    found = set().union(*(scopes for scopes in [owner, *parts] if scopes & in_tail))
    if family == EXCHANGE:
        found |= {"all_reduce", "norm"}
        for attribute, stage in [("unfinalized", "finalize"), ("has_shared", "shared_add")]:
            if f"{attribute} = true" in line:
                found.add(stage)
    elif family != ALL_REDUCE and found & (STAGES.keys() - {"all_reduce"}):
        found.discard("all_reduce")  # Only a cast on the way to or from the collective is here.
    return " + ".join(label for scope, label in STAGES.items() if scope in found)
