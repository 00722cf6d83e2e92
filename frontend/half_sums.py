"""Carries in f32 each 16-bit value that a loop only adds to, so that it is rounded once, after the loop.

acc: f16 = for .. { acc + x }      becomes      acc = f16(for .. { wide + f32(x) })
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.dtypes import DType
from ..ir.nodes import Block, Function, Op, Value, loop_body, loop_carried, loop_inits
from ..ir.opcodes import CONTROL, LOOPS, Opcode
from ..ir.rewrite import Rewriter
from ..ir.types import Type

_Links = dict[Value, tuple[Value, Sequence[Value]]]
"""For a value that is a carried value plus addends: that carried value, and the operands whose sum it continues."""


def _sources(op: Op, links: _Links) -> list[Value]:
    """The operands whose sum the op continues, if it does."""
    linked = [operand for operand in op.operands if operand in links]
    if not linked:
        return []
    match op.code:
        case Opcode.ADD:
            return linked
        case Opcode.SUB if op.operands[0] in links:
            return op.operands[:1]
        case Opcode.SELECT if len(linked) == 2:
            return linked
        case Opcode.DOT if op.operands[2] in links:
            return op.operands[2:]
        case Opcode.CAST if not op.attrs:
            source = op.operands[0]
            enters = source.dtype.is_half and op.result.dtype is DType.F32
            leaves = source.made_by(Opcode.DOT) and op.result.dtype is links[source][0].dtype
            return linked if enters or leaves or source.type == op.result.type else []
    return []


def _trace(block: Block, root: Value, links: _Links) -> None:
    """Adds to `links` the values in the block that are `root` plus addends."""
    for op in block.ops:
        if op.code is Opcode.IF:
            for region in op.regions:
                _trace(region, root, links)
            for result, *yields in zip(op.results, *(region.yields for region in op.regions), strict=True):
                if all(value in links for value in yields):
                    links[result] = root, yields
        elif op.code in LOOPS:
            slots = [slot for slot, init in enumerate(loop_inits(op)) if init in links and init.dtype.is_half]
            for slot in slots:
                links[loop_carried(op)[slot]] = root, [loop_inits(op)[slot]]
            _trace(loop_body(op), root, links)
            for slot in slots:
                if loop_body(op).yields[slot] in links:
                    links[op.results[slot]] = root, [loop_body(op).yields[slot], loop_carried(op)[slot]]
        elif sources := _sources(op, links):
            is_f32_arithmetic = op.code not in (Opcode.CAST, Opcode.DOT) and not op.result.dtype.is_half
            if not is_f32_arithmetic and (op.code is not Opcode.ADD or len(sources) == 1):
                links[op.result] = root, sources


def _sums(function: Function) -> set[Value]:
    """The values on the path from a 16-bit carried value to its next one, where that path has only additions."""
    found: set[Value] = set()
    for loop in function.walk():
        if loop.code not in LOOPS:
            continue
        for carried, final, result in zip(
            loop_carried(loop), loop_body(loop).yields, loop.results, strict=True
        ):
            if not (carried.type.is_number and carried.dtype.is_half) or carried in found:
                continue
            links: _Links = {carried: (carried, [])}
            _trace(loop_body(loop), carried, links)
            if final in links:
                found.add(result)
                _add_way(final, links, found)
    return found


def _unrolled_sums(function: Function, unrolled: Sequence[tuple[Value, Value]]) -> set[Value]:
    """Like `_sums`, for the path from a variable's value before an unrolled loop to its value after it."""
    blocks = [function.body, *(region for op in function.walk() for region in op.regions)]
    homes = {op: block for block in blocks for op in block.ops}
    found: set[Value] = set()
    for first, last in unrolled:
        if first.op in homes:
            links: _Links = {first: (first, [])}
            _trace(homes[first.op], first, links)
            if last in links:
                _add_way(last, links, found)
    return found


def _add_way(last: Value, links: _Links, found: set[Value]) -> None:
    pending = [last]
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += links[value][1]


class _Widener(Rewriter):
    def __init__(self, sums: set[Value]) -> None:
        super().__init__()
        self._sums = sums
        self._wide: dict[Value, Value] = {}

    def _widened(self, old: Value) -> Value:
        if old in self._wide:
            return self._wide[old]
        if stretch := old.made_by(Opcode.BROADCAST):
            return self.b.broadcast(self._widened(stretch.operands[0]), old.shape)
        if expansion := old.made_by(Opcode.EXPAND_DIMS):
            return self.b.expand_dims(self._widened(expansion.operands[0]), expansion.attrs["axis"])
        # The f32 result of a sum or a dot joins the total without being rounded on the way.
        if (cast := old.made_by(Opcode.CAST)) and not cast.attrs and cast.operands[0].dtype is DType.F32:
            source = cast.operands[0]
            while shaping := source.made_by(Opcode.BROADCAST, Opcode.EXPAND_DIMS):
                source = shaping.operands[0]
            if source.made_by(Opcode.DOT, Opcode.REDUCE):
                return self[cast.operands[0]]
        return self.b.cast(self[old], DType.F32)

    def _narrowed(self, old: Value, wide: Value) -> Value:
        self._wide[old] = wide
        return self.b.cast(wide, old.dtype)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if self._sums.isdisjoint(op.results) or op.code is Opcode.DOT:
            return self.copy(op)
        if op.code in CONTROL:
            return self._control(op)
        if op.code is Opcode.CAST:
            return [self._narrowed(op.result, self._widened(op.operands[0]))]
        operands = [self._widened(value) if value.dtype.is_half else self[value] for value in op.operands]
        return [self._narrowed(op.result, self.b.apply(op.code, *operands))]

    def _control(self, op: Op) -> list[Value]:
        is_wide = [result in self._sums for result in op.results]

        def marked(values: Sequence[Value]) -> list[tuple[Value, bool]]:
            """Pairs each value with whether it is widened.

            The carried slots come last, after a loop's bounds or index.
            """
            return list(zip(values, [False] * (len(values) - len(is_wide)) + is_wide, strict=True))

        def passed(values: Sequence[Value]) -> list[Value]:
            return [self._widened(value) if wide else self[value] for value, wide in marked(values)]

        def received(old: Sequence[Value], new: Sequence[Value]) -> list[Value]:
            return [
                self._narrowed(a, b) if wide else b for (a, wide), b in zip(marked(old), new, strict=True)
            ]

        is_if = op.code is Opcode.IF
        operands, regions = self.mapped(op.operands) if is_if else passed(op.operands), []
        for region in op.regions:
            slots = [] if is_if else marked(region.args)
            args = [Value(Type(DType.F32, a.shape) if wide else a.type, name=a.name) for a, wide in slots]
            with self.b.inside(Block(args)) as block:
                block.yields = self.inline(region, [] if is_if else received(region.args, args))
                if is_if or region is loop_body(op):
                    block.yields = passed(region.yields)
            regions.append(block)
        return received(op.results, self.b.emit(op.code, operands, regions=regions, **op.attrs))


def widen_half_sums(function: Function, unrolled: Sequence[tuple[Value, Value]]) -> Function:
    sums = _sums(function) | (_unrolled_sums(function, unrolled) if unrolled else set())
    return _Widener(sums).run(function) if sums or unrolled else function
