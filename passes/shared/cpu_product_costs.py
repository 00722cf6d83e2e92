"""The part of the cost model for matrix products on a CPU, fitted on Zen 3: register blocks, cache blocks and programs.

Cache blocks are launch expressions, so that sizes need no variants of their own. None depends on the number of threads.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ...ir import expr
from ...ir.expr import Expr, at_most, cdiv, mul
from ...ir.formulas import Apply, Load, Term
from ...ir.opcodes import DIVISIONS, FLOAT_FUNCTIONS, Opcode
from ...ir.processors import Processor
from .context import Context
from .facts import Fact

SHUFFLE_BYTES = 16
"""A shuffle is cheapest if it stays within such parts of a vector."""
STREAMS = 8
"""The rows that are read side by side. Where they lie a multiple of 4 KB apart, no more fit the L1 cache."""
ADDED_COLUMNS = 256
"""How many columns of one row a program takes, when it adds up the pieces of a sum."""


class Form(Enum):
    """How the right operand, whose side is the columns, gets to the registers."""

    PACKED = auto()
    """A block of it is packed, and reused for many rows."""
    ACROSS = auto()
    """There are few rows, so it is read in place, in vectors along its columns."""
    ALONG = auto()
    """It is read in place, in vectors along the depth. Each total is then a vector, whose lanes are added last."""


class Registers(NamedTuple):
    """The register tile: the totals that the innermost loop holds."""

    rows: int
    columns: int
    vector: int
    """The elements in one register."""


class Sizes(NamedTuple):
    items: Expr
    rows: Expr
    columns: Expr
    depth: Expr


class Blocks(NamedTuple):
    """The block of the result that one program takes."""

    rows: Expr
    columns: Expr


class Limits(NamedTuple):
    """Upper bounds on the blocks of any launch, which size a program's private memory."""

    rows: int
    columns: int
    depth: int
    """The depth of a block that is summed in registers. Sums of i8 are exact in f32 up to 1,024 addends in a lane."""
    waiting_columns: int
    """The columns of a block whose totals wait in memory for more of the depth, or for another product."""
    band: int
    """The rows of the left operand that are packed at a time."""
    packed: int
    """The elements of the right operand's block."""
    least_columns: int
    """The fewest columns in a block. A narrower one would read the left operand too often."""


_Depths = Sequence[tuple[Expr, Expr]]
"""For each sum, its length and the length of the index that a vector could run along."""

_FEW_ROWS, _FEW_COLUMNS = 24, 4
"""What counts as few.

`_FEW_COLUMNS` is for a product whose large operand would have to be packed if the sides were swapped.
"""
_LONG_DEPTH = 48
"""From this depth, vectorising along the sum repays adding up the lanes."""
_ALONG_DEPTH = 4096
"""The depth of a block in `Form.ALONG`.

It is a quarter of this if a panel must stay in the L1 cache for further rows.
"""
_LONG_INDEX = 8
_TINY_SIDE, _TINY_LONGEST = 8, 64
_FEW_OPS, _SLOW_OPS = 6, FLOAT_FUNCTIONS | DIVISIONS | {Opcode.POW}
_PROGRAMS, _FEW_PROGRAMS = 64, 16
"""A product gets `_PROGRAMS` programs if that costs next to nothing, and `_FEW_PROGRAMS` if it costs a few percent."""
_LEAST_ROWS, _MOST_ROWS, _BAND_ROWS = 128, 528, 96
"""Packing the right operand costs as much as multiplying about 8 rows by it."""
_MOST_COLUMNS = 1024
_PANEL_BYTES = 4096
"""The depth of a block of the right operand, in bytes.

The block then takes 256 KB, or twice that with AVX-512 and its larger L2.
"""
_SHORT_SUM_ELEMENTS = 8192
"""A shorter sum gets wider blocks, whose rows are written in long runs."""
_PROGRAM_ELEMENTS = 2**16
"""How many elements a program reads of the right operand, when there are few rows."""
_STREAMED_ELEMENTS = 2048
"""More than `STREAMS` rows are read at a time if they are short."""
_PIECE_DEPTH, _SHORT_PIECE_DEPTH, _PIECE_DEPTH_A_ROW = 1024, 96, 32

# For `eager`, which tests use, sizes shrink so that a small product has several of each kind of block.
_MINIATURE_SIDE, _MINIATURE_DEPTH = 4, 16


class Costs(NamedTuple):
    context: Context
    processor: Processor
    element_bytes: int
    """The size of the dtype in which the product is computed."""

    @property
    def vector(self) -> int:
        return self.processor.vector_bytes // self.element_bytes

    def _side(self, size: int) -> int:
        return size // _MINIATURE_SIDE if self.context.options.eager else size

    def _depth(self, size: int) -> int:
        return size // _MINIATURE_DEPTH if self.context.options.eager else size

    def _asks(self, *conditions: Expr) -> bool:
        return self.context.assume(Fact.TILING, *conditions)

    def has_few_rows(self, form: Form, rows: Expr, columns: Expr, depths: _Depths) -> bool:
        return self._suits(form, depths, at_most(rows, self._side(_FEW_ROWS)), at_most(rows, columns))

    def has_few_columns(self, form: Form, rows: Expr, columns: Expr, depths: _Depths) -> bool:
        """Whether the columns are so few that they should swap with the rows, for that form.

        Otherwise they are vectorised.
        """
        most_of_a_panel = 3 * self.registers(Form.PACKED, 0).columns // 4
        most = {Form.PACKED: _FEW_COLUMNS, Form.ALONG: most_of_a_panel, Form.ACROSS: _FEW_ROWS}[form]
        is_few = at_most(columns, min(most, self._side(_FEW_ROWS)))
        return self._suits(form, depths, is_few, at_most(columns, rows))

    def _suits(self, form: Form, depths: _Depths, *conditions: Expr) -> bool:
        for length, stretch in depths if form is Form.ALONG else ():
            conditions += at_most(self._side(_LONG_DEPTH), length), at_most(_LONG_INDEX, stretch)
        return self._asks(*conditions)

    def registers(self, form: Form, rows: Expr) -> Registers:
        """The register tile. Totals take up to three quarters of the registers, and leave the rest for the operands."""
        vector, totals = self.vector, 3 * self.processor.registers // 4
        if form is Form.PACKED:
            return Registers(6, totals // 6 * vector, vector)
        heights = (1,) if self.context.is_thrifty else (1, 2)
        height = next((each for each in heights if self._asks(at_most(rows, each))), 4)
        count = min(totals // height, 4)
        return Registers(height, count if form is Form.ALONG else count // 2 * 2 * vector, vector)

    def copies(self, form: Form) -> int:
        """How often to unroll the innermost loop.

        With 16 registers the loop's overhead shows, on a core that runs two threads.
        """
        return 2 if form is Form.PACKED and self.processor.registers <= 16 else 1

    def limits(self, form: Form, registers: Registers, packs_left: bool, products: int) -> Limits:
        side, (height, panel, vector) = self._side, registers
        if form is not Form.PACKED:
            rows = height if height < 4 else -(-side(_FEW_ROWS) // height) * height
            columns = side(_MOST_COLUMNS if form is Form.ALONG else {1: 4096, 2: 2048}.get(height, 512))
            return Limits(
                rows, columns, self._depth(_ALONG_DEPTH if form is Form.ALONG else 256), columns, rows, 0, 0
            )
        # Packing the left operand costs more than reading it, so blocks should then be wider, and therefore less
        # deep.
        depth, least = self._depth(_PANEL_BYTES // self.element_bytes), max(64, 2 * panel)
        depth, least = (max(depth // 4, vector), 4 * least) if packs_left else (depth, least)
        least, most = max(side(least), panel), side(_MOST_COLUMNS)
        band, packed = side(_BAND_ROWS if packs_left else _MOST_ROWS), least * (depth + vector)
        return Limits(side(_MOST_ROWS), most, depth, least if products == 1 else most, band, packed, least)

    def depth_block(self, form: Form, limits: Limits, blocks: Blocks, depth: Expr) -> Expr:
        most: Expr = limits.depth
        if form is Form.ACROSS:
            return _least(_most(_over(self._depth(_STREAMED_ELEMENTS), blocks.columns), STREAMS), most)
        if form is Form.ALONG:
            most = expr.apply("if", at_most(blocks.rows, 4), most, limits.depth // 4)
        return _part(depth, cdiv(depth, most), self.vector)

    def blocks(self, form: Form, registers: Registers, limits: Limits, sizes: Sizes, granule: int) -> Blocks:
        """The block that a program takes. Its columns are a multiple of `granule`."""
        items, rows, columns, depth = sizes
        if form is not Form.PACKED:
            is_along = form is Form.ALONG
            most = (
                _least(_over(self._program_elements, depth), limits.columns) if is_along else limits.columns
            )
            return Blocks(_least(rows, limits.rows), _evenly(columns, most, granule))
        deep, bands = _least(depth, limits.depth), cdiv(rows, limits.rows)
        widest = _least(_over(limits.packed, expr.add(deep, self.vector)), limits.columns)
        narrowest = _most(_over(self._depth(_SHORT_SUM_ELEMENTS), deep), limits.least_columns)
        width = _evenly(
            columns, _least(_most(_over(mul(items, bands, columns), _PROGRAMS), narrowest), widest), granule
        )
        wanted = cdiv(_FEW_PROGRAMS, mul(items, cdiv(columns, width)))
        parts = _most(_least(wanted, _over(rows, self._side(_LEAST_ROWS))), bands)
        return Blocks(_part(rows, parts, registers.rows), width)

    @property
    def _program_elements(self) -> int:
        return self._side(self._depth(_PROGRAM_ELEMENTS))

    def share(self, form: Form, limits: Limits, sizes: Sizes) -> Expr | None:
        """How much of the depth a program sums, if there are too few programs without splitting it."""
        items, rows, columns, depth = sizes
        least: Expr
        if form is Form.PACKED:
            down, least = _most(_over(rows, self._side(_LEAST_ROWS)), 1), self._depth(_PIECE_DEPTH)
            programs = mul(items, down, cdiv(columns, limits.least_columns))
        else:
            width = _FEW_ROWS if form is Form.ALONG else limits.columns
            programs = mul(items, cdiv(columns, width))
            least = _most(mul(rows, self._side(_PIECE_DEPTH_A_ROW)), self._side(_SHORT_PIECE_DEPTH))
            least = _most(_over(self._program_elements, _least(columns, width)), least)
        if not self._asks(at_most(programs, _FEW_PROGRAMS // 2), at_most(mul(least, 4), depth)):
            return None
        pieces = _least(_over(_PROGRAMS, programs), _over(depth, least))
        return _part(depth, _most(mul(_over(pieces, 4), 4), 1), self.vector)


def is_worth_tiling(rows: Expr, columns: Expr, depth: Expr, is_window: bool) -> Expr:
    """The condition that a sum of products with no `dot` is worth a GEMM.

    A convolution's windows cost more to pack than a matrix does.
    """
    side, length = (16, 48) if is_window else (2, 4)
    return expr.all_of(at_most(side, rows), at_most(side, columns), at_most(length, depth))


def is_tiny(*sides: Expr) -> bool:
    """Whether a product's rows, columns and depths are constants too small to repay setting up a GEMM."""
    constants = sorted(side for side in sides if isinstance(side, int))
    return len(constants) == len(sides) and constants[1] <= _TINY_SIDE and constants[-1] <= _TINY_LONGEST


def is_slight(terms: Collection[Term]) -> bool:
    """Whether the terms take few instructions and few registers."""
    codes = [term.code for term in terms if isinstance(term, Apply)]
    is_plain = all(term.is_plain for term in terms if isinstance(term, Load))
    return is_plain and len(codes) <= _FEW_OPS and not _SLOW_OPS.intersection(codes)


def fills_lanes(context: Context, extent: Expr) -> bool:
    """Whether an index that shares an axis with others is long enough to be vectorised by itself."""
    return context.assume(Fact.PROFIT, at_most(_LONG_INDEX, extent))


def _least(a: Expr, b: Expr) -> Expr:
    return expr.apply("min", a, b)


def _most(a: Expr, b: Expr) -> Expr:
    return expr.apply("max", a, b)


def _over(a: Expr, b: Expr) -> Expr:
    return expr.apply("/", a, b)


def _part(length: Expr, parts: Expr, granule: int) -> Expr:
    return mul(cdiv(length, mul(parts, granule)), granule)


def _evenly(length: Expr, most: Expr, granule: int) -> Expr:
    """The size of even parts of `length`, which two cores can share.

    It is a multiple of the granule, and at most `most` unless it is one granule.
    """
    parts = cdiv(cdiv(length, granule), _most(_over(most, granule), 1))
    return _part(length, _least(mul(cdiv(parts, 2), 2), mul(parts, parts)), granule)
