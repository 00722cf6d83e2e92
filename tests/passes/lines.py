"""Finds the ops that a pass has credited to a part of the source that cannot have caused them.

`python -m tests.passes.lines FIRST COUNT` checks every pass on that many of the fuzzer's kernels.
"""

import sys
from collections import Counter, defaultdict

from teenyc.ir.opcodes import ACCESSES, ATOMICS, CONTROL, ELEMENTWISE, READS, WRITES, Opcode
from teenyc.ir.options import Options
from teenyc.ir.processors import PROCESSORS
from teenyc.passes.ladder import Rung
from teenyc.passes.pipeline import WITHOUT_TENSOR_CORES, WORKAROUNDS, plan_function, run_workarounds
from teenyc.passes.shared.context import Context, Draft
from teenyc.passes.shared.facts import Fact, Facts
from tests.fuzz.generate import generate
from tests.passes.harness import OWN_TILES, function_of

ADDING = {Opcode.ADD, Opcode.SUB, Opcode.FMA, Opcode.MIN, Opcode.MAX, Opcode.AND, Opcode.OR, Opcode.XOR}
SUMS = {Opcode.DOT, Opcode.REDUCE, Opcode.ATOMIC, *ADDING}
"""A schedule may build a sum in any of these ways, whichever the source used."""
ARITHMETIC = ELEMENTWISE - {Opcode.SELECT, Opcode.CAST, Opcode.BITCAST, Opcode.ADDPTR}
SHARED = {
    Opcode.CONST,
    Opcode.ARANGE,
    Opcode.PROGRAM_ID,
    Opcode.NUM_PROGRAMS,
    Opcode.BROADCAST,
    Opcode.EXPAND_DIMS,
}
"""Equal ops are built once, so such an op keeps the span of whichever user came first."""
DESCRIPTORS = {Opcode.DESCRIPTOR, Opcode.TMA_DESCRIPTOR}
NO_RESULT = {Opcode.BARRIER, Opcode.HINT, Opcode.ASSUME, Opcode.ASSERT}
REGULAR = frozenset(Fact) - {Fact.COLUMN_MAJOR, Fact.INCIDENTAL}


def buffers(structure, op):
    return {root.name for root in structure.roots(op.operands[0])}


class Before:
    """What each span of the source stood for, before a pass."""

    def __init__(self, drafts):
        self.whole, self.is_scheduled = drafts[0].function.span, drafts[0].is_scheduled
        self.params = {param.name for draft in drafts for param in draft.function.params}
        self.codes, self.accesses = defaultdict(set), defaultdict(set)
        for structure in (draft.indices for draft in drafts):
            for op in structure.ops:
                self.codes[op.span].add(op.code)
            for op in structure.accesses:
                self.accesses[op.span] |= {(name, op.code) for name in buffers(structure, op)}

    def explains(self, draft, op):
        codes = self.codes[op.span]
        if op.span is None:
            return False
        if op.code in ACCESSES:
            return self._explains_access(draft.indices, op)
        # A descriptor's tests, and a cast that the hardware lacks, may take any arithmetic.
        if op.code in codes or codes & DESCRIPTORS or (codes == {Opcode.CAST} and op.code is not Opcode.DOT):
            return True
        if op.code is Opcode.DOT:
            return bool(codes & SUMS)
        if op.code is Opcode.REDUCE and op.result.dtype.is_float:
            return bool(codes & {*SUMS, *ACCESSES})
        if op.code in ARITHMETIC and op.result.dtype.is_float:
            return op.code in {*ADDING, Opcode.MUL, Opcode.NEG} and bool(codes & SUMS)
        # What is left are indices, masks and loops. A schedule makes those afresh, and the rest is shared.
        if (draft.is_scheduled and not self.is_scheduled) or op.code in SHARED:
            return True
        return op.span == self.whole or bool(codes & CONTROL) or self._serves_its_span(draft.indices, op)

    def _explains_access(self, structure, op):
        own = buffers(structure, op) & self.params
        is_read_back = op.code is Opcode.LOAD and all(
            code in WRITES for each in self.accesses.values() for name, code in each if name in own
        )
        if not own or is_read_back:  # Such memory holds the result of some op, and so belongs to that.
            return op.span != self.whole and not self.codes[op.span] <= CONTROL
        alike = ATOMICS if op.code in ATOMICS else READS if op.code in READS else WRITES
        return any(name in own and code in alike for name, code in self.accesses[op.span])

    def _serves_its_span(self, structure, op):
        """Whether it takes the place of the span's op, or leads to or from that by ops of the same span."""
        family = [each for each in structure.ops if each.span == op.span]
        reached = [each for each in family if each.code in self.codes[op.span] and each.code not in SHARED]
        if not reached or self.codes[op.span] - SHARED - {each.code for each in reached}:
            return True
        reached += [each for each in family if each.code in {*ACCESSES, *DESCRIPTORS}]
        for known in reached:
            near = {*(value.op for value in known.operands), structure.parent.get(known), *known.walk()}
            near.update(value.op for region in known.regions for value in region.yields)
            near.update(user for value in known.results for user in structure.users[value])
            reached += [each for each in family if each in near and each not in reached]
        return op in reached or any(each.code in NO_RESULT for each in family)


class Forward(Before):
    """The ops of a backward pass are not the source's, but each belongs to the op whose gradient it works out."""

    def __init__(self, drafts):
        super().__init__(drafts)
        derivation = drafts[0].function.derivation
        self.tensors = {gradient: name for name, gradient in (*derivation.inputs, *derivation.outputs)}
        self.outputs = {name for name, _ in derivation.outputs}

    def explains(self, draft, op):
        codes = self.codes[op.span]
        if all(each.span == self.whole for each in draft.indices.ops):
            return not draft.indices.having(Opcode.DOT, Opcode.REDUCE)  # Such a step only clears or copies.
        # An output that is read back stands for the op that computed it.
        if op.code in ACCESSES and (own := buffers(draft.indices, op) & self.params - self.outputs):
            return not {self.tensors.get(name, name) for name in own}.isdisjoint(
                name for name, _ in self.accesses[op.span]
            )
        if op.code is Opcode.DOT:
            return bool(codes & {*SUMS, Opcode.MUL})
        if op.code in ACCESSES or (op.code in {*ARITHMETIC, Opcode.REDUCE} and op.result.dtype.is_float):
            return op.span not in (None, self.whole)
        return op.span is not None


def misplaced(before, after):
    """Of the drafts as a pass found and left them."""
    known, old = (
        (Forward if before[0].function.derivation else Before)(before),
        [draft.function for draft in before],
    )
    changed = [draft for draft in after if draft.function not in old]
    return [op for draft in changed for op in draft.indices.ops if not known.explains(draft, op)]


def described(op):
    span = op.span
    text = span and span.source.line(span.line)[span.column - 1 :][:60]
    return f"`{op.code}` is credited to {span}: {text}"


def check_passes(function, options, arch=90, processor=None, judge=None):
    """For each pass that changed the IR, the ops that it misplaced."""
    context = Context(Facts(judge or Rung(REGULAR)), options, arch, processor=processor)
    found, last = {}, [Draft(function, context)]

    def observe(name, drafts):
        nonlocal last
        if drafts and [each.function for each in drafts] != [each.function for each in last]:
            found[name] = [*map(described, misplaced(last, drafts))]
        last = drafts

    plan_function(function, context, None, None, observe)
    if last and not processor:
        functions = [draft.function for draft in last]
        run_workarounds(functions, [*WORKAROUNDS, *WITHOUT_TENSOR_CORES], options, arch, observe)
    return found


WAYS = {
    "scheduled": {"options": Options(eager=True)},
    "own tiles": {"options": Options(eager=True, disabled=OWN_TILES)},
    "native": {"options": Options(eager=True), "processor": PROCESSORS["x86-64-v3"]},
}


def main(first, count):
    checked, wrong = Counter(), 0
    for seed in range(first, first + count):
        function = function_of(generate(seed)[0].source())
        for way, settings in WAYS.items():
            for name, faults in check_passes(function, **settings).items():
                checked[name] += 1
                wrong += bool(faults)
                for fault in faults[:2]:
                    print(f"seed {seed}, {way}, {name}: {fault}")
    print(f"{wrong} of {checked.total()} rewrites, by {len(checked)} passes, misplaced an op")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
