"""Prints a host program as a Python function that picks the variant for a launch, and returns a function that runs it.

Everything that the program reads is a parameter of the first function, so its result can be cached by its arguments.
The second function needs only the stream and the scalars that no decision reads, and takes the scratch memory itself.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from ...ir import expr
from ...ir.expr import Expr
from ...ir.lists import host_params
from ...ir.signature import Signature
from ...ir.targets import Target
from .program import (
    Argument,
    Branch,
    Compute,
    Encode,
    Integer,
    Parameter,
    Pointer,
    Refuse,
    RunStep,
    Statement,
    Table,
    TakeScratch,
    Upload,
    uses_in,
)
from .values import Node, Value

Run = Callable[..., None]
"""Makes a launch. It takes the stream, and then the scalars that the program does not read."""


def run_nothing(*values: object) -> None:
    """The run of an empty grid."""


class Device(Protocol):
    """Where steps run. Each method is called once for a statement, and returns a function for each launch to call."""

    target: Target
    checks_bounds: bool
    """If so, a pointer is passed as its address, `before` and extent. Else it is just the address."""

    def scratch(self, take: TakeScratch) -> Callable[..., None]:
        """Returns `f(size, callback, stream, *values)`, which calls `callback(address, stream, *values)`."""

    def encoder(self, encode: Encode) -> Callable[..., Any]:
        """Returns a function of the span, the base, the sizes and the pitches, which returns the descriptor."""

    def uploader(self, upload: Upload) -> Callable[..., None]:
        """Returns a function of the stream, the address and each table's list, which uploads the tables."""

    def step(self, step: RunStep, early: Sequence[Argument], late: Sequence[Argument]) -> Callable[..., Run]:
        """Returns a function of the grid's three sizes and the `early` values.

        That returns a `Run` of the stream and the `late` ones.
        """


class Decider(NamedTuple):
    decide: Callable[..., Run | Refuse | None]
    """The printed host program. It returns None if no variant's guard accepts the launch."""
    inputs: tuple[Expr, ...]
    """The leaves that `decide` takes."""
    unread: tuple[Parameter | Table, ...]
    """The scalars and lists that a run takes."""
    memo: dict[tuple[int, ...], Run]
    """A cache, for callers to fill, from the inputs of `decide` to the run that it returned."""


def variable(leaf: Any, signature: Signature) -> str:
    """The variable that holds a leaf. Parameters are named by position, so that no user's text gets into the code."""
    kind, name = leaf
    return f"{kind}{name if kind == 'grid' else [param.name for param in host_params(signature)].index(name)}"


def listed(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def defined(name: str, lines: Iterable[str], scope: dict[str, Any], label: str) -> Any:
    """The function of that name which the lines define, with `scope` for its globals."""
    exec(compile("\n".join(lines), f"<{label}>", "exec"), scope)
    return scope[name]


def decider(
    program: Sequence[Statement], signature: Signature, scalars: Iterable[Parameter | Table], device: Device
) -> Decider:
    inputs = tuple(dict.fromkeys(node.detail for node in uses_in(program) if node.head == "input"))
    unread = tuple(each for each in scalars if isinstance(each, Table) or expr.arg(each.name) not in inputs)
    printer = _LaunchPrinter(signature, unread, device)
    head = f"def decide({listed(variable(leaf, signature) for leaf in inputs)}):"
    lines = [head, *indented(printer.lines(program))]
    return Decider(
        defined("decide", lines, printer.scope, f"host program of {signature.name}"), inputs, unread, {}
    )


class Printer:
    """Prints statements that only compute and refuse. The printed lines need `scope` as their globals.

    A refusal is printed as the line `refusal` if that is given, and else as a `return` of the statement.
    """

    def __init__(self, signature: Signature, refusal: str = "") -> None:
        self._signature, self._refusal = signature, refusal
        self.scope: dict[str, Any] = {"partial": partial, "apart": _apart}
        self._named: set[Node] = set()

    def _constant(self, kind: str, value: object) -> str:
        self.scope[name := f"{kind}{len(self.scope)}"] = value
        return name

    def text(self, value: Value) -> str:
        if isinstance(value, int):
            return f"{value:d}"
        if value in self._named:
            return f"value{value.number}"
        if value.head == "input":
            return variable(value.detail, self._signature)
        parts = [self.text(operand) for operand in value.operands]
        match value.head:
            case "if":
                return f"({parts[1]} if {parts[0]} else {parts[2]})"
            case "not":
                return f"(not {parts[0]})"
            case "apart":
                partners = [0] * (count := len(parts) // 2)
                for a, b in value.detail:
                    partners[a] |= 1 << b
                    partners[b] |= 1 << a
                starts, ends = listed(parts[1 : 1 + count]), listed(parts[1 + count :])
                return f"apart({self._constant('partners', partners)}, {parts[0]}, ({starts}), ({ends}))"
        return "(" + f" {value.head.replace('mod', '%')} ".join(parts) + ")"

    def lines(self, statements: Sequence[Statement]) -> Iterator[str]:
        for statement in statements:
            if isinstance(statement, Compute):
                yield f"value{statement.value.number} = {self.text(statement.value)}"
                self._named.add(statement.value)
            elif isinstance(statement, Refuse):
                refusal = self._refusal or f"return {self._constant('refusal', statement)}"
                yield f"if {self.text(statement.when)}: {refusal}"
            elif isinstance(statement, Branch):
                outer = set(self._named)
                yield f"if {self.text(statement.when)}:"
                yield from indented([*self.lines(statement.block), *self._launch(statement.block)])
                self._named = outer

    def _launch(self, block: Sequence[Statement]) -> Iterator[str]:
        raise NotImplementedError


class _LaunchPrinter(Printer):
    def __init__(self, signature: Signature, unread: Sequence[Parameter | Table], device: Device) -> None:
        super().__init__(signature)
        self._unread, self._device = unread, device

    def _launch(self, block: Sequence[Statement]) -> Iterator[str]:
        """Prints a branch's block.

        What needs no scratch memory is done while deciding, and the rest goes into a function `run`.
        """
        (take,) = (each for each in block if isinstance(each, TakeScratch))
        self._descriptors: dict[Encode, str] = {}
        self._kept: dict[str, str] = {}
        later, steps = [], [each for each in block if isinstance(each, RunStep)]
        for number, encode in enumerate(each for each in block if isinstance(each, Encode)):
            name = self._descriptors[encode] = f"descriptor{number}"
            text = self._keep if _is_late(encode) else self.text
            values = [
                text(encode.span),
                self._argument(encode.base),
                *map(text, encode.sizes + encode.pitches),
            ]
            call = f"{self._constant('encode', self._device.encoder(encode))}({listed(values)})"
            line = f"{name} = {text(encode.when)} and {call}"
            if _is_late(encode):
                later.append(line)
            else:
                yield line
        for upload in (each for each in block if isinstance(each, Upload)):
            values = [f"scratch + {self._keep(upload.offset)}", *map(self._argument, upload.tables)]
            later.append(
                f"{self._constant('upload', self._device.uploader(upload))}(stream, {listed(values)})"
            )
        unread = listed(map(self._argument, self._unread))
        scalars = [each for each in self._unread if isinstance(each, Parameter)]
        for number, step in enumerate(steps):
            own = dict.fromkeys(each for each in step.arguments if each not in scalars)
            early, late = (
                [each for each in own if not _is_late(each)],
                [*scalars, *filter(_is_late, own)],
            )
            values = [*map(self.text, step.grid), *map(self._argument, early)]
            call = f"{self._constant('prepare', self._device.step(step, early, late))}({listed(values)})"
            if step.when == 1 and take.size == 0 and len(steps) == 1 and scalars == [*self._unread]:
                yield f"return {call}"
                return
            self._kept[f"{self.text(step.when)} and {call}"] = f"step{number}"
            later.append(f"if step{number}: step{number}(stream, {listed(map(self._argument, late))})")
        if not steps:
            yield f"return {self._constant('nothing', run_nothing)}"
            return
        kept = listed(f"{name}={text}" for text, name in self._kept.items())
        yield f"def run({'scratch, ' * (take.size != 0)}stream, {unread}{kept}):"
        yield from indented(later)
        if take.size == 0:
            yield "return run"
        else:
            yield f"return partial({self._constant('take', self._device.scratch(take))}, {self.text(take.size)}, run)"

    def _keep(self, value: Value) -> str:
        """The name by which `run` refers to a value that was computed while deciding."""
        text = self.text(value)
        return text if isinstance(value, int) else self._kept.setdefault(text, f"kept{len(self._kept)}")

    def _argument(self, argument: Argument) -> str:
        match argument:
            case Parameter(name=name):
                return variable(expr.arg(name), self._signature)
            case Table(name=name):
                return variable(("items", name), self._signature)
            case Integer(value=value):
                return self.text(value)
            case Pointer(is_in_scratch=is_in_scratch, address=address, before=before, extent=extent):
                text = self._keep if is_in_scratch else self.text
                start = "scratch + " * is_in_scratch + text(address)
                return f"({start}, {text(before)}, {text(extent)})" if self._device.checks_bounds else start
        return self._descriptors[argument]


def _is_late(argument: Argument) -> bool:
    pointer = argument.base if isinstance(argument, Encode) else argument
    return isinstance(pointer, Table) or (isinstance(pointer, Pointer) and pointer.is_in_scratch)


def _apart(partners: Sequence[int], may_share: bool, starts: Sequence[int], ends: Sequence[int]) -> bool:
    """Whether no span overlaps one of its partners, found in one sweep by start address.

    `partners` has a bit mask for each span. With `may_share`, spans that start at the same address may overlap.
    """
    by_end: list[tuple[int, int]] = []
    open_spans, excused, last_start = 0, 0, -1
    for start, end, index in sorted(zip(starts, ends, range(len(starts)), strict=True)):
        while by_end and by_end[0][0] <= start:
            open_spans ^= heapq.heappop(by_end)[1]
        if start != last_start or not may_share:
            excused, last_start = 0, start
        if open_spans & partners[index] & ~excused:
            return False
        open_spans |= (bit := 1 << index)
        excused |= bit
        heapq.heappush(by_end, (end, bit))
    return True
