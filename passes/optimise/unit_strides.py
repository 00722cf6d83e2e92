"""Specialises on unit strides: a stride that is 1 in this launch becomes a constant, which shows contiguity."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...ir import expr
from ...ir.analysis.dependence import describe
from ...ir.analysis.indices import Indices, lanes_of, new_axes_of, varies_by_lane, with_axes
from ...ir.analysis.polynomial import Atom, Host, Polynomial, ProgramId, Unknown
from ...ir.analysis.structure import remembered
from ...ir.expr import Expr
from ...ir.nodes import Op, Value
from ...ir.opcodes import CONTROL, Opcode
from ..shared.context import Draft, DraftRewriter
from ..shared.divisibility import size_of
from ..shared.facts import Fact

_MOST_LEVELS, _MOST_TERMS = 8, 32


def unit_strides(draft: Draft) -> Draft | None:
    ones: list[Expr] = []
    for op in draft.indices.accesses:
        for kind, stride in _candidates(draft, op):
            if stride in ones:
                break
            if draft.context.assume(kind, expr.equal(stride, 1)):
                draft.context.remark(op.span, f"`{expr.show(stride)}` is 1")
                ones.append(stride)
                break
    return _Substitution(draft, ones).finish() if ones else None


def _candidates(draft: Draft, op: Op) -> Iterator[tuple[Fact, Expr]]:
    """The strides of the access's axes, last first, unless one is the constant 1 already."""
    access = describe(draft.indices, op)
    is_plain = op.operands[0].type.is_pointer or access.offset is None
    offset = _sketch(draft.indices, op.operands[0], _MOST_LEVELS) if is_plain else access.offset
    assert offset is not None
    strides = [offset.coefficient(lane) for lane in reversed(offset.lanes)]
    if any(stride.constant == 1 for stride in strides):
        return
    # If neighbouring programs read neighbouring elements, the lanes are probably meant to be strided.
    by_program = any(offset.coefficient(ProgramId(axis)).constant == 1 for axis in range(3))
    for position, stride in enumerate(strides):
        factor = next(iter(stride.atoms), None)
        if factor is None or stride != Polynomial.of(factor):
            continue
        # An unsigned parameter is unknown to the analysis, but a guard can ask about it.
        size = size_of(draft.indices, factor.value) if isinstance(factor, Unknown) else None
        if (size := factor.value if isinstance(factor, Host) else size) is not None:
            yield Fact.INCIDENTAL if by_program else Fact.COLUMN_MAJOR if position else Fact.ROW_MAJOR, size


@remembered
def _sketch(indices: Indices, value: Value, levels: int) -> Polynomial:
    """A guess at how an offset varies along its lanes, looking through widenings, wraps, clamps and carried values.

    A guess is enough, since it only chooses which fact to ask for.
    """
    known = indices.of(value)
    if not levels or not value.shape:
        return known
    behind: dict[Atom, Polynomial] = {}
    for atom in known.atoms:
        if isinstance(atom, Unknown) and atom.lanes and (source := _main_source(indices, atom.value)):
            moved = {own.axis: lane.axis for own, lane in zip(lanes_of(atom.value), atom.lanes, strict=True)}
            axes = [moved.get(axis, axis) for axis in range(source.type.rank)]
            behind[atom] = with_axes(_sketch(indices, source, levels - 1), axes)
    sketch = known.substituted(behind) if len(behind) <= _MOST_LEVELS else known
    if value.type.is_pointer and (base := indices.base(value)).shape:
        if op := base.made_by(Opcode.BROADCAST, Opcode.EXPAND_DIMS, Opcode.TRANSPOSE):
            sketch += with_axes(_sketch(indices, op.operands[0], levels - 1), new_axes_of(op))
        elif source := _main_source(indices, base):
            sketch += _sketch(indices, source, levels - 1)
    return sketch if len(sketch.terms) <= _MOST_TERMS else known


def _main_source(indices: Indices, value: Value) -> Value | None:
    """The operand that `_sketch` looks through to. For a loop's carried value, it is the initial value."""
    op = value.op or indices.owner.get(value)
    if op is None or op.code not in (
        Opcode.CAST,
        Opcode.REM,
        Opcode.MIN,
        Opcode.MAX,
        Opcode.SELECT,
        *CONTROL,
    ):
        return None
    sources = indices.sources(value)[op.code is Opcode.SELECT :]
    return next((each for each in sources if each.type.is_pointer or varies_by_lane(indices.of(each))), None)


class _Substitution(DraftRewriter):
    def __init__(self, draft: Draft, ones: list[Expr]) -> None:
        super().__init__(draft)
        self.ones = ones

    def _is_one(self, value: Value) -> bool:
        return size_of(self.indices, value) in self.ones

    def prologue(self) -> None:
        params = self.draft.function.params
        self.values.update({param: self.b.const(1, param.type) for param in params if self._is_one(param)})

    def rewrite(self, op: Op) -> Sequence[Value]:
        if len(op.results) == 1 and self._is_one(op.result):
            return [self.b.const(1, op.result.type)]
        return self.copy(op)
