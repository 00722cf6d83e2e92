"""Works round a bug in Triton's axis analysis, which overestimates what a tile's elements are divisible by.

Along each axis, the analysis knows how long a tile's runs of consecutive values are, and what divides the first value
of each run. When an op breaks the runs, as `2 * i + i` and `max(i, 0)` do, it applies that divisor to every element.
Triton then emits vector accesses that are misaligned, or that a mask cuts in two.

So after such an op, this pass adds a zero that Triton cannot analyse. LLVM removes it again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ...ir.analysis.structure import Structure
from ...ir.dtypes import DType
from ...ir.nodes import Block, Function, Op, Value
from ...ir.opcodes import COMPARISONS, CONTROL, Hint, Opcode
from ...ir.rewrite import Rewriter
from ..shared.context import Draft
from .mending import mended, never


class _Axis(NamedTuple):
    """What Triton may know along one axis: in each group, the values are consecutive, or else equal."""

    is_run: bool
    groups: Hashable
    """Says how the axis is cut into groups: two axes with the same one are cut alike."""


_WHOLE = "the whole axis"
_RUN, _CONSTANT, _NOTHING = _Axis(True, _WHOLE), _Axis(False, _WHOLE), _Axis(False, None)
_BREAKS_RUNS_SOUNDLY = COMPARISONS | {
    Opcode.MUL,
    Opcode.SHL,
    Opcode.SHR,
    Opcode.AND,
    Opcode.OR,
    Opcode.XOR,
    Opcode.NOT,
}
_FOLLOWED = _BREAKS_RUNS_SOUNDLY | {
    Opcode.ADD,
    Opcode.ADDPTR,
    Opcode.SUB,
    Opcode.NEG,
    Opcode.MIN,
    Opcode.MAX,
    Opcode.SELECT,
}


def break_runs(draft: Draft) -> Draft | None:
    runs = _Runs(draft.function)
    ops = {
        op
        for op in runs.structure.ops
        if any(value in runs.broken for value in (*op.results, *(a for r in op.regions for a in r.args)))
    }
    return mended(draft, ops, _Obscuring(runs.broken), "Triton is kept from assuming what this divides by")


class _Runs:
    def __init__(self, function: Function) -> None:
        self.structure = Structure(function)
        self.axes: dict[Value, list[_Axis]] = {}
        self.broken: defaultdict[Value, set[int]] = defaultdict(set)
        self.hinted = {
            op.operands[0] for op in self.structure.having(Opcode.HINT) if op.attrs["kind"] == Hint.CONTIGUOUS
        }
        self._visit(function.body)

    def _of(self, value: Value) -> list[_Axis]:
        return self.axes.get(value) or [_NOTHING] * value.type.rank

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if op.code in CONTROL:
                self._visit_regions(op)
                continue
            for result in (result for result in op.results if result.shape):
                if result in self.hinted:
                    axes = [_Axis(True, (op, axis)) for axis in range(result.type.rank)]
                elif result.type.is_pointer or not result.dtype.is_float:
                    axes = self._follow(op, result.type.rank)
                else:
                    axes = [_NOTHING] * result.type.rank
                self.axes[result] = [
                    axis if n > 1 else _CONSTANT for axis, n in zip(axes, result.shape, strict=True)
                ]

    def _visit_regions(self, op: Op) -> None:
        merged = [
            value
            for value in (*(arg for region in op.regions for arg in region.args), *op.results)
            if value.shape
        ]
        self._merge(merged)
        for region in op.regions:
            self._visit(region)
        while self._merge(merged) and op.code is not Opcode.IF:
            for region in op.regions:
                self._visit(region)

    def _merge(self, values: list[Value]) -> bool:
        """Joins what flows into each value so far, and tells whether that changed anything."""
        changed = False
        for value in values:
            flows = [self.axes[v] for v in (value, *self.structure.sources(value)) if v in self.axes]
            joined = [self._same(value, axis, each) for axis, each in enumerate(zip(*flows, strict=True))]
            if joined and joined != self.axes.get(value):
                self.axes[value], changed = joined, True
        return changed

    def _same(self, value: Value, axis: int, alternatives: Sequence[_Axis]) -> _Axis:
        return alternatives[0] if len(set(alternatives)) == 1 else self._break(value, axis, alternatives)

    def _break(self, value: Value, axis: int, inputs: Sequence[_Axis]) -> _Axis:
        if any(each.is_run for each in inputs):
            self.broken[value].add(axis)
        return _NOTHING

    def _follow(self, op: Op, rank: int) -> list[_Axis]:
        operands = [self._of(operand) for operand in op.operands]
        match op.code:
            case Opcode.ARANGE:
                return [_RUN]
            case Opcode.BROADCAST:
                return operands[0] or [_CONSTANT] * rank
            case Opcode.EXPAND_DIMS:
                return [*operands[0][: op.attrs["axis"]], _CONSTANT, *operands[0][op.attrs["axis"] :]]
            case Opcode.TRANSPOSE:
                return [operands[0][axis] for axis in op.attrs["order"]]
            case Opcode.RESHAPE if any(axis.is_run for axis in operands[0]):
                return [_Axis(True, (op, axis)) for axis in range(rank)]
            case Opcode.CAST | Opcode.BITCAST | Opcode.ADDRESS if op.result.dtype is not DType.BOOL:
                return operands[0]
        # The backend divides signed tiles by their magnitudes, of which Triton knows nothing.
        if op.code in _FOLLOWED or (op.code in (Opcode.DIV, Opcode.REM) and not op.result.dtype.is_signed):
            return [
                self._elementwise(op, axis, each) for axis, each in enumerate(zip(*operands, strict=True))
            ]
        return [_NOTHING] * rank

    def _elementwise(self, op: Op, axis: int, inputs: Sequence[_Axis]) -> _Axis:
        runs, varying = [each for each in inputs if each.is_run], set(inputs) - {_CONSTANT}
        if not runs:
            return _NOTHING if len(varying) > 1 else next(iter(varying), _CONSTANT)
        if op.code in (Opcode.DIV, Opcode.REM) and tuple(inputs) == (_RUN, _CONSTANT):
            return _Axis(op.code is Opcode.REM, tuple(op.operands))
        if op.code in _BREAKS_RUNS_SOUNDLY or op.code is Opcode.DIV:
            return _NOTHING
        run = runs[0]
        shifts = op.code in (Opcode.ADD, Opcode.ADDPTR) or (op.code is Opcode.SUB and inputs[0].is_run)
        if shifts and len(runs) == 1 and varying <= {run, _Axis(False, run.groups)}:
            return run
        if op.code is Opcode.SELECT and tuple(inputs) == (_CONSTANT, run, run):
            return run
        return self._break(op.result, axis, inputs)


class _Obscuring(Rewriter):
    def __init__(self, broken: dict[Value, set[int]]) -> None:
        super().__init__()
        self.broken = broken

    def _obscured(self, old: Value, new: Value) -> Value:
        b = self.b
        for axis in sorted(self.broken.get(old, ())):
            zero = b.cast(never(b), DType.I32)
            zeros = b.along(b.apply(Opcode.AND, b.arange(new.shape[axis]), zero), axis, new.type.rank)
            new = (
                b.apply(Opcode.ADDPTR, new, zeros)
                if new.type.is_pointer
                else b.add(new, b.cast(zeros, new.dtype))
            )
        return new

    def inline(self, block: Block, args: Sequence[Value] = ()) -> list[Value]:
        return super().inline(block, list(map(self._obscured, block.args, args)))

    def rewrite(self, op: Op) -> Sequence[Value]:
        return list(map(self._obscured, op.results, self.copy(op)))
