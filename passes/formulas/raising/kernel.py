"""Raises a whole kernel, and asks for the facts that its formulas rely on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ....ir.expr import Expr
from ....ir.formulas import (
    Formula,
    Index,
    Load,
    Product,
    Reduce,
    indices_of,
    walk,
)
from ....ir.nodes import Op
from ....ir.opcodes import CONTROL, Combine, Opcode
from ....ir.rewrite import has_effect
from ...shared.aliasing import buffers_apart, programs_communicate
from ...shared.context import Declined, Draft
from ...shared.facts import Fact
from .algebra import Algebra
from .bounds import Ranges
from .finishing import Finisher, Naming
from .one_to_one import demand_interleaved
from .reaching import reaches_of_writes
from .reading import Reader
from .writes import Raised, joined, raise_effect

_MOST_OPS, _MOST_WRITES, _MOST_REGIONS = 800, 12, 16
"""The limits of raising. It takes more than linear time, and a longer kernel is seldom just a few formulas."""
_WRITES = (Opcode.STORE, Opcode.DESCRIPTOR_STORE, Opcode.ATOMIC)
_IGNORED = (Opcode.HINT, Opcode.ASSUME)


def raise_kernel(draft: Draft, *, may_interleave: bool = False) -> list[Formula]:
    """The kernel's formulas. It raises Declined, so call it within `Draft.attempt`.

    With `may_interleave`, a formula may write one buffer twice.
    """
    algebra = Algebra(Ranges(draft.context))
    reader, params = Reader(draft.indices, algebra), draft.function.params
    finisher = Finisher(algebra, params, Naming(param.name for param in params))
    effects = joined(algebra, [reader.effect(op) for op in _writes_of(draft)])
    raised = [each for effect in effects if (each := raise_effect(draft, reader, finisher, effect))]
    if not raised:
        raise Declined("it writes nothing")
    groups: dict[frozenset[Index], list[Raised]] = {}
    for each in raised:
        groups.setdefault(frozenset(each.box), []).append(each)
    apart = list(_buffers_apart(draft, reader, list(groups.values()), may_interleave))
    for pointer in dict.fromkeys(each.write.pointer for each in raised) if may_interleave else ():
        sharing = [each for each in raised if each.write.pointer is pointer]
        if any({*each.box} != {*sharing[0].box} for each in sharing):
            raise Declined(f"it writes `{pointer.name}` in parts of different shapes")
        demand_interleaved(algebra.ranges, [each.write.offset for each in sharing], sharing[0].box)
    if 0 in apart:
        raise Declined("it may read or write an element that another point writes")
    if not draft.context.has_host:
        draft.context.reaches = reaches_of_writes(algebra.ranges, [each.write for each in raised])
    if not draft.context.assume(Fact.INCIDENTAL, *algebra.ranges.doubtful):
        raise Declined("its mask may not be a box, or it may write an element more than once")
    if not draft.context.assume(Fact.RANGE, *algebra.ranges.conditions()):
        raise Declined("its grid, loops and masks may not cover a box once, or its indices may overflow")
    if not draft.context.assume(Fact.APART, *apart):
        raise Declined("its buffers may overlap")
    return [
        Formula(group[0].box, tuple(each.write for each in group), algebra.spans) for group in groups.values()
    ]


def _writes_of(draft: Draft) -> list[Op]:
    effects = [op for op in draft.indices.ops if has_effect(op) and op.code not in _IGNORED]
    regions = draft.indices.having(*CONTROL)
    if len(draft.indices.ops) > _MOST_OPS or len(effects) > _MOST_WRITES or len(regions) > _MOST_REGIONS:
        raise Declined("it is too long")
    if programs_communicate(draft):
        raise Declined("programs synchronise with one another")
    for op in draft.indices.having(Opcode.ITEM, Opcode.BITCAST):
        if not op.operands[0].type.is_number:
            raise Declined("it indexes a list" if op.code is Opcode.ITEM else "it casts a pointer", op)
    for op in effects:
        if op.code not in _WRITES or op.attrs.get("kind") == Combine.XCHG:
            raise Declined(f"it uses `{op.attrs.get('kind', op.code)}`", op)
    return effects


def _buffers_apart(
    draft: Draft, reader: Reader, groups: Sequence[Sequence[Raised]], may_interleave: bool
) -> Iterator[Expr]:
    """The no-alias conditions.

    A buffer may be both read and written only if one formula reads each element and then writes it.
    """
    every = [each for group in groups for each in group]
    for a, b in itertools.combinations(every, 2):
        yield buffers_apart(
            frozenset(),
            a.write.pointer,
            b.write.pointer,
            int(may_interleave and a.write.pointer is b.write.pointer),
        )
    for group in groups:
        for writer, other in itertools.product(group, every):
            loads = [term for term in walk([other.write.value]) if isinstance(term, Load)]
            is_together = any(other is each for each in group)
            for pointer in dict.fromkeys(load.pointer for load in loads):
                in_place = is_together and _is_in_place(
                    draft, reader, writer, other, [x for x in loads if x.pointer is pointer]
                )
                yield buffers_apart(frozenset(), writer.write.pointer, pointer, int(in_place))


def _is_in_place(draft: Draft, reader: Reader, writer: Raised, other: Raised, loads: Sequence[Load]) -> bool:
    pointer, write, position = loads[0].pointer, writer.write, draft.indices.position
    if pointer.dtype.bytes != write.pointer.dtype.bytes or write.combine:
        return False
    if any(load.offset != write.offset or load.indirect for load in loads):
        return False
    sums = [term for term in walk([other.write.value]) if isinstance(term, Reduce | Product)]
    along_it = [total for total in sums if not indices_of(write.offset).isdisjoint(total.over)]
    if any(term in loads for term in walk(along_it)):
        return False
    # The kernel itself must load each element before it stores it, in the same lane and iteration.
    as_read = [t for t in walk([other.effect.value]) if isinstance(t, Load) and t.pointer is pointer]
    return all(
        load.indirect == writer.effect.place.indirect
        and all(position[op] < position[writer.effect.op] for op in reader.loads[load])
        for load in as_read
    )
