"""The choices for a CPU product, such as its blocking and register tile, which are made before its steps are built."""

from __future__ import annotations

from typing import NamedTuple

from .....ir.formulas import Formula, Index, Load, Product, walk
from ....shared.cpu_product_costs import Blocks, Costs, Form, Limits, Registers, is_slight
from ...maps.layouts import streams
from .operands import Matrix
from .places import Line


class Pair(NamedTuple):
    product: Product
    left: Matrix
    right: Matrix

    def packs_left(self, form: Form) -> bool:
        left = self.left
        return not left.is_ready or not (form is Form.ACROSS or left.runs_along(left.depth.inner))


class Layout(NamedTuple):
    formula: Formula
    batch: tuple[Index, ...]
    rows: Line
    columns: Line
    pairs: tuple[Pair, ...]
    costs: Costs
    form: Form
    registers: Registers
    limits: Limits
    blocks: Blocks
    width: int
    """The columns in one value of the IR."""

    @property
    def writes_registers(self) -> bool:
        """Whether the epilogue is small enough to be repeated for each register of totals."""
        (write, *others), across = self.formula.writes, self.columns.inner
        if others or write.combine or len(self.pairs) > 1 or self.rows.outer or self.columns.outer:
            return False
        rest = set(self.formula.terms).difference(walk([self.pairs[0].product]))
        loads = [term for term in rest if isinstance(term, Load) and across in term.free]
        return streams(write, across) and all(streams(each, across) for each in loads) and is_slight(rest)
