"""What the page needs to choose a variant for a launch that the reader enters. `launch.js` does the choosing."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ...driver import Job
from ...ir import expr
from ...ir.analysis.structure import Structure
from ...ir.derived import is_about_work
from ...ir.dtypes import DTYPES, DType
from ...ir.expr import Expr
from ...ir.lists import host_params
from ...ir.nodes import Function
from ...ir.opcodes import Opcode
from ...ir.optional import is_presence, presence_of
from ...ir.plans import GRID_LIMITS, Plan
from ...ir.signature import Signature
from ...runtime import missed_facts
from ..building import Built

_EXAMPLE_SIZES = (4096, 1024, 256, 64, 8)
_LEAST_TYPICAL_SIZE = 256
_MOST_DOUBLINGS = (0, 30, 24, 16)
"""Of an example's grid, by how many axes the kernel reads. That keeps the search short."""
_UNKNOWN_LENGTH = 2**30
_BUFFERS_APART = 2**44
"""In bytes. The page makes addresses up, and only their last bits and their overlaps matter."""


def encoded(value: Expr) -> Any:
    """An expression as JSON. Numbers are strings, since JavaScript would round 64-bit ones."""
    if isinstance(value, int):
        return str(int(value))
    return list(value) if value[0] in expr.LEAVES else [value[0], *map(encoded, value[1:])]


class LaunchForm:
    """The data for the page's launch form, for one instance on one target.

    For a derived kernel, `function` is the forward kernel.
    """

    def __init__(self, built: Built, function: Function, plans: Sequence[Plan], sms: int) -> None:
        request = built.request
        self._signature: Signature = request.file.module.signature(request.kernel)
        self._built, self._plans, self._sms = built, plans, sms
        self._consts = {const.name: int(request.bindings[const.name]) for const in self._signature.consts}
        self._dtypes = {
            param.name: DTYPES[str(request.bindings.get(param.dtype, param.dtype))]
            for param in host_params(self._signature)
        }
        self._pointers = [param.name for param in self._signature.params if param.is_pointer]
        self._integers = [
            name for name, dtype in self._dtypes.items() if name not in self._pointers and not dtype.is_float
        ]
        self._reaches = {name: reach.extent for name, reach in Job(function).reaches.items()}
        if derived := self._signature.derivation:  # A gradient is as long as its tensor.
            for name, gradient in (*derived.inputs, *derived.outputs):
                self._reaches[gradient] = self._reaches.get(name, _UNKNOWN_LENGTH)
        self._axes = sorted({op.attrs["axis"] for op in Structure(function).having(Opcode.PROGRAM_ID)})
        self._facts: dict[Expr, int] = {}

    def fact(self, fact: Expr) -> int:
        """The fact's number in the page's list."""
        return self._facts.setdefault(fact, len(self._facts))

    def rivals(self, place: int) -> list[int]:
        """The earlier variants that `explain` compares this one with."""
        guards = [expr.all_of(*plan.guard) for plan in self._plans]
        return [n for n in range(place) if missed_facts.suits_layout_of(guards[n], guards[place])]

    def data(self) -> dict[str, Any]:
        """Call it last, once every fact has its number."""
        example = self._example()
        return {
            "consts": {name: str(value) for name, value in self._consts.items()},
            "integers": [self._integer(name, example[expr.arg(name)]) for name in self._integers],
            "pointers": [*self._buffers()],
            "grid": [*map(expr.show, self._signature.grid)],
            "axes": [
                {"default": encoded(size), "most": str(most)}
                for size, most in zip(self._grid(example), GRID_LIMITS, strict=True)
            ],
            "sms": str(self._sms),
            "requirements": [
                {"test": encoded(condition), "message": message}
                for condition, message in self._built.contract.requirements
            ],
            "facts": [_fact(fact, example) for fact in self._facts],
        }

    def _integer(self, name: str, example: int) -> dict[str, str]:
        dtype = self._dtypes[name]
        return {
            "name": name,
            "default": str(example),
            "least": str(int(dtype.min)),
            "most": str(int(dtype.max)),
        }

    def _buffers(self) -> Iterator[dict[str, Any]]:
        for number, name in enumerate(self._pointers, 1):
            yield {
                "name": name,
                "dtype": str(self._dtypes[name]),
                "bytes": str(self._dtypes[name].bytes),
                "base": str(number * _BUFFERS_APART),
                "presence": presence_of(name) if presence_of(name) in self._integers else None,
                "reach": encoded(self._reaches.get(name, _UNKNOWN_LENGTH)),
            }

    def _grid(self, example: dict[Expr, int]) -> list[Expr]:
        own = self._signature.grid
        return [*own, 1, 1][:3] if own else [example[expr.grid(axis)] for axis in range(3)]

    def _example(self) -> dict[Expr, int]:
        """The launch that the page opens with: round sizes, and a grid, that get a good variant."""

        def order(pair: tuple[Plan, int]) -> tuple[bool, ...]:
            plan, size = pair
            return not plan.guard, "schedule_formulas" not in plan.passes, size < _LEAST_TYPICAL_SIZE

        requirements = [each.condition for each in self._built.contract.requirements]
        for plan, size in sorted(itertools.product(self._plans, _EXAMPLE_SIZES), key=order):
            leaves = self._arguments(plan, size)
            facts = [*plan.guard, *requirements]
            steady = [fact for fact in facts if all(leaf in leaves for leaf in expr.leaves_of(fact))]
            if not all(expr.holds(fact, leaves) for fact in steady):
                continue
            others = [fact for fact in facts if fact not in steady]
            if found := [each for each in self._launches(leaves) if all(expr.holds(f, each) for f in others)]:
                return _likeliest(found, size)
        return self._arguments(self._plans[-1], _EXAMPLE_SIZES[-1]) | {expr.grid(a): 1 for a in range(3)}

    def _arguments(self, plan: Plan, size: int) -> dict[Expr, int]:
        leaves = {expr.SM_COUNT: self._sms} | {expr.arg(name): n for name, n in self._consts.items()}
        for name in self._integers:
            dtype = self._dtypes[name]
            leaves[expr.arg(name)] = (
                int(is_presence(name)) if dtype is DType.BOOL else min(size, int(dtype.max))
            )
        for fact in plan.guard:
            match fact:
                case ("==", ("arg", _) as leaf, int(value)):
                    leaves[leaf] = value
                case ("arg", _):
                    leaves[fact] = 1
        for number, name in enumerate(self._pointers, 1):
            leaves |= {expr.address(name): number * _BUFFERS_APART, expr.before(name): 0}
        return leaves

    def _launches(self, arguments: dict[Expr, int]) -> Iterator[dict[Expr, int]]:
        """Launches to try: with the source's grid, or else with each grid of powers of two, the smallest first."""
        doublings = _MOST_DOUBLINGS[len(self._axes)]
        ranges = [range(doublings + 1 if axis in self._axes else 1) for axis in range(3)]
        powers = sorted((each for each in itertools.product(*ranges) if sum(each) <= doublings), key=sum)
        own = self._signature.grid
        grids: list[Sequence[Expr]] = [[*own, 1, 1][:3]] if own else [[2**n for n in each] for each in powers]
        for grid in grids:
            try:
                sizes = [expr.evaluate(size, arguments) for size in grid]
                leaves = arguments | {expr.grid(axis): size for axis, size in enumerate(sizes)}
                for name in self._pointers:
                    reach = self._reaches.get(name, _UNKNOWN_LENGTH)
                    leaves[expr.extent(name)] = max(1, expr.evaluate(reach, leaves))
            except expr.Undefined:
                continue
            if all(0 < size <= most for size, most in zip(sizes, GRID_LIMITS, strict=True)):
                yield leaves


def _likeliest(launches: Sequence[dict[Expr, int]], size: int) -> dict[Expr, int]:
    """The smallest grid, unless the kernel seems to have a program for each row. That may take any fewer too."""
    widths = [each[expr.grid(0)] for each in launches]
    is_by_rows = size in widths and (widths[0] == 1 or max(widths) == size)
    return launches[widths.index(size) if is_by_rows else 0]


def _fact(fact: Expr, leaves: expr.Leaves) -> dict[str, Any]:
    wording, value = missed_facts.wording(fact, leaves)
    return {
        "test": encoded(fact),
        "text": expr.show(fact),
        "missed": wording,
        "value": encoded(value),
        "isAboutPresence": is_about_work(fact),
    }
