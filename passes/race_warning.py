"""Warns at compile time where one program may overwrite what another reads.

For example, if programs `(i, j)` all load `x[i, :]` and each stores to a part of it, they race. Programs are told
apart by the *parts* of their id: each grid axis, or the quotient and the remainder that the kernel splits it into.
Programs that differ only in a part that a load ignores load the same elements, which is a race if the kernel also
stores there. Where the source leaves that in doubt, there is no warning.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ..ir.analysis.dependence import Access, describe
from ..ir.analysis.indices import Indices
from ..ir.analysis.polynomial import Host, Polynomial, Unknown
from ..ir.analysis.structure import mask_of
from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic, Label
from ..ir.nodes import Function, Op, Value, descriptor_offsets, loop_body
from ..ir.opcodes import Opcode
from .canonical.count_loops import count_loops
from .shared.aliasing import programs_communicate
from .shared.context import Context, Draft
from .shared.facts import Facts

_EQUALITIES = (Opcode.EQ, Opcode.NE)
_COMPARISONS = (*_EQUALITIES, Opcode.LT, Opcode.LE, Opcode.GT, Opcode.GE)


def race_warnings(function: Function) -> list[Diagnostic]:
    """Warns of races, at most once for each argument. A derived kernel gets none, since its forward kernel does."""
    if function.derivation:
        return []
    draft = Draft(function, Context(Facts(lambda kind, condition: True)))
    draft = count_loops(draft) or draft
    indices = draft.indices
    if programs_communicate(draft):
        return []
    loads, stores = (
        [access for op in indices.having(*codes) if (access := describe(indices, op)).offset is not None]
        for codes in ((Opcode.LOAD, Opcode.DESCRIPTOR_LOAD), (Opcode.STORE, Opcode.DESCRIPTOR_STORE))
    )
    shared = {load.roots for load in loads} & {store.roots for store in stores}
    if not shared:
        return []
    parts = _IdParts(indices)
    loaded, stored = (
        [_footprint(parts, access) for access in accesses if access.roots in shared]
        for accesses in (loads, stores)
    )
    # Only accesses that start at the same offset can be a hazard.
    by_start: defaultdict[Hashable, list[_Footprint]] = defaultdict(list)
    for load in loaded:
        if not parts.axes <= load.chosen_by:
            by_start[load.access.roots, load.start].append(load)
    warnings: dict[Value, Diagnostic] = {}
    for store in stored:
        root = store.access.roots[0]
        for load in () if root in warnings else by_start[store.access.roots, store.start]:
            if reason := _hazard(parts, load, store):
                warnings[root] = _warning(load.access, store.access, reason, function.name)
                break
    return list(warnings.values())


class _IdParts:
    def __init__(self, indices: Indices) -> None:
        self.indices = indices
        self._parts: dict[Value, Hashable] = {
            op.result: op.attrs["axis"] for op in indices.having(Opcode.PROGRAM_ID)
        }
        self.axes = set(self._parts.values())
        self._splits: list[tuple[set[Hashable], set[Hashable]]] = []
        """For each division of an id, the parts that its dividend is made of, and its quotient and remainder."""
        remainders: dict[Hashable, list[Value]] = {}
        for op in indices.having(Opcode.REM, Opcode.SUB):
            key = tuple(map(indices.of, op.operands)) if op.code is Opcode.REM else indices.of(op.result)
            remainders.setdefault(key, []).append(op.result)
        for op in indices.having(Opcode.DIV):
            dividend, divisor = map(indices.of, op.operands)
            by_hand = dividend - indices.of(op.result) * divisor
            rests = remainders.get((dividend, divisor), []) + remainders.get(by_hand, [])
            if rests and (whole := self._search_behind(op.operands[0])):
                quotient, remainder = (dividend, "/", divisor), (dividend, "%", divisor)
                self._parts |= {op.result: quotient} | dict.fromkeys(rests, remainder)
                self._splits.append((whole, {quotient, remainder}))

        self._behind: defaultdict[Value, set[Hashable]] = defaultdict(set)
        for source, part in self._parts.items():
            for value in indices.downstream([source], lambda value: value not in self._parts):
                self._behind[value].add(part)
        tests = (op.result for op in indices.having(*_COMPARISONS))
        self.for_a_few = indices.downstream(test for test in tests if _singles_out(self, test))
        """The values that depend on a test which only a few programs may pass."""

    def _search_behind(self, value: Value) -> set[Hashable]:
        """The parts that the value is computed from, among those found so far."""
        reached = self.indices.upstream([value], lambda source: source not in self._parts)
        return {self._parts[source] for source in reached if source in self._parts}

    def behind(self, values: Iterable[Value]) -> set[Hashable]:
        """The parts that the values are computed from."""
        return {part for value in values for part in self._behind[value]}

    def implied_by(self, parts: set[Hashable]) -> set[Hashable]:
        """The parts that these determine.

        A number determines its quotient and remainder, and those two determine the number.
        """
        known = set(parts)
        while found := [w | h for w, h in self._splits if (w <= known) != (h <= known)]:
            known.update(*found)
        return known


class _Footprint(NamedTuple):
    access: Access
    chosen_by: set[Hashable]
    """The parts of the id that the access's address depends on."""
    masked_by: set[Hashable]
    start: Polynomial | None
    """The access's offset in the first program's first lane and iteration, if that can be told."""
    is_for_a_few: bool
    """Whether the access may be made by only one program."""


def _footprint(parts: _IdParts, access: Access) -> _Footprint:
    indices, op = parts.indices, access.op
    address = [op.operands[0], *(descriptor_offsets(op) if op.operands[0].type.is_descriptor else ())]
    masks = [mask] if (mask := mask_of(op)) else []
    return _Footprint(
        access,
        parts.implied_by(parts.behind(address)),
        parts.behind(masks),
        _start(parts, access),
        not parts.for_a_few.isdisjoint(masks + _controls(indices, op)),
    )


def _controls(indices: Indices, op: Op) -> list[Value]:
    return [outer.operands[0] for outer in indices.ancestors(op) if outer.code is Opcode.IF]


def _singles_out(parts: _IdParts, condition: Value) -> bool:
    """Whether the condition may pick one program, as `id == n` and `id < 1` do, and the usual `id < n` does not."""
    test = condition.made_by(*_COMPARISONS)
    if test is None or not parts.behind(test.operands):
        return False
    bounds = (parts.indices.of(operand).constant for operand in test.operands)
    return test.code in _EQUALITIES or any(bound in (0, 1) for bound in bounds)


def _start(parts: _IdParts, access: Access) -> Polynomial | None:
    assert access.offset is not None
    for value in (atom.value for atom in access.offset.atoms if isinstance(atom, Unknown)):
        loop = parts.indices.owner.get(value)
        counts = loop is not None and loop.code is Opcode.FOR and value is loop_body(loop).args[0]
        if not (loop and counts and loop.operands[0].constant == 0) and not parts.behind([value]):
            return None
    return access.offset.without(atom for atom in access.offset.atoms if not isinstance(atom, Host))


def _hazard(parts: _IdParts, load: _Footprint, store: _Footprint) -> str:
    if load.is_for_a_few or store.is_for_a_few:
        return ""
    if load.access.offset == store.access.offset:
        is_private = parts.axes <= parts.implied_by(store.chosen_by | store.masked_by)
        return "" if is_private else "several programs load and store the same elements"
    # One argument can hold an input and an output side by side, so the two must start together.
    if load.start is not None and not store.chosen_by <= load.chosen_by:
        return "each program loads across the parts that other programs store"
    return ""


def _warning(load: Access, store: Access, reason: str, kernel: str) -> Diagnostic:
    return Diagnostic(
        Code.PROGRAMS_RACE,
        f"programs may overwrite elements of `{store.roots[0].name}` that other programs read",
        store.op.span,
        "stored here",
        (Label(load.op.span, "loaded here"),) if load.op.span else (),
        (reason, "programs have no order among themselves, so the result can change from run to run"),
        "store to another buffer, or use an atomic",
        "warning",
        kernel,
    )
