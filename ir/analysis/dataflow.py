"""Liveness and dataflow queries that the executor and the CPU backend make before they run a function."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..nodes import Block, Function, Op, Value
from ..opcodes import ATOMICS, CONTROL, READS, Opcode
from ..rewrite import is_volatile, slot_sources


def last_uses(body: Block) -> dict[Op, list[Value]]:
    """For each op, the values of its own block that are dead once it has run."""
    dying: dict[Op, list[Value]] = {}

    def outer_values(block: Block) -> set[Value]:
        local = {*block.args, *(result for op in block.ops for result in op.results)}
        needed = set(block.yields)
        for op in reversed(block.ops):
            touched = set(op.operands).union(op.results, *map(outer_values, op.regions))
            dying[op] = [value for value in touched if value in local and value not in needed]
            needed |= touched
        return needed - local

    outer_values(body)
    return dying


def observers(function: Function) -> set[Op]:
    """The ops by which a program can learn what another did: volatile loads, and atomics that are read."""
    used: set[Value] = set()
    for op in function.walk():
        used.update(op.operands, *(region.yields for region in op.regions))
    return {op for op in function.walk() if (op.code in ATOMICS or is_volatile(op)) and op.result in used}


def waiting_loops(function: Function) -> set[Op]:
    """The `while` loops that may wait for another program."""
    observing = observers(function)
    return {
        op
        for op in function.walk()
        if observing and op.code is Opcode.WHILE and not observing.isdisjoint(op.walk())
    }


def sources(function: Function, roots: Iterable[Value], follows: Callable[[Value], bool]) -> set[Value]:
    """The backward slice of `roots`.

    It passes only through values that `follows` accepts, and stops at memory reads.
    """
    inputs: dict[Value, list[Value]] = {}
    for op in function.walk():
        if op.code in CONTROL:
            counted = op.code is Opcode.FOR
            if counted:
                inputs[op.regions[0].args[0]] = op.operands[:1]
            for values in (op.results, *(region.args[counted:] for region in op.regions)):
                inputs.update({value: slot_sources(op, slot) for slot, value in enumerate(values)})
        elif op.code not in READS:
            inputs.update(dict.fromkeys(op.results, op.operands))
    found: set[Value] = set()
    pending = list(roots)
    while pending:
        value = pending.pop()
        if value not in found and follows(value):
            found.add(value)
            pending += inputs.get(value, ())
    return found
