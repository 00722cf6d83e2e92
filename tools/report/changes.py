"""What each pass changed: the steps' grids, warps and stages, the guard, and the IR as a diff."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...driver import Compiled
from ...ir.expr import Expr
from ...ir.plans import Step
from ...passes.pipeline import WITHOUT_TENSOR_CORES, WORKAROUNDS
from .listings import Line, ir_lines

_VALUE = re.compile(r"%[\w.]+")
_OPCODE = re.compile(r"(?:^ +| = )([a-z]\w*)")
_AFTER_PLANNING = frozenset(each.__name__ for each in (*WORKAROUNDS, *WITHOUT_TENSOR_CORES))
_LEAST_ALIKE = 0.3
"""A diff of two steps that share less than this would only match stray lines."""

Diff = list[tuple[Line, str]]
"""Each line with its sign: `+`, `-` or nothing."""


class Change(NamedTuple):
    name: str
    before: Sequence[Step]
    after: Sequence[Step]
    facts: Sequence[Expr]
    """Those of the variant's guard that this pass was the first to ask for."""

    def diffs(self) -> Iterator[tuple[int, Diff]]:
        """For each step whose IR it changed, by the step's place afterwards."""
        old = [_lines(step) for step in self.before if step.ir not in [each.ir for each in self.after]]
        new = {
            n: _lines(step) for n, step in enumerate(self.after) if step.ir not in [s.ir for s in self.before]
        }
        if len(old) == len(new):
            origins = dict(zip(new, old, strict=True))
        else:  # A step that was split is compared with the part that is most like it, and the others are new.
            origins = {}
            for lines in old[: len(new)]:
                free = [n for n in new if n not in origins]
                origins[max(free, key=lambda n: _matcher(lines, new[n]).quick_ratio())] = lines
        for place, lines in new.items():
            yield place, list(_diff(origins.get(place, []), lines))


def changes(compiled: Compiled) -> Iterator[Change]:
    """The first is the frontend's, which starts from nothing."""
    final = compiled.variant.plan
    before: Sequence[Step] = ()
    asked: Sequence[Expr] = ()
    is_planning = True
    for name, _, _, plan in compiled.trace:
        if plan is None:
            continue
        after: Sequence[Step] = plan.steps
        if name in _AFTER_PLANNING:
            # These passes get the finished steps, or just one of them, and know nothing of the grids.
            before, is_planning = final.steps if is_planning else before, False
            mended = {_name(step): step.ir for step in plan.steps}
            after = [step._replace(ir=mended.get(_name(step), step.ir)) for step in before]
        yield Change(name, before, after, [f for f in plan.guard if f in final.guard and f not in asked])
        before, asked = after, plan.guard


def _lines(step: Step) -> list[Line]:
    return list(ir_lines(step.ir))


def _name(step: Step) -> str:
    return _lines(step)[0].text.partition("(")[0]


def _matcher(before: list[Line], after: list[Line]) -> difflib.SequenceMatcher[tuple[str, object]]:
    """One new op renumbers every value after it, so lines are matched without their values' names."""
    old, new = (
        [(_VALUE.sub("%", line.text.strip()), line.place) for line in lines] for lines in (before, after)
    )
    if old == new:  # The pass changed only operands.
        old, new = ([(line.text, line.place) for line in lines] for lines in (before, after))
    return difflib.SequenceMatcher(None, old, new)


def _origins(lines: list[Line]) -> list[list[object]]:
    """For each line, what made each of its values: an op of some source line, or a parameter."""
    makers: dict[str, object] = {}
    for text, place in lines:
        code = _OPCODE.search(text)
        for name in _VALUE.findall(text):
            makers.setdefault(name, (code[1], place) if code else name)
    return [[makers[name] for name in _VALUE.findall(text)] for text, _ in lines]


def _diff(before: list[Line], after: list[Line]) -> Iterator[tuple[Line, str]]:
    matcher, old_origins, origins = _matcher(before, after), _origins(before), _origins(after)
    anew = [("replace", 0, len(before), 0, len(after))]
    for change, old_start, old_end, start, end in (
        anew if matcher.ratio() < _LEAST_ALIKE else matcher.get_opcodes()
    ):
        if change != "equal":
            yield from ((line, "-") for line in before[old_start:old_end])
            yield from ((line, "+") for line in after[start:end])
            continue
        for old, new in zip(range(old_start, old_end), range(start, end), strict=True):
            if old_origins[old] == origins[new]:
                yield after[new], ""
            else:  # The op is the same, but it has other operands.
                yield from ((before[old], "-"), (after[new], "+"))
