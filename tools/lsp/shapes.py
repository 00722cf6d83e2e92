"""Finds the dtype and the shape of every variable and call, by watching the frontend lower a kernel.

The frontend works only with numbers. To show a size by name, as in `[BLOCK_M, BLOCK_K]`, the kernel is lowered
several times with other values for the consts that have none. A size that doubles with `BLOCK_M` and with
nothing else is then `BLOCK_M`, or a multiple of it. `sizes.py` does that reasoning.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...frontend import syntax
from ...frontend.context import Context, Scope, Variable
from ...frontend.inference import Decisions
from ...frontend.instantiate import lower_kernel, run_checked
from ...frontend.namespaces import Definition
from ...frontend.source_types import Ty
from ...frontend.values import (
    Closure,
    Group,
    Loose,
    Maybe,
    Object,
    Record,
    Steps,
    View,
    element_type,
    type_of,
)
from ...ir.diagnostics import Span
from ...ir.errors import CompileError
from ...ir.nodes import Value
from ...ir.signature import Bindings, Signature
from .dependencies import Dependencies, Place
from .sizes import USUAL_VALUES, Trial, name_size, trial_values

_RECORDED = (syntax.Path, syntax.Call, syntax.MethodCall, syntax.Field, syntax.Index)
"""Each ends in a token of its own, by which it is looked up."""
_SIZE = "\0"
"""Stands for a size in a type's text, until it has been named."""
_DEEPEST_SHOWN = 4


class Shaped(NamedTuple):
    """A value's type, with its shape."""

    text: str
    element: Ty | None = None
    """The dtype of a scalar or a tensor, or the pointer that it holds."""
    shape: str = ""
    struct: str = ""


class Shapes(NamedTuple):
    at: dict[Place, list[Shaped]]
    """By the end of a name or a call. A helper that is called in several ways has several."""
    declared: dict[Place, str]
    """The variables, by the ends of their names."""


class _Seen(NamedTuple):
    """What one lowering found for one value."""

    template: Shaped
    """With a mark for each size."""
    sizes: tuple[int, ...]


class _Run(NamedTuple):
    """What one lowering found in all."""

    at: dict[Place, list[_Seen]]
    declared: dict[Place, str]
    blames_consts: bool
    """Whether it had an error that other values for the consts might not give."""


class _Watcher(Context):
    """Lowers as usual, and notes each value. It goes on past errors, since the frontend does."""

    def __init__(self, bindings: Bindings, stand_ins: frozenset[str], decisions: Decisions) -> None:
        super().__init__(bindings, stand_ins, decisions)
        self.values: list[tuple[Span, Object]] = []
        self.variables: dict[Variable, None] = {}

    def evaluate(self, node: syntax.Node, scope: Scope) -> Object:
        is_guarded = bool(self.jumps)  # It then comes back here, inside a branch.
        value = super().evaluate(node, scope)
        if isinstance(node, _RECORDED) and not is_guarded:
            self.values.append((node.span, value))
        return value

    def write(self, variable: Variable, value: Object | None, origin: Span | None) -> None:
        # The frontend's own variables, such as a function's result, have a phrase for a name.
        if value is not None and variable not in self.variables and variable.name.isidentifier():
            self.variables[variable] = None
            self.values.append((variable.span, value))
        super().write(variable, value, origin)


def shapes_of(
    kernel: Definition, signature: Signature, bindings: Bindings, dependencies: Dependencies
) -> Shapes:
    missing = [const for const in signature.consts if const.name not in bindings]
    flags = [const.name for const in missing if const.dtype == "bool"]
    numbers = [const.name for const in missing if const.dtype != "bool"]
    shapes = Shapes({}, {})
    for flag in (True, False) if flags else (True,):
        lower = partial(_lower, kernel, signature, bindings | dict.fromkeys(flags, flag), dependencies)
        first, value = _best_start(lower, numbers)
        trials = trial_values(numbers, value)
        runs = [first, *map(lower, trials[1:])]
        shapes.declared.update(first.declared)
        for place, seen in first.at.items():
            here = [run.at.get(place, []) for run in runs]
            found = [_with_sizes(trials, here, number) for number in range(len(seen))]
            shapes.at[place] = list(dict.fromkeys([*shapes.at.get(place, ()), *found]))
    return shapes


def _best_start(lower: Callable[[dict[str, int]], _Run], consts: list[str]) -> tuple[_Run, int]:
    """The value for the consts with which most of the kernel can be lowered."""
    tried = []
    for value in USUAL_VALUES:
        tried.append((run := lower(dict.fromkeys(consts, value)), value))
        if not consts or not run.blames_consts:
            break
    return max(tried, key=lambda each: len(each[0].at))


def _lower(
    kernel: Definition,
    signature: Signature,
    given: Bindings,
    dependencies: Dependencies,
    trial: dict[str, int],
) -> _Run:
    rounds: list[Context] = []

    def lower(cx: Context) -> None:
        rounds.append(cx)
        lower_kernel(cx, kernel, signature)

    with contextlib.suppress(CompileError):
        run_checked(lower, kernel.item.name_token.span, given | trial, context=_Watcher)
    watcher = rounds[-1]
    assert isinstance(watcher, _Watcher)
    run = _Run({}, {}, any(each.code and each.code.number.startswith("E04") for each in watcher.errors))
    for variable in watcher.variables:
        if place := dependencies.place(variable.span.source, *variable.span.end):
            run.declared[place] = variable.name
    for span, value in watcher.values:
        if place := dependencies.place(span.source, *span.end):
            run.at.setdefault(place, []).append(_seen(value))
    return run


def _with_sizes(trials: list[dict[str, int]], runs: list[list[_Seen]], number: int) -> Shaped:
    """`runs` has what each trial saw at one place, and `number` picks one of its visits there."""
    template, sizes = runs[0][number]
    alike = [
        run[number] if len(run) == len(runs[0]) and run[number].template == template else None for run in runs
    ]
    names = [
        name_size(
            [Trial(values, seen and seen.sizes[axis]) for values, seen in zip(trials, alike, strict=True)]
        )
        for axis in range(len(sizes))
    ]

    def filled(text: str) -> str:
        return "".join(part + name for part, name in zip(text.split(_SIZE), [*names, ""], strict=True))

    return template._replace(text=filled(template.text), shape=template.shape and filled(template.shape))


def _seen(value: Object) -> _Seen:
    sizes: list[int] = []
    text = _describe(value, sizes)
    if isinstance(value, Value | Loose):
        element = element_type(value) if isinstance(value, Value) else Ty(str(value.dtype))
        return _Seen(Shaped(text, element, text.removeprefix(str(element))), tuple(sizes))
    return _Seen(
        Shaped(text, struct=value.struct.item.name if isinstance(value, Record) else ""), tuple(sizes)
    )


def _describe(value: Object, sizes: list[int], depth: int = 0) -> str:
    """Such as `f32[_, _]`, with marks for the sizes. They are added to the list."""

    def shaped(name: object, shape: tuple[int, ...]) -> str:
        sizes.extend(shape)
        return f"{name}[{', '.join(_SIZE * len(shape))}]" if shape else str(name)

    def part(inner: Object) -> str:
        return _describe(inner, sizes, depth + 1) if depth < _DEEPEST_SHOWN else ".."

    match value:
        case Value():
            return shaped(element_type(value), value.shape)
        case Loose():
            return shaped(value.dtype, value.shape)
        case View():
            return shaped(type_of(value), value.block)
        case Steps():
            return f"Range<{part(value.start)}>"
        case Closure():
            return "closure"
        case Record():
            parts = [f"{name}: {part(each)}" for name, each in zip(value.fields, value.elements, strict=True)]
            return f"{value.struct.item.name} {{ {', '.join(parts)} }}" if parts else value.struct.item.name
        case Group(kind="array", elements=[first, *_]):
            element = part(first)
            sizes.append(len(value.elements))
            return f"[{element}; {_SIZE}]"
        case Maybe():
            return f"Option<{part(value.elements[0])}>"
        case Group(kind="Option"):
            return f"Some({part(value.elements[0])})" if value.elements else "None"
        case Group(kind="tuple"):
            return f"({', '.join([part(each) for each in value.elements])})"
    return str(type_of(value))
