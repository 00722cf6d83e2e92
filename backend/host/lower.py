"""Lowers an instance's contract and variants to a host program.

Every launch, from Python, C or Rust, reads plans through this.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from ...ir import expr
from ...ir.derived import NO_PROGRAMS, runs_without_programs
from ...ir.dtypes import DTYPES
from ...ir.expr import HIGHEST, LOWEST, Expr
from ...ir.lists import MAX_ITEMS, WORD_BYTES, extents_of, host_params, length_of
from ...ir.plans import ADDRESS_SPACE, GRID_LIMITS, SCRATCH_ALIGNMENT, Binary, Contract, Plan, Variant
from ...ir.signature import Signature
from .program import (
    Argument,
    Branch,
    Cause,
    Encode,
    Integer,
    Parameter,
    Pointer,
    Refuse,
    RunStep,
    Statement,
    StepCode,
    Table,
    TakeScratch,
    Upload,
    with_computes,
)
from .values import Interval, Value, Values

ARCH: Expr = ("device", "arch")
DRIVER: Expr = ("device", "driver")
SHARED_BYTES: Expr = ("device", "shared_bytes")
_GRID_RULE = "a grid's sizes run from 0 to {}, {} and {}".format(*GRID_LIMITS)
_BAD_SIZE = "a size overflows, or divides by zero"


class Rung(NamedTuple):
    """A variant, which a launch takes if its guard and `needs` hold, and no condition in `unless` does."""

    variant: Variant
    needs: tuple[Expr, ...] = ()
    unless: tuple[Expr, ...] = ()


def _is_idle(rung: Rung) -> bool:
    return rung.variant.plan.guard == (NO_PROGRAMS,)


class Lowering:
    """Lowers the host program of one instance.

    `known` has the values of the leaves that are the same in every launch.
    """

    def __init__(
        self, signature: Signature, bindings: Mapping[str, bool | int | str], known: Mapping[Expr, int]
    ) -> None:
        self._signature = signature
        self._params = host_params(signature)
        self.dtypes = {p.name: DTYPES[str(bindings.get(p.dtype, p.dtype))] for p in self._params}
        self.tables = {
            p.name: Table(p.name, self.dtypes[p.name], p.is_pointer) for p in self._params if p.is_list
        }
        ranges: dict[Expr, Interval] = dict.fromkeys(
            (expr.SM_COUNT, ARCH, DRIVER, SHARED_BYTES), (0, 2**31 - 1)
        )
        ranges |= {expr.grid(axis): (1, limit) for axis, limit in enumerate(GRID_LIMITS)}
        for name, _, is_pointer, *_ in self._params:
            for leaf in (expr.address, expr.before, expr.extent) if is_pointer else ():
                ranges[leaf(name)] = 0, ADDRESS_SPACE
            ranges[expr.arg(name)] = self.dtypes[name].min, self.dtypes[name].max
        ranges |= {expr.arg(length_of(name)): (0, MAX_ITEMS) for name in self.tables}
        consts = {expr.arg(const.name): int(bindings[const.name]) for const in signature.consts}
        self._values = Values(ranges | {leaf: (value, value) for leaf, value in {**consts, **known}.items()})

    def source_grid(self) -> tuple[list[Statement], list[Value]]:
        """The statements that compute the source's own grid before the host program, and its three sizes."""
        sizes = [self._values.of(size) for size in (*self._signature.grid, 1, 1, 1)[:3]]
        is_defined, grid = self._values.all_of(each for _, each in sizes), [size for size, _ in sizes]
        refusal = self._require(is_defined, Cause.BAD_GRID, "the grid overflows, or divides by zero")
        return with_computes([*refusal], *grid), grid

    def program(
        self, contract: Contract, rungs: Sequence[Rung], otherwise: Sequence[Refuse] = ()
    ) -> list[Statement]:
        """The host program.

        A launch that no rung takes runs the refusals in `otherwise`, and if none applies, reaches the end.
        """
        values = self._values
        statements: list[Statement] = [*self._check_pointers()]
        grid = [values.input(expr.grid(axis), unchecked=(LOWEST, HIGHEST)) for axis in range(3)]
        statements += self._require(self._is_a_grid(grid), Cause.BAD_GRID, _GRID_RULE)
        statements += self._for_empty_grid(values.negation(self._has_programs(grid)), rungs)
        for condition, message in contract.requirements:
            statements += self._require(values.holds(condition), Cause.BAD_ARGUMENT, message, condition)
        for variant, needs, unless in (rung for rung in rungs if not _is_idle(rung)):
            tests = [values.all_hold(needs), values.all_hold(variant.plan.guard)]
            tests += [values.negation(values.holds(condition)) for condition in unless]
            statements.append(
                Branch(values.all_of(tests), self._block(variant), variant.plan.describe_guard())
            )
        return with_computes([*statements, *otherwise])

    def _for_empty_grid(self, is_empty: Value, rungs: Sequence[Rung]) -> Iterator[Statement]:
        if not runs_without_programs(self._signature.derivation):
            yield Branch(is_empty, [TakeScratch(0)], "an empty grid")
            return
        for variant, needs, _ in filter(_is_idle, rungs):
            when = self._values.all_of([is_empty, self._values.all_hold(needs)])
            yield Branch(when, self._block(variant), "an empty grid")
        yield Refuse(is_empty, Cause.NO_CODE, f"`{self._signature.name}` has no code for this device")

    def holds(self, condition: Expr) -> Value:
        return self._values.holds(condition)

    def no_code(self, when: Expr, message: str) -> Refuse:
        return Refuse(self.holds(when), Cause.NO_CODE, message)

    def _require(self, condition: Value, cause: Cause, message: str, about: Expr = 0) -> Iterator[Refuse]:
        if condition != 1:
            yield Refuse(self._values.negation(condition), cause, message, about)

    def _check_pointers(self) -> Iterator[Refuse]:
        for name in (param.name for param in self._signature.params if param.is_pointer):
            address, width = expr.address(name), self.dtypes[name].bytes
            subject = "a member of " * (name in self.tables)
            is_set = expr.any_of(expr.apply("!=", address, 0), expr.equal(expr.extent(name), 0))
            yield from self._require(
                self._values.holds(expr.all_of(is_set, expr.divides(width, address))),
                Cause.BAD_ARGUMENT,
                f"{subject}`{name}` is NULL with a length, or is not aligned to its {width}-byte elements",
            )

    def _is_a_grid(self, grid: Sequence[Value]) -> Value:
        return self._values.all_of(map(self._values.within, grid, (0, 0, 0), GRID_LIMITS))

    def _has_programs(self, grid: Sequence[Value]) -> Value:
        return self._values.all_of(self._values.compare("!=", size, 0) for size in grid)

    def _block(self, variant: Variant) -> list[Statement]:
        """The statements that launch a variant, with everything that can fail before the first step."""
        plan, values = variant.plan, self._values
        sizes = _Sizes(values)
        named = self._arguments(plan, sizes)
        uploads = self._pass_tables(variant, named, sizes)
        refusals: list[Refuse] = []
        encodes: list[Encode] = []
        steps: list[RunStep] = []
        irs: Sequence[Any] = variant.functions or [step.ir for step in plan.steps]
        for step, ir, binary in zip_longest(plan.steps, irs, variant.binaries):
            code: StepCode = binary or ir
            grid, are_defined = zip(*map(values.of, step.grid), strict=True)
            is_sound = values.all_of([*are_defined, self._is_a_grid(grid)])
            refusals += self._require(is_sound, Cause.BAD_GRID, _GRID_RULE)
            runs = self._has_programs(grid)
            own = self._descriptors(plan, step.arguments, code, named, sizes, runs)
            encodes += own.values()
            arguments = [own.get(name) or named[name] for name in step.arguments]
            if isinstance(code, Binary) and not code.is_native:
                # Triton appends two pointers: the programs' own scratch, and one for its profiler.
                arguments += [Integer(0), Integer(0)]
                if code.scratch_bytes:
                    size = expr.mul(code.scratch_bytes, *step.grid)
                    arguments[-2] = Pointer("", "u8", True, sizes.reserve(size, runs), 0, 0)
            steps.append(RunStep(runs, grid, tuple(arguments), code, ir))
        refusals += self._require(sizes.are_defined(), Cause.BAD_ARGUMENT, _BAD_SIZE)
        return [
            *refusals,
            TakeScratch(sizes.reserved, plan.fault_sites),
            *dict.fromkeys(encodes),
            *uploads,
            *steps,
        ]

    def _arguments(self, plan: Plan, sizes: _Sizes) -> dict[str, Argument]:
        """The steps' arguments by name, except for descriptors, which each step lays out in its own way."""
        named: dict[str, Argument] = {}
        for name, _, is_pointer, *_ in self._params:
            reach = (sizes.of(leaf(name)) for leaf in (expr.address, expr.before, expr.extent))
            dtype = self.dtypes[name]
            named[name] = Pointer(name, dtype, False, *reach) if is_pointer else Parameter(name, dtype)
        named |= {name: Integer(sizes.of(value)) for name, _, value in plan.computed}
        for name, own_dtype, elements in plan.scratch:
            offset = sizes.reserve(expr.mul(elements, DTYPES[own_dtype].bytes))
            named[name] = Pointer(name, own_dtype, True, offset, 0, sizes.of(elements))
        return named

    def _pass_tables(self, variant: Variant, named: dict[str, Argument], sizes: _Sizes) -> list[Upload]:
        """Adds the tables of the list parameters to `named`.

        For a GPU, returns the uploads that put them in scratch memory.
        """
        every = self.tables | {
            extents_of(name): table._replace(is_of_extents=True) for name, table in self.tables.items()
        }
        wanted = {
            name: every[name] for step in variant.plan.steps for name in step.arguments if name in every
        }
        if not (wanted and variant.binaries) or variant.binaries[0].is_native:
            named |= wanted
            return []
        start = sizes.reserved
        end: Expr = 0
        for name, table in wanted.items():
            named[name] = Pointer(name, "u8", True, self._values.arithmetic("+", start, sizes.of(end)), 0, 0)
            size = expr.mul(expr.arg(length_of(table.name)), table.item_bytes)
            end = expr.add(end, expr.mul(expr.cdiv(size, WORD_BYTES), WORD_BYTES))
        return [Upload(sizes.reserve(end), tuple(wanted.values()))]

    def _descriptors(
        self,
        plan: Plan,
        wanted: Sequence[str],
        code: StepCode,
        named: Mapping[str, Argument],
        sizes: _Sizes,
        runs: Value,
    ) -> dict[str, Encode]:
        layouts = {layout.name: layout for layout in code.tensor_maps} if isinstance(code, Binary) else {}
        encodes = {}
        for name, base_name, shape, strides, pad_nan in plan.descriptors:
            if name in wanted:
                base = named[base_name]
                assert isinstance(base, Pointer)
                width = layouts[name].element_bytes if layouts else DTYPES[base.dtype].bytes
                counts = tuple(sizes.of(size, runs) for size in reversed(shape))
                pitches = tuple(sizes.of(expr.mul(stride, width), runs) for stride in reversed(strides))
                reaches = map(expr.mul, (expr.sub(size, 1) for size in shape), strides)
                span = sizes.of(expr.mul(expr.add(*reaches, 1), width), runs)
                encodes[name] = Encode(runs, base, counts, pitches, span, pad_nan, layouts.get(name))
        return encodes


class _Sizes:
    """The integers that one plan needs, and the layout of its scratch memory."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._needs: list[Value] = []
        self.reserved: Value = 0

    def of(self, size: Expr, is_needed: Value = 1) -> Value:
        value, is_defined = self._values.of(size)
        self._needs.append(self._values.any_of([is_defined, self._values.negation(is_needed)]))
        return value

    def reserve(self, size: Expr, is_needed: Value = 1) -> Value:
        """Reserves `size` bytes of scratch memory, and returns their offset."""
        rounded = expr.mul(expr.cdiv(expr.apply("max", size, 1), SCRATCH_ALIGNMENT), SCRATCH_ALIGNMENT)
        offset, part = self.reserved, self._values.select(is_needed, self.of(rounded, is_needed), 0)
        self.reserved = self._values.arithmetic("+", offset, part)
        return offset

    def are_defined(self) -> Value:
        return self._values.all_of([*self._needs, self._values.compare("<=", self.reserved, HIGHEST)])
