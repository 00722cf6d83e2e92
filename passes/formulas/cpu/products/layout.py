"""All that is chosen for a product before its steps are built."""

from __future__ import annotations

from typing import NamedTuple

from .....ir.formulas import Formula, Index, Product
from ....shared.cpu_product_costs import Blocks, Costs, Form, Limits, Registers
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
