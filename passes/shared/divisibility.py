"""Finds the facts that would make an index a multiple of a number, such as `n % 4 == 0` for `row * n`."""

from __future__ import annotations

from collections import defaultdict

from ...ir import expr
from ...ir.analysis.indices import Indices
from ...ir.analysis.polynomial import Host, Monomial, Polynomial, Unknown, factors
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.lists import extents_of
from ...ir.nodes import Value, loop_body
from ...ir.opcodes import CONTROL, Hint, Opcode
from ...ir.plans import ALIGNMENT
from ...ir.types import Kind

Choices = list[list[Expr]]
"""Lists of host values. At least one value in each list must be a multiple, so an empty list cannot be satisfied."""

_MAX_DEPTH = 12
_MAX_CHOICES = 64


def vector_length(dtype: DType) -> int:
    """How many elements one 16-byte access moves."""
    return ALIGNMENT // dtype.bytes


def is_multiple(index: Polynomial, multiple: int) -> Expr:
    if (known := index.on_host()) is not None:
        return expr.divides(multiple, known)
    multipliers: defaultdict[Monomial, dict[Monomial, int]] = defaultdict(dict)
    for monomial, factor in index.terms.items():
        if factor % multiple:
            on_host = frozenset(part for part in monomial if isinstance(part[0], Host))
            multipliers[monomial - on_host][on_host] = factor

    def divides(terms: dict[Monomial, int]) -> Expr:
        if len(terms) > 1 and (known := Polynomial(terms).on_host()) is not None:
            return expr.divides(multiple, known)  # The difference of two odd pitches may divide.
        return expr.all_of(
            *(expr.any_of(*(expr.divides(multiple, v) for v in _on_host(term))) for term in terms)
        )

    return expr.all_of(*map(divides, multipliers.values()))


def _on_host(monomial: Monomial) -> list[Expr]:
    return sorted((atom.value for atom in factors(monomial) if isinstance(atom, Host)), key=repr)


def size_of(indices: Indices, value: Value) -> Expr | None:
    """The integer as an expression that a guard can test, or None.

    That includes unsigned parameters, which polynomials leave unknown.
    """
    if not value.type.is_int:
        return None
    known = indices.host(value)
    return expr.arg(value.name) if known is None and indices.params_among([value]) else known


def dividend_of(indices: Indices, value: Value) -> Expr | None:
    """The expression that a guard tests to prove that a power of two divides the integer.

    For a list's item, it is the list's summary.
    """
    items = item.operands[0] if (item := value.made_by(Opcode.ITEM)) else value
    if items.type.kind is Kind.NUMBERS:
        has_summary = items.dtype.is_int and not items.name.endswith(extents_of(""))
        return expr.arg(items.name) if has_summary else None
    return size_of(indices, value)


class SeenByTriton:
    """Predicts which hints Triton needs to see that an index is a multiple. This is a heuristic, and proves nothing."""

    def __init__(self, indices: Indices, multiple: int) -> None:
        self.indices, self.multiple = indices, multiple
        self._found: dict[Value, Choices] = {}

    def choices(self, index: Polynomial, depth: int = 0) -> Choices:
        found: Choices = []
        for monomial, factor in index.terms.items():
            if factor % self.multiple:
                others = (self._behind(a.value, depth) for a in factors(monomial) if isinstance(a, Unknown))
                # A product needs only one of its factors. The order keeps the choice the same in every run.
                best: Choices = min(
                    others, key=lambda each: ([] in each, len(each), repr(each)), default=[[]]
                )
                found += [new for sizes in best if (new := sizes + _on_host(monomial)) not in found]
        return found

    def _behind(self, value: Value, depth: int) -> Choices:
        if value not in self._found:
            self._found[value] = []  # A value that a loop carries is a multiple if all that flows into it is.
            found = self._follow(value, depth + 1) if depth < _MAX_DEPTH else [[]]
            self._found[value] = found if len(found) <= _MAX_CHOICES else [[]]
        return self._found[value]

    def _follow(self, value: Value, depth: int) -> Choices:
        indices, op = self.indices, value.op or self.indices.owner.get(value)
        if any(
            user.code is Opcode.HINT
            and user.attrs["kind"] == Hint.MULTIPLE_OF
            and min(user.attrs["values"]) >= self.multiple
            for user in indices.users[value]
        ):
            return []
        if (size := dividend_of(indices, value)) is not None:
            return [[size]]
        if value.type.is_pointer and (cast := value.made_by(Opcode.BITCAST)):
            return self.choices(indices.of(cast.operands[0]), depth)
        if value.type.is_pointer and value.made_by(Opcode.ITEM):
            return []  # A member is aligned if its list is.
        if op is None or not value.type.is_int or (op.code is Opcode.FOR and value is loop_body(op).args[0]):
            return [[]]
        sources = indices.sources(value)
        if op.code is Opcode.SHL and (count := sources[1].constant) is not None:
            sources = sources[:1] if 2 ** (int(count) % value.dtype.bits) < self.multiple else []
        elif op.code is Opcode.SELECT:
            sources = sources[1:]
        elif op.code not in (Opcode.CAST, Opcode.MIN, Opcode.MAX, *CONTROL):
            return [[]]
        return [sizes for source in sources for sizes in self.choices(indices.of(source), depth)]
