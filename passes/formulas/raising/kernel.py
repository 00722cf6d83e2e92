"""Raises a whole kernel, and asks for the facts that its formulas rest on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....ir import expr
from ....ir.analysis.polynomial import Polynomial
from ....ir.expr import Expr
from ....ir.formulas import (
    FALSE,
    TRUE,
    Apply,
    Argument,
    Formula,
    Index,
    Load,
    Product,
    Reduce,
    Term,
    Write,
    indices_of,
    walk,
)
from ....ir.nodes import Op
from ....ir.opcodes import CONTROL, Combine, Opcode
from ....ir.rewrite import has_effect
from ...shared.aliasing import buffers_apart, programs_communicate
from ...shared.context import Declined, Draft
from ...shared.facts import Fact
from .algebra import Algebra, Below, Sum, conjuncts
from .boxes import Scope, SumScope
from .finishing import Finisher, Naming, split_offsets
from .ranges import ONE, ZERO, Ranges, is_host, on_host, ratio
from .reading import Effect, Reader

_MOST_OPS, _MOST_WRITES, _MOST_REGIONS = 800, 12, 16
"""Raising takes more than linear time, and a longer kernel is seldom a few formulas."""
_WRITES = (Opcode.STORE, Opcode.DESCRIPTOR_STORE, Opcode.ATOMIC)
_IGNORED = (Opcode.HINT, Opcode.ASSUME)


class _Raised(NamedTuple):
    effect: Effect
    box: tuple[Index, ...]
    write: Write


def raise_kernel(draft: Draft) -> list[Formula]:
    """Raises Declined, so it belongs in an attempt."""
    algebra = Algebra()
    reader, params = Reader(draft.indices, algebra), draft.function.params
    finisher = Finisher(algebra, params, Naming(param.name for param in params))
    effects = _joined(algebra, [reader.effect(op) for op in _writes_of(draft)])
    raised = [each for effect in effects if (each := _raise_effect(draft, reader, finisher, effect))]
    if not raised:
        raise Declined("it writes nothing")
    groups: dict[frozenset[Index], list[_Raised]] = {}
    for each in raised:
        groups.setdefault(frozenset(each.box), []).append(each)
    apart = list(_buffers_apart(draft, reader, list(groups.values())))
    if 0 in apart:
        raise Declined("it may read or write an element that another point writes")
    if not draft.context.assume(Fact.INCIDENTAL, *algebra.ranges.doubtful):
        raise Declined("its mask may not be a box, or it may write an element more than once")
    if not draft.context.assume(Fact.RANGE, *algebra.ranges.conditions()):
        raise Declined("its grid, loops and masks may not cover a box once, or its indices may overflow")
    if not draft.context.assume(Fact.APART, *apart):
        raise Declined("its buffers may overlap")
    return [
        Formula(group[0].box, tuple(each.write for each in group), algebra.spans) for group in groups.values()
    ]


def _writes_of(draft: Draft) -> list[Op]:
    effects = [op for op in draft.indices.ops if has_effect(op) and op.code not in _IGNORED]
    regions = draft.indices.having(*CONTROL)
    if len(draft.indices.ops) > _MOST_OPS or len(effects) > _MOST_WRITES or len(regions) > _MOST_REGIONS:
        raise Declined("it is too long")
    if programs_communicate(draft):
        raise Declined("programs synchronise with one another")
    for op in effects:
        if op.code not in _WRITES or op.attrs.get("kind") == Combine.XCHG:
            raise Declined(f"it uses `{op.attrs.get('kind', op.code)}`", op)
    return effects


def _joined(algebra: Algebra, effects: list[Effect]) -> list[Effect]:
    """Two stores to one place, of which a condition picks one, are a store of a selected value."""
    for (first, a), (second, b) in itertools.combinations(enumerate(effects), 2):
        if (a.place, a.variables) != (b.place, b.variables) or Opcode.ATOMIC in (a.op.code, b.op.code):
            continue
        common = [each for each in conjuncts(a.given) if each in conjuncts(b.given)]
        ours, theirs = (algebra.both(*(c for c in conjuncts(x.given) if c not in common)) for x in (a, b))
        if algebra.negation(ours) is theirs or algebra.negation(theirs) is ours:
            one = a._replace(given=algebra.both(*common), value=algebra.select(ours, a.value, b.value))
            return _joined(
                algebra, [one if i == first else each for i, each in enumerate(effects) if i != second]
            )
    return effects


def _raise_effect(draft: Draft, reader: Reader, finisher: Finisher, effect: Effect) -> _Raised | None:
    """None for one that this launch never makes."""
    algebra, op, kind = reader.algebra, effect.op, effect.op.attrs.get("kind")
    for condition in conjuncts(effect.given):
        truth = _on_host(algebra.ranges, condition)
        if truth is not None and draft.context.assume(Fact.INCIDENTAL, expr.negation(truth)):
            return None
    scope = Scope(algebra, effect.variables, effect.given, [effect.value, effect.place])
    try:
        scope.settle()
        if scope.given is FALSE:
            return None
        if kind:
            _gather_addends(scope, kind)
        scope.terms = _with_settled_sums(draft, algebra, scope.terms)
        scope.settle()
        _demand_true(scope)
        _drop_repeats(scope)
        value, place = scope.terms
        offset, others = split_offsets(algebra, place)
        if others:
            raise Declined("where it writes does not follow from the launch")
        box = _demand_one_to_one(algebra.ranges, offset, scope.variables)
        names = finisher.named(box, scope.terms, {})
        (pointer,) = draft.indices.roots(op.operands[0])
        write = Write(pointer, finisher.polynomial(offset, names), finisher.term(value, names), kind, op.span)
    except Declined as declined:
        raise Declined(str(declined), declined.op or op) from None
    return _Raised(effect, tuple(names[variable] for variable in box), write)


def _on_host(ranges: Ranges, condition: Term) -> Expr | None:
    """Of a condition that is the same for the whole launch."""
    match condition:
        case Below() if is_host(condition.polynomial):
            return expr.apply("<", on_host(condition.polynomial), 0)
        case Argument():
            return expr.apply("!=", expr.arg(condition.param.name), 0)
        case Apply(code=Opcode.AND | Opcode.OR | Opcode.NOT):
            parts = [known for part in condition.operands if (known := _on_host(ranges, part)) is not None]
            return expr.apply(str(condition.code), *parts) if len(parts) == len(condition.operands) else None
    return None


def _gather_addends(scope: Scope, kind: Combine) -> None:
    """Points that add to one element become a sum."""
    algebra, placing = scope.algebra, scope.terms[1].free
    summed = [variable for variable in scope.variables if variable not in placing]
    inner = [each for each in conjuncts(scope.given) if not each.free.isdisjoint(summed)]
    if any(not each.free.issubset(summed) for each in inner):
        raise Declined("its mask is not a box")
    scope.terms[0] = algebra.total(kind, summed, algebra.both(*inner), scope.terms[0])
    scope.given = algebra.both(*(each for each in conjuncts(scope.given) if each not in inner))
    scope.variables = [variable for variable in scope.variables if variable in placing]


def _with_settled_sums(draft: Draft, algebra: Algebra, terms: Sequence[Term]) -> list[Term]:
    def settled(term: Term) -> Term:
        return SumScope(algebra, term).settled() if isinstance(term, Sum) else term

    # Twice, since what a sum's padding came to may be a sum itself.
    for _ in range(2):
        terms = algebra.rewritten(terms, after=settled)
    sides = [side for each in walk(terms) if isinstance(each, Sum) and each.precision for side in each.bodies]
    masks = [each for load in walk(sides) if isinstance(load, Load) for each in conjuncts(load.mask)]
    # A descriptor of a whole batch bounds an operand by more than its own index, but is seldom reached.
    idle = [
        mask
        for mask in dict.fromkeys(masks)
        if isinstance(mask, Below)
        and (bounds := algebra.ranges.bounds(mask.polynomial))
        and draft.context.assume(Fact.INCIDENTAL, expr.apply("<", on_host(bounds[1]), 0))
    ]
    return algebra.rewritten(terms, known=dict.fromkeys(idle, TRUE))


def _demand_true(scope: Scope) -> None:
    """What is left of a write's mask must hold all over its box."""
    ranges = scope.ranges
    for condition in conjuncts(scope.given):
        if isinstance(condition, Below) and (bounds := ranges.bounds(condition.polynomial)):
            ranges.doubtful.append(expr.apply("<", on_host(bounds[1]), 0))
        elif (truth := _on_host(ranges, condition)) is not None:
            ranges.demand(truth)
        else:
            raise Declined("its mask is not a box")


def _drop_repeats(scope: Scope) -> None:
    """A digit of the program id that the address lacks may be one that the grid never reaches."""
    for variable in [each for each in scope.variables if each not in scope.terms[1].free]:
        if all(leaf[0] != "grid" for leaf in expr.leaves_of(variable.extent)):
            raise Declined("it writes an element more than once")
        scope.ranges.doubtful.append(expr.equal(variable.extent, 1))
        scope.drop(variable)


def _demand_one_to_one(ranges: Ranges, offset: Polynomial, variables: Sequence[Index]) -> list[Index]:
    """Each stride must exceed all that the lesser ones span. Gives the variables, likeliest largest stride first."""
    strides = {variable: offset.coefficient(variable) for variable in variables}
    if not is_host(offset.without(variables)) or not all(map(is_host, strides.values())):
        raise Declined("it does not write a strided view")
    strides = {
        v: ZERO - stride if max(stride.terms.values()) < 0 else stride for v, stride in strides.items()
    }

    def size(variable: Index) -> tuple[int, int]:
        return max((sum(power for _, power in m), factor) for m, factor in strides[variable].terms.items())

    def needs(order: Sequence[Index]) -> Iterator[Expr]:
        span = ZERO
        for variable in order:
            stride = strides[variable]
            if not ranges.is_never_negative(stride - span - ONE):
                # The stride of an axis of one element may be anything.
                is_excused = 0 if stride.constant else expr.equal(variable.extent, 1)
                yield expr.any_of(expr.apply("<", on_host(span), on_host(stride)), is_excused)
            span += stride * (ranges.extents[variable] - ONE)

    def is_possible(order: Sequence[Index]) -> bool:
        """Of two strides that are multiples of one another, the lesser comes first."""
        pairs = itertools.combinations(order, 2)
        return all(ratio(strides[a], strides[b]) is None for a, b in pairs)

    likely = sorted(variables, key=size, reverse=True)[::-1]
    if len(set(strides.values())) < len(strides):
        raise Declined("it writes an element more than once")
    orders = filter(is_possible, itertools.permutations(likely) if len(likely) <= 5 else [likely])
    ranges.demand(expr.any_of(*(expr.all_of(*needs(order)) for order in itertools.islice(orders, 6))))
    return likely[::-1]


def _buffers_apart(draft: Draft, reader: Reader, groups: Sequence[Sequence[_Raised]]) -> Iterator[Expr]:
    """A buffer may be both read and written only element for element, by one formula, and read first."""
    every = [each for group in groups for each in group]
    for a, b in itertools.combinations(every, 2):
        yield buffers_apart(frozenset(), a.write.pointer, b.write.pointer, 0)
    for group in groups:
        for writer, other in itertools.product(group, every):
            loads = [term for term in walk([other.write.value]) if isinstance(term, Load)]
            is_together = any(other is each for each in group)
            for pointer in dict.fromkeys(load.pointer for load in loads):
                in_place = is_together and _is_in_place(
                    draft, reader, writer, other, [x for x in loads if x.pointer is pointer]
                )
                yield buffers_apart(frozenset(), writer.write.pointer, pointer, int(in_place))


def _is_in_place(
    draft: Draft, reader: Reader, writer: _Raised, other: _Raised, loads: Sequence[Load]
) -> bool:
    pointer, write, position = loads[0].pointer, writer.write, draft.indices.position
    if pointer.dtype.bytes != write.pointer.dtype.bytes or write.combine:
        return False
    if any(load.offset != write.offset or load.indirect for load in loads):
        return False
    sums = [term for term in walk([other.write.value]) if isinstance(term, Reduce | Product)]
    along_it = [total for total in sums if not indices_of(write.offset).isdisjoint(total.over)]
    if any(term in loads for term in walk(along_it)):
        return False
    # The kernel itself must load each element in the lane and the trip that store it, and before that.
    as_read = [t for t in walk([other.effect.value]) if isinstance(t, Load) and t.pointer is pointer]
    return all(
        load.indirect == writer.effect.place.indirect
        and all(position[op] < position[writer.effect.op] for op in reader.loads[load])
        for load in as_read
    )
