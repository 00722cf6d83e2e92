"""Finds the accesses that come back to what a program has just stored."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ...ir import expr
from ...ir.analysis.dependence import describe
from ...ir.analysis.indices import Indices
from ...ir.analysis.structure import conjuncts, mask_of
from ...ir.expr import Expr
from ...ir.nodes import Block, Op, Value
from ...ir.opcodes import ACCESSES, COMPARISONS, LOOPS, Opcode
from .aliasing import MOST_ACCESSES_PAIRED, apart_within_iteration, programs_communicate
from .context import Draft

_MIRRORED = {Opcode.GT: Opcode.LT, Opcode.GE: Opcode.LE}


class Revisit(NamedTuple):
    store: Op
    """The earlier store. It has run whenever `access` does, and no loop starts or ends between the two."""
    access: Op
    """A load or a store with the same address in every lane."""
    between: list[Op]
    """The accesses that may run between them."""


def revisits(draft: Draft) -> Iterator[Revisit]:
    """The revisits in source order.

    There are none if programs communicate, since another program may then intervene.
    """
    indices = draft.indices
    if len(indices.accesses) < 2 or programs_communicate(draft):
        return
    recent: list[Op] = []
    """The accesses since a loop last started or ended."""
    places: dict[Op, Hashable] = {}

    def search(block: Block, stores: list[Op]) -> Iterator[Revisit]:
        for op in block.ops:
            for region in op.regions:
                if op.code in LOOPS:
                    recent.clear()
                yield from search(region, list(stores))
            if op.code in LOOPS:
                recent.clear()
            if op.code in (Opcode.LOAD, Opcode.STORE):
                places[op] = _place(indices, op.operands[0])
                store = next((each for each in reversed(stores) if places[each] == places[op]), None)
                if store and store in recent:
                    yield Revisit(store, op, recent[recent.index(store) + 1 :])
                stores += [op] * (op.code is Opcode.STORE)
            if op.code in ACCESSES:
                recent.append(op)
                del recent[:-MOST_ACCESSES_PAIRED], stores[:-MOST_ACCESSES_PAIRED]

    yield from search(draft.function.body, [])


def _place(indices: Indices, pointers: Value) -> Hashable:
    """A key for the pointers' addresses.

    It keeps the offsets separate, since their sum might wrap where the pointer does not.
    """
    shape, offsets = pointers.shape, []
    while op := pointers.made_by(Opcode.ADDPTR, Opcode.BROADCAST):
        if op.code is Opcode.ADDPTR:
            offsets.append(_integer(indices, op.operands[1]))
        pointers = op.operands[0]
    return shape, pointers, *offsets


def _integer(indices: Indices, value: Value) -> Hashable:
    return indices.of(value), value.dtype


def covers(indices: Indices, wide: Op, narrow: Op) -> bool:
    """Whether every lane that is unmasked in `narrow` is unmasked in `wide` too."""

    def condition(part: Value) -> Hashable:
        test = part.made_by(*COMPARISONS)
        if test is None or not test.operands[0].type.is_int:
            return part
        sides = [_integer(indices, side) for side in test.operands]
        return (_MIRRORED[test.code], *sides[::-1]) if test.code in _MIRRORED else (test.code, *sides)

    def conditions(access: Op) -> set[Hashable]:
        mask = mask_of(access)
        return set(map(condition, conjuncts(mask) if mask else ()))

    return conditions(wide) <= conditions(narrow)


def undisturbed(draft: Draft, revisit: Revisit, by: frozenset[Opcode]) -> Expr:
    """The condition that no access of those kinds, between the store and its revisit, touches what was stored."""
    stored = describe(draft.indices, revisit.store)
    others = (describe(draft.indices, op) for op in revisit.between if op.code in by)
    return expr.all_of(*(apart_within_iteration(draft, stored, other) for other in others))
