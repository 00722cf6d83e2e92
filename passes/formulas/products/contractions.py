"""Reads a formula as batched matrix products: which of its indices are rows (M), columns (N) and depth (K)."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ....ir import expr
from ....ir.analysis.polynomial import Polynomial
from ....ir.expr import Expr
from ....ir.formulas import Apply, Formula, Index, Load, Product, Reduce, Term, indices_of, walk
from ...shared.context import Declined


class Axis(NamedTuple):
    """One side of a matrix. Each part lists its slowest index first."""

    inner: tuple[Index, ...]
    """The indices that are flattened along a tile's lanes."""
    outer: tuple[Index, ...] = ()
    """The indices that have a single value within a tile."""

    @property
    def length(self) -> Expr:
        return points_in(self.inner)

    @property
    def extent(self) -> Expr:
        return points_in(self.outer + self.inner)

    def tiles(self, size: int) -> Expr:
        return expr.mul(points_in(self.outer), expr.cdiv(self.length, size))


class Operand(NamedTuple):
    """One operand of a product.

    A copy in scratch memory has its own inner indices, in the positions of those that they replace.
    """

    term: Term
    side: Axis
    depth: Axis


class Sum(NamedTuple):
    product: Product
    left: Operand
    right: Operand


@dataclass(frozen=True)
class Contraction:
    formula: Formula
    batch: tuple[Index, ...]
    rows: Axis
    columns: Axis
    loops: dict[Axis, tuple[Sum, ...]]
    """The sums, grouped by their depth axis. Each group is one loop."""

    @property
    def sums(self) -> list[Sum]:
        return [each for sums in self.loops.values() for each in sums]

    @property
    def operands(self) -> list[Operand]:
        return [operand for each in self.sums for operand in (each.left, each.right)]

    @property
    def is_symmetric(self) -> bool:
        return all(each.left == each.right for each in self.sums)

    def in_a_step(self, size: int) -> int:
        """How many elements along the depth make `size` bytes of the widest operand."""
        return size // max(each.left.term.dtype.bytes for each in self.sums)

    def with_sums(self, change: Callable[[Sum], Sum]) -> Contraction:
        return replace(self, loops={depth: tuple(map(change, sums)) for depth, sums in self.loops.items()})

    def transposed(self) -> Contraction:
        swapped = self.with_sums(lambda each: Sum(each.product, each.right, each.left))
        return replace(swapped, rows=self.columns, columns=self.rows)


def points_in(indices: Iterable[Index]) -> Expr:
    return expr.mul(*(index.extent for index in indices))


def has_unit_stride(offset: Polynomial, index: Index) -> bool:
    return offset.coefficient(index).constant == 1


def loads_in(*terms: Term) -> list[Load]:
    return [term for term in walk(terms) if isinstance(term, Load)]


def is_unpacked(operand: Operand) -> bool:
    """Whether the operand unpacks several elements along the depth from each that it loads, as 4-bit weights do."""
    followed = {index for load in loads_in(operand.term) for index in load.free}
    depth = operand.term.free.intersection(operand.depth.outer + operand.depth.inner)
    return bool(depth & followed and depth - followed)


def contraction_of(
    formula: Formula, fills_a_side: Callable[[Index], bool], fills_a_step: Callable[[Index], bool]
) -> Contraction:
    """Classifies the formula's indices.

    If an axis has several, one that is long enough gets the tile's lanes to itself.
    """
    products = [term for term in formula.terms if isinstance(term, Product)]
    operands = [operand for product in products for operand in product.parts]
    if any(isinstance(term, Reduce) for term in formula.terms):
        raise Declined("it has a reduction beside its product")
    if any(isinstance(term, Product) for term in walk(operands)):
        raise Declined("one product is an operand of another")
    if any(indices_of(write.offset) != set(formula.box) for write in formula.writes):
        raise Declined("a write does not follow every index")

    box = _by_stride(formula.box, [write.offset for write in formula.writes])
    left, right = (operand.free for operand in products[0].parts)
    rows, columns = ([index for index in box if index in own] for own in (left - right, right - left))
    if not rows or not columns:
        raise Declined("its product is not of two matrices")
    batch = tuple(index for index in box if index not in (*rows, *columns))
    sides = _axis(rows, rows[-1:], fills_a_side), _axis(columns, columns[-1:], fills_a_side)

    loops: dict[Axis, tuple[Sum, ...]] = {}
    for product in products:
        first, second = product.parts
        if first.free.intersection(columns) or second.free.intersection(rows):
            first, second = second, first
        if first.free.intersection(columns) or second.free.intersection(rows):
            raise Declined("its products do not have the same rows and columns")
        over = _by_stride(product.over, [load.offset for load in loads_in(second, first)])
        depth = _axis(over, over[::-1], fills_a_step)
        pair = [Operand(first, sides[0], depth), Operand(second, sides[1], depth)]
        if len(rows) == len(columns) == 1 and _mirrors(first, second, rows[0], columns[0]):
            pair[1] = pair[0]
        loops[depth] = (*loops.get(depth, ()), Sum(product, *pair))
    return Contraction(formula, batch, *sides, loops)


def _by_stride(indices: Sequence[Index], offsets: Sequence[Polynomial]) -> list[Index]:
    """The indices, largest stride first, guessing that a product of more sizes is larger."""

    def length(index: Index) -> tuple[int, int]:
        terms = (term for offset in offsets for term in offset.coefficient(index).terms.items())
        return min(((len(monomial), abs(factor)) for monomial, factor in terms), default=(len(indices), 0))

    return sorted(indices, key=length, reverse=True)


def _axis(indices: Sequence[Index], candidates: Sequence[Index], is_long: Callable[[Index], bool]) -> Axis:
    chosen = next(filter(is_long, candidates), None) if len(indices) > 1 else None
    if chosen is None:
        return Axis(tuple(indices))
    return Axis((chosen,), tuple(index for index in indices if index != chosen))


def _mirrors(left: Term, right: Term, row: Index, column: Index) -> bool:
    """Whether the right operand is the left one, with the column in place of the row."""

    def is_image(a: Term, b: Term) -> bool:
        if row not in a.free:
            return a is b
        if isinstance(a, Load) and isinstance(b, Load):
            moved = a.offset.renamed(lambda atom: column if atom == row else atom)
            is_alike = (a.pointer, a.mask, a.fill, a.indirect) == (b.pointer, b.mask, b.fill, b.indirect)
            return is_alike and moved == b.offset and not any(row in part.free for part in a.parts)
        if isinstance(a, Apply) and isinstance(b, Apply):
            is_alike = (a.dtype, a.code, a.attrs) == (b.dtype, b.code, b.attrs)
            return is_alike and all(images.get(x) is y for x, y in zip(a.operands, b.operands, strict=True))
        return False

    images: dict[Term, Term | None] = {}
    others = list(walk([right]))
    for term in walk([left]):
        images[term] = next((other for other in others if is_image(term, other)), None)
    return row.extent == column.extent and images[left] is right
