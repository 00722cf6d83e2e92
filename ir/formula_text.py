"""Formulas as text, for people to read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from . import expr
from .analysis.polynomial import Atom, Host, Polynomial, factors
from .formulas import (
    TRUE,
    Apply,
    Argument,
    Const,
    Formula,
    Index,
    Load,
    Opaque,
    Position,
    Product,
    Quotient,
    Reduce,
    Term,
    atom_rank,
)
from .opcodes import Combine, Opcode

_SIGNS = {
    Opcode.ADD: "+",
    Opcode.SUB: "-",
    Opcode.MUL: "*",
    Opcode.DIV: "/",
    Opcode.REM: "%",
    Opcode.AND: "&",
    Opcode.OR: "|",
    Opcode.LT: "<",
    Opcode.LE: "<=",
    Opcode.GT: ">",
    Opcode.GE: ">=",
    Opcode.EQ: "==",
    Opcode.NE: "!=",
}
_LONGEST_REPEATED = 24


def print_formulas(formulas: Sequence[Formula]) -> str:
    return "\n".join(map(_print_formula, formulas))


def _print_formula(formula: Formula) -> str:
    """A long term with several users gets a line of its own, with the summed indices that it depends on."""
    users = Counter(
        [*(part for term in formula.terms for part in term.parts), *(w.value for w in formula.writes)]
    )
    printer, lines = _Printer(), [f"for {_ranges(formula.box)}:" if formula.box else "once:"]
    for term in formula.terms:
        text = printer.texts[term] = printer.text_of(term)
        if users[term] > 1 and len(text) > _LONGEST_REPEATED:
            summed = ", ".join(sorted(index.name for index in term.free.difference(formula.box)))
            printer.texts[term] = name = f"${len(lines)}" + (f"({summed})" if summed else "")
            printer.named.add(term)
            lines.append(f"{name} = {text}")
    for write in formula.writes:
        sign = "" if write.combine is None else "+" if write.combine == Combine.ADD else write.combine
        lines.append(
            f"{write.pointer.name}[{printer.sum(write.offset)}] {sign}= {printer.texts[write.value]}"
        )
    return "\n    ".join(lines)


def _ranges(indices: Iterable[Index]) -> str:
    return ", ".join(f"{index.name} < {expr.show(index.extent)}" for index in indices)


class _Printer:
    def __init__(self) -> None:
        self.texts: dict[Term, str] = {}
        self.named: set[Term] = set()

    def text_of(self, term: Term) -> str:
        match term:
            case Const():
                return str(term.value).lower()
            case Argument():
                return term.param.name
            case Position():
                return self.sum(term.polynomial)
            case Quotient():
                return f"(({self.sum(term.dividend)}) / {expr.show(term.divisor, 6)})"
            case Load():
                offsets = [self.sum(term.offset)] * bool(term.offset or not term.indirect)
                text = f"{term.pointer.name}[{' + '.join([*offsets, *map(self.operand, term.indirect)])}]"
                if term.mask is TRUE:
                    return text
                return f"({text} if {self.texts[term.mask]} else {self.texts[term.fill]})"
            case Reduce():
                name: str = "sum" if term.kind == Combine.ADD else term.kind
                return f"{name}({_ranges(term.over)}: {self.texts[term.body]})"
            case Product():
                sides = f"{self.operand(term.left)} * {self.operand(term.right)}"
                return f"dot_{term.precision}({_ranges(term.over)}: {sides})"
        assert isinstance(term, Apply)
        if term.code in _SIGNS:
            return f" {_SIGNS[term.code]} ".join(map(self.operand, term.operands))
        name = {Opcode.CAST: term.dtype, Opcode.BITCAST: f"{term.dtype}_of_bits"}.get(term.code, term.code)
        return f"{name}({', '.join(self.texts[operand] for operand in term.operands)})"

    def operand(self, term: Term) -> str:
        text = self.texts[term]
        is_open = (isinstance(term, Apply) and term.code in _SIGNS) or (
            isinstance(term, Position) and not text.isidentifier()
        )
        return f"({text})" if is_open and term not in self.named else text

    def sum(self, polynomial: Polynomial) -> str:
        addends = []
        for monomial, factor in polynomial.terms.items():
            names = [self._atom(atom) for atom in sorted(factors(monomial), key=atom_rank)]
            names += [str(abs(factor))] * (abs(factor) != 1 or not names)
            addends.append(("- " if factor < 0 else "+ ") + "*".join(names))
        return " ".join(addends).removeprefix("+ ") or "0"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Host):
            return expr.show(atom.value, 6)
        if isinstance(atom, Opaque):
            return self.operand(atom.term)
        assert isinstance(atom, Index)
        return atom.name
