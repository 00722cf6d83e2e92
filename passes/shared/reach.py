"""How far a kernel reaches into each buffer. A foreign host gives no buffer's extent, so this stands in for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from ...ir import expr
from ...ir.analysis.dependence import describe
from ...ir.analysis.indices import Indices
from ...ir.analysis.polynomial import Unknown
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.nodes import Op, descriptor_parts


class Reach(NamedTuple):
    """Where `given` holds, every access lies from `before` elements below the pointer up to `extent` above it."""

    before: Expr
    extent: Expr
    given: Expr = 1


Reaches = Mapping[str, Reach]
"""The reach of each parameter, by name. A parameter with no known bound is left out."""


def widest(reaches: Sequence[Reach]) -> Reach:
    """The combined reach of several accesses. Its ends are i32, which the device compares most cheaply."""
    before, extent = (
        reduce(partial(expr.apply, "max"), dict.fromkeys(each[end] for each in reaches or [Reach(0, 0)]))
        for end in (0, 1)
    )
    fits = (expr.at_most(end, DType.I32.max) for end in (before, extent))
    given = expr.all_of(*(each.given for each in reaches), *fits)
    return Reach(expr.apply("i32", before), expr.apply("i32", extent), given)


def without_extents(condition: Expr, reaches: Reaches) -> Expr:
    """The condition with each extent replaced by the kernel's reach, so that the device can test it.

    It is 0 if a reach is unknown.
    """
    names = dict.fromkeys(leaf[1] for leaf in expr.leaves_of(condition) if leaf[0] in ("extent", "before"))
    if not names.keys() <= reaches.keys():
        return 0
    ends = {expr.before(name): reaches[name].before for name in names}
    ends |= {expr.extent(name): reaches[name].extent for name in names}
    return expr.all_of(*(reaches[name].given for name in names), expr.substitute(condition, ends))


def reaches_of_tiles(indices: Indices, given: Expr) -> dict[str, Reach]:
    """The reach of a tiled function's accesses.

    `given` is the condition under which that function is equivalent to the kernel.
    """
    found = {}
    for param in (param for param in indices.function.params if param.type.is_pointer):
        accesses = [op for op in indices.accesses if param in indices.roots(op.operands[0])]
        reaches = [reach for op in accesses if (reach := _reach(indices, op))]
        if len(reaches) == len(accesses):
            whole = widest(reaches)
            found[param.name] = whole._replace(given=expr.all_of(given, whole.given))
    return found


def _reach(indices: Indices, op: Op) -> Reach | None:
    access = describe(indices, op)
    if access.offset is None or any(
        isinstance(atom, Unknown) and atom.value.type.is_pointer for atom in access.offset.atoms
    ):
        return None
    rest = access.offset
    extent: Expr = 1
    given: list[Expr] = []
    if (descriptor := op.operands[0].op) and op.operands[0].type.is_descriptor:
        base, shape, strides = descriptor_parts(descriptor)
        rest, terms = (
            indices.of(base),
            [(indices.host(n), indices.host(s)) for n, s in zip(shape, strides, strict=True)],
        )
    else:
        terms = []
        for limit in access.limits:
            position = limit.position
            values = indices.range_of(position)
            if len(position.lanes) == 1 and values is not None:
                scale = rest.coefficient(position.lanes[0])
                remainder = rest - scale * position
                if scale and not remainder.atoms & set(position.lanes):
                    rest = remainder
                    terms.append((limit.ceiling, scale.on_host()))
                    given += [
                        values.given,
                        expr.at_most(0, values.low),
                        expr.at_most(values.high, DType.I32.max),
                    ]
    bounds = indices.range_of(rest)
    for size, stride in terms:
        if size is None or stride is None:
            return None
        extent = expr.add(extent, expr.mul(expr.sub(size, 1), stride))
        given.append(expr.at_most(0, stride))
    if bounds is None:
        return None
    given += [bounds.given, expr.at_most(0, bounds.low)]
    return Reach(0, expr.add(extent, bounds.high), expr.all_of(*given))
