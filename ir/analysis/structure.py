"""Who uses each value, what encloses each op, and which parameters each pointer may come from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from ..nodes import Block, Function, Op, Value, loop_body, loop_carried
from ..opcodes import ACCESSES, ATOMICS, CONTROL, LOOPS, MASK_SLOTS, STRETCHING, Opcode
from ..rewrite import carriers_of, is_volatile, slot_sources
from ..types import Kind

_Subject = TypeVar("_Subject", bound="Structure")
_Question = ParamSpec("_Question")
_Answer = TypeVar("_Answer")
_KEEP_THE_BUFFER = (
    *(Opcode.ADDPTR, Opcode.BITCAST, Opcode.BROADCAST),
    *(Opcode.EXPAND_DIMS, Opcode.RESHAPE, Opcode.TRANSPOSE),
)


def remembered(
    analysis: Callable[Concatenate[_Subject, _Question], _Answer],
) -> Callable[Concatenate[_Subject, _Question], _Answer]:
    """Memoises an analysis for each function.

    The analysis must not ask for facts, and callers must not mutate its result.
    """

    @wraps(analysis)
    def recall(subject: _Subject, /, *args: _Question.args, **named: _Question.kwargs) -> _Answer:
        question = (analysis, *args, *named.items())
        try:
            answer: _Answer = subject.answers[question]
        except KeyError:
            answer = subject.answers[question] = analysis(subject, *args, **named)
        return answer

    return recall


class Structure:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.ops = list(function.walk())
        self.parent: dict[Op, Op] = {}
        self.owner: dict[Value, Op] = {}
        """For a region's argument, the op that has the region."""
        self.users: defaultdict[Value, list[Op]] = defaultdict(list)
        """A value that a region yields is used by the op that has the region."""
        for op in self.ops:
            for operand in op.operands:
                self.users[operand].append(op)
            for region in op.regions:
                self.parent.update(dict.fromkeys(region.ops, op))
                self.owner.update(dict.fromkeys(region.args, op))
                for value in region.yields:
                    self.users[value].append(op)
        self.answers: dict[Hashable, Any] = {}
        """The cached results of the `remembered` analyses."""

    @cached_property
    def position(self) -> dict[Op | Value, int]:
        """A key that sorts ops, or parameters, into source order."""
        in_order: list[Op | Value] = [*self.function.params, *self.ops]
        return {each: place for place, each in enumerate(in_order)}

    @cached_property
    def block(self) -> dict[Op, Block]:
        """The region that holds each op that has a `parent`."""
        return {inner: region for op in self.ops for region in op.regions for inner in region.ops}

    @remembered
    def having(self, *codes: Opcode) -> list[Op]:
        return [op for op in self.ops if op.code in codes]

    @cached_property
    def accesses(self) -> list[Op]:
        return self.having(*ACCESSES)

    @cached_property
    def communicates(self) -> bool:
        return any(asks_for_order(op) or (op.code in ATOMICS and self.users[op.result]) for op in self.ops)

    def ancestors(self, op: Op) -> Iterator[Op]:
        """The ops that enclose this one, innermost first."""
        while op in self.parent:
            op = self.parent[op]
            yield op

    @remembered
    def loops_around(self, op: Op) -> list[Op]:
        return [outer for outer in self.ancestors(op) if outer.code in LOOPS]

    def is_inside(self, value: Value, outer: Op) -> bool:
        """Whether the value is defined within one of the op's regions."""
        holder = value.op or self.owner.get(value)
        return holder is not None and (
            (value.op is None and holder is outer) or outer in self.ancestors(holder)
        )

    def sources(self, value: Value) -> list[Value]:
        """The values that flow straight into this one."""
        op = value.op or self.owner.get(value)
        if op is None:
            return []
        if op.code not in CONTROL:
            return op.operands
        if op.code is Opcode.FOR and value is op.regions[0].args[0]:
            return op.operands[:2]
        return slot_sources(op, self._slots(op)[value])

    @remembered
    def _slots(self, op: Op) -> dict[Value, int]:
        return {value: slot for values in carriers_of(op) for slot, value in enumerate(values)}

    def upstream(self, values: Iterable[Value], through: Callable[[Value], bool] = bool) -> list[Value]:
        """The backward slice of the values, with the values themselves.

        It continues only past those that `through` accepts.
        """
        found = dict.fromkeys(values)
        pending = list(found)
        while pending:
            value = pending.pop()
            for source in self.sources(value) if through(value) else ():
                if source not in found:
                    found[source] = None
                    pending.append(source)
        return list(found)

    @cached_property
    def _feeds(self) -> defaultdict[Value, list[Value]]:
        feeds: defaultdict[Value, list[Value]] = defaultdict(list)
        carried = (arg for arg, op in self.owner.items() if op.code in CONTROL)
        for value in (*carried, *(result for op in self.ops for result in op.results)):
            for source in self.sources(value):
                feeds[source].append(value)
        return feeds

    def downstream(self, values: Iterable[Value], into: Callable[[Value], bool] = bool) -> set[Value]:
        """The forward slice of the values, with the values themselves. It enters only those that `into` accepts."""
        found = set(values)
        pending = list(found)
        while pending:
            new = {value for value in self._feeds[pending.pop()] if value not in found and into(value)}
            found |= new
            pending += new
        return found

    def roots(self, pointer: Value) -> tuple[Value, ...]:
        """The parameters whose memory a pointer or a descriptor may address, or the result of a `private`."""
        return self._roots.get(pointer, ())

    def anchor(self, pointer: Value) -> Value | None:
        """A scalar pointer into the single buffer that all the lanes address, or None.

        It is in scope wherever `pointer` is.
        """
        root, *others = self.roots(pointer)
        if others or not root.type.is_list:
            return None if others else root
        while pointer.shape and (op := pointer.made_by(*_KEEP_THE_BUFFER)):
            pointer = op.operands[0]
        return None if pointer.shape else pointer

    @cached_property
    def _roots(self) -> dict[Value, tuple[Value, ...]]:
        roots: defaultdict[Value, list[Value]] = defaultdict(list)
        private = [op.result for op in self.having(Opcode.PRIVATE)]
        for param in filter(addresses_memory, [*self.function.params, *private]):
            for pointer in self.downstream([param], addresses_memory):
                roots[pointer].append(param)
        return {pointer: tuple(params) for pointer, params in roots.items()}

    def params_among(self, values: Iterable[Value]) -> list[Value]:
        """Those of the values that are parameters, in the order of the signature."""
        return sorted((value for value in values if value in self.position), key=self.position.__getitem__)

    def makers_of(self, values: Iterable[Value]) -> list[Op]:
        """The ops that define the values, in source order."""
        return sorted({value.op for value in values if value.op}, key=self.position.__getitem__)

    def upstream_within(self, value: Value, loop: Op) -> list[Value]:
        reached = self.upstream([value], lambda source: self.is_inside(source, loop))
        return [source for source in reached if self.is_inside(source, loop)]

    def is_invariant(self, value: Value, loop: Op) -> bool:
        """Whether pure ops compute the value from values defined outside the loop."""
        return value not in self._tied_to(loop, faults=False)

    def can_hoist(self, value: Value, loop: Op) -> bool:
        """Whether it is invariant, and safe to compute even if the loop does not run."""
        return value not in self._tied_to(loop, faults=True)

    @remembered
    def _tied_to(self, loop: Op, *, faults: bool) -> set[Value]:
        tied: set[Value] = set()
        for op in loop.walk():
            tied.update(arg for region in op.regions for arg in region.args)
            is_free = op.is_pure and not op.regions and not (faults and op.can_fault)
            if op is not loop and not (is_free and tied.isdisjoint(op.operands)):
                tied.update(op.results)
        return tied

    @remembered
    def _branches_around(self, op: Op) -> dict[Op, Block]:
        """For each `if` around the op, the branch that contains the op."""
        if (outer := self.parent.get(op)) is None:
            return {}
        return self._branches_around(outer) | ({outer: self.block[op]} if outer.code is Opcode.IF else {})

    def are_exclusive(self, a: Op, b: Op) -> bool:
        """Whether they lie in opposite branches of one `if`."""
        others = self._branches_around(b)
        return any(others.get(fork, own) is not own for fork, own in self._branches_around(a).items())

    def fixed_step(self, loop: Op, slot: int) -> Op | None:
        """For an induction variable, the op that advances it. Its second operand is the loop-invariant step."""
        carried = loop_carried(loop)[slot]
        op = loop_body(loop).yields[slot].made_by(Opcode.ADD, Opcode.SUB, Opcode.ADDPTR)
        if op is None or op.operands[0] is not carried or not op.operands[1].type.is_int:
            return None
        return op if self.can_hoist(op.operands[1], loop) else None

    def added_terms(self, loop: Op, slot: int) -> list[tuple[Op, Value]] | None:
        """The additions to a carried value, if the loop only adds to it and never reads the running total.

        Otherwise None.
        """
        total, final = loop_carried(loop)[slot], loop_body(loop).yields[slot]
        additions: list[tuple[Op, Value]] = []
        while len(self.users[total]) == 1:
            if total is final:
                return additions
            (user,) = self.users[total]
            if user.code is not Opcode.ADD or self.parent[user] is not loop:
                break
            additions.append((user, user.operands[user.operands[0] is total]))
            total = user.result
        return None


def addresses_memory(value: Value) -> bool:
    """Whether it is a pointer, a descriptor, or a list of pointers."""
    return value.type.kind not in (Kind.NUMBER, Kind.NUMBERS)


def asks_for_order(op: Op) -> bool:
    """Whether the op explicitly asks for memory ordering, as a volatile load or an acquiring atomic does."""
    if op.code in ATOMICS:
        return bool(op.attrs["sem"] != "relaxed" if "sem" in op.attrs else op.attrs.get("scope") == "sys")
    return is_volatile(op) or (op.code is Opcode.INLINE_ASM and not op.is_pure)


def contains(op: Op, codes: Iterable[Opcode]) -> bool:
    """Whether one of the op's regions holds such an op."""
    wanted = set(codes)
    return any(inner.code in wanted for region in op.regions for inner in region.walk())


def mask_of(access: Op) -> Value | None:
    return access.operands[MASK_SLOTS[access.code]] if access.code in MASK_SLOTS else None


def conjuncts(condition: Value) -> list[Value]:
    """The parts of `a & b & c`, each once, for a scalar or for masks of one shape."""
    parts, pending, seen = [], [condition], set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if op := value.made_by(Opcode.AND):
            pending += reversed(op.operands)
        elif value.constant is not True:
            parts.append(value)
    return parts


def unstretched(value: Value) -> Value:
    """The value before any broadcasts and new axes."""
    while op := value.made_by(*STRETCHING):
        value = op.operands[0]
    return value


def bytes_of(values: Iterable[Value]) -> int:
    return sum(value.type.size * value.dtype.bytes for value in values)


def largest_tile(ops: Iterable[Op]) -> int:
    return max((result.type.size for op in ops for result in op.results), default=1)
