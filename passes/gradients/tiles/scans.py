"""The adjoint of a scan with any combining function. A fold is the last element of a scan.

With `y[i] = f(y[i-1], x[i])`, the adjoint of `y[i]` is its own plus that of `y[i+1]` times a Jacobian of `f`. That
is a linear recurrence, and so a scan the other way, whose elements are affine maps.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from ....ir.builder import Builder
from ....ir.nodes import Block, Op, Value
from ....ir.opcodes import Combine, Opcode
from ....ir.types import Type
from ..rules import Adjoint, wide
from .adjoints import Given, Passed, Sweeping, or_zeros


def through_scan(sweep: Sweeping, op: Op, given: Given) -> Passed:
    b, (combine,), axis = sweep.b, op.regions, op.attrs["axis"]
    shape, is_reversed = op.operands[0].shape, op.attrs.get("reverse", False)
    slots = [slot for slot, value in enumerate(combine.yields) if value in sweep.activity.active]
    dtype = max((wide(op.operands[slot].dtype) for slot in slots), key=lambda each: each.bits)
    lanes, step = (
        b.broadcast(b.along(b.arange(shape[axis]), axis, len(shape)), shape),
        -1 if is_reversed else 1,
    )
    first, last = (b.apply(Opcode.EQ, lanes, end) for end in (0, shape[axis] - 1)[::step])
    seeds = [b.cast(or_zeros(b, given[slot], op.results[slot]), dtype) for slot in slots]
    if op.code is Opcode.FOLD:
        seeds = [b.select(last, b.expand_dims(seed, axis), 0) for seed in seeds]

    def scanned(tensors: Sequence[Value], region: Block, reverse: bool) -> list[Value]:
        return b.emit(Opcode.SCAN, tensors, None, [region], axis=axis, reverse=reverse)

    if [inner.code for inner in combine.ops] == [Opcode.ADD] and {*combine.ops[0].operands} == {
        *combine.args
    }:
        adding = b.region([Type(dtype)] * 2, lambda total, item: [b.add(total, item)])
        return [(op.operands[0], Adjoint(scanned(seeds, adding, not is_reversed)[0], True))]

    def moved(value: Value, by: int) -> Value:
        """Each lane takes its neighbour's value. The lane at the end keeps its own, which is never used."""
        sources = b.apply(Opcode.MAX, b.apply(Opcode.MIN, b.add(lanes, by), shape[axis] - 1), 0)
        return b.one(Opcode.GATHER, [b.broadcast(value, shape), sources], axis=axis)

    elements = sweep.forward.mapped(op.operands)
    running = scanned(elements, sweep.forward.copy_region(combine), is_reversed)
    args = [*(moved(value, -step) for value in running), *elements]
    earlier, later = combine.args[: len(elements)], combine.args[len(elements) :]

    def through_combine(values: Sequence[Value | None]) -> dict[Value, Adjoint]:
        results = (combine.yields[slot] for slot in slots)
        pairs = zip(results, values, strict=True)
        return sweep.through(
            combine, args, [(y, Adjoint(b.cast(v, wide(y.dtype)), True)) for y, v in pairs if v]
        )

    one = b.const(1, Type(dtype, shape))
    rows = [through_combine([one if other == slot else None for other in slots]) for slot in slots]
    transposed = [
        moved(b.cast(or_zeros(b, row.get(earlier[slot]), earlier[slot]), dtype), step)
        for slot in slots
        for row in rows
    ]
    maps = [*seeds, *transposed]
    composing = b.region([Type(dtype)] * 2 * len(maps), lambda *both: _composed(b, both, len(slots)))
    totals = scanned(maps, composing, not is_reversed)[: len(slots)]

    found = through_combine([b.select(first, 0, total) for total in totals])
    passed: list[tuple[Value, Adjoint | None]] = []
    for slot, total in zip(slots, totals, strict=True):
        own = b.cast(total, wide(op.operands[slot].dtype))
        combined = or_zeros(b, found.get(later[slot]), later[slot])
        passed.append((op.operands[slot], Adjoint(b.select(first, own, combined), True)))
    captured = (value for value in sweep.captured(op) if value in found)
    return passed + [(each, Adjoint(b.reduce_all(found[each].value, Combine.ADD), True)) for each in captured]


def _composed(b: Builder, both: Sequence[Value], size: int) -> list[Value]:
    """Composes two affine maps, applying the second after the first.

    Each is its vector and then its matrix, by rows.
    """
    first, second = both[: len(both) // 2], both[len(both) // 2 :]

    def times(a: Value, c: Value) -> Value:
        """A product in which zero wins over an infinity, which may come from a masked lane."""
        return b.select(b.all_of(b.apply(Opcode.NE, a, 0), b.apply(Opcode.NE, c, 0)), b.mul(a, c), 0)

    def row_times(row: int, column: Sequence[Value]) -> Value:
        return reduce(b.add, map(times, second[size * (row + 1) : size * (row + 2)], column))

    vector = [b.add(row_times(row, first[:size]), second[row]) for row in range(size)]
    return vector + [
        row_times(row, first[size + column :: size]) for row in range(size) for column in range(size)
    ]
