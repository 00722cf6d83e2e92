"""Generates fronts: fast paths that each launch one kind of call, such as f32 torch tensors on one GPU.

A front reads the arguments and looks them up in the memo, a cache of the host program's decisions. It tests no guard
itself, and leaves any call that it cannot launch to the general path.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..backend.host.python import Printer, indented, listed, run_nothing, variable
from ..ir import expr
from ..ir.dtypes import DTYPES, DType
from ..ir.errors import LaunchError
from ..ir.optional import is_presence
from .arguments import SOURCE_GRID, Call, checked_grid, checked_scalar, const_keywords, given_name, spellings
from .code import Choice
from .gradients import needs_no_gaps, suits
from .launcher import Launcher
from .readers import reader_for

MEMO_SIZE = 1024
"""A full memo is cleared, since a miss costs little."""
_SURELY_FINITE = {"f16": 65504.0, "f32": 3.4e38, "f64": 1e308}

_READ_GRID = """\
sizes = grid
if type(grid) is not tuple:
    if grid is SOURCE_GRID:
{source_grid}
    elif callable(grid):
        sizes = grid({{{named}}})
    sizes = sizes if isinstance(sizes, (tuple, list)) else (sizes,)
if (rank := len(sizes)) == 1 and type(grid0 := sizes[0]) is int:
    grid1 = grid2 = 1
elif rank == 2 and type(grid0 := sizes[0]) is type(grid1 := sizes[1]) is int:
    grid2 = 1
elif not (rank == 3 and type(grid0 := sizes[0]) is type(grid1 := sizes[1]) is type(grid2 := sizes[2]) is int):
    if not (sizes := converted(checked_grid, sizes)): break
    grid0, grid1, grid2 = sizes
"""
_DECIDE = """\
run = memo.get(inputs := ({inputs}))
if run is None:
    if not ({integers_fit} and callable(run := decide(*inputs))): break
    if run is run_nothing: return
    if len(memo) >= {size}: memo.clear()
    memo[inputs] = run
"""


class Front(NamedTuple):
    """A fast path, as Python source.

    The code reads `grid`, `stream`, each parameter by its `given_name`, and the globals in `scope`.
    """

    test: str
    """An expression that tests whether a call with the same consts is of this front's kind."""
    lines: list[str]
    """The statements that launch. They return None once the launch is made, and fall through if they cannot make it."""
    scope: dict[str, Any]


def front_for(
    call: Call, launcher: Launcher, choice: Choice | None, key: Mapping[str, Any], earlier: int
) -> Front | None:
    """A front for calls like this one, or None if its arrays' library has no reader.

    `key` has the arguments that tuning went by.
    """
    signature, (decide, inputs, unread, memo) = launcher.code.signature, launcher.program
    reader = reader_for(
        call, [given_name(name, signature) for name in call.arrays], launcher.contract.written, earlier
    )
    if reader is None:
        return None
    tests, lines, fit_on_a_miss = [reader.test], [], ["True"]
    scope = {
        "decide": decide,
        "memo": memo,
        "run_nothing": run_nothing,
        "SOURCE_GRID": SOURCE_GRID,
        **reader.scope,
    }
    scope |= {"converted": _converted, "checked_grid": checked_grid, "checked_scalar": checked_scalar}
    if (derivation := signature.derivation) and reader.is_row_major:
        scope["suits"] = suits
        for pairs, is_written in ((derivation.outputs, False), (derivation.inputs, True)):
            for pair in (each for each in pairs if call.arrays[each[1]].dtype):
                names = [given_name(name, signature) for name in pair]
                given = (own for name, own in zip(pair, names, strict=True) if call.arrays[name].dtype)
                is_plain = " and ".join(map(reader.is_row_major.format, given))
                may_have_gaps = not (is_written and needs_no_gaps(derivation, pair[0]))
                tests.append(f"({is_plain} or suits({listed(names)}{may_have_gaps}))")
    if choice and key:
        names = [given_name(name, signature) for name in key]
        tests += [
            *(f"type({name}) is type_of_{name}" for name in names),
            f"recall(({listed(names)})) == chosen",
        ]
        scope |= {f"type_of_{name}": type(value) for name, value in zip(names, key.values(), strict=True)}
        scope |= {"recall": choice.recall, "chosen": choice.settings}

    for name in call.scalars:
        own, dtype = variable(expr.arg(name), signature), DTYPES[call.dtypes[name]]
        if is_presence(name):  # The reader's test has already decided this flag.
            lines.append(f"{own} = {call.scalars[name]}")
            continue
        has_type, fits = _is_ready(given_name(name, signature), own, dtype)
        if expr.arg(name) in inputs:  # A value that is found in the memo has already been checked.
            fit_on_a_miss += fits
            fits = []
        conversion = f"converted(checked_scalar, '', '{dtype}', {own})"
        lines.append(f"if not ({' and '.join([has_type, *fits])}) and ({own} := {conversion}) is None: break")

    printer, source_grid = Printer(signature, "break"), ["break"]
    if signature.grid:
        statements, sizes = launcher.source_grid()
        source_grid = [*printer.lines(statements), f"sizes = {listed(map(printer.text, sizes))}"]
    named = [
        f"{spellings(signature)[each.name]!r}: {given_name(each.name, signature)}"
        for each in signature.params
    ]
    named += [f"{name!r}: {value}" for name, value in const_keywords(signature, call.config).items()]
    lines += _READ_GRID.format(
        source_grid="\n".join(indented(indented(source_grid))), named=listed(named)
    ).splitlines()

    texts = {
        leaf: text
        for name, reads in zip(call.arrays, reader.reads, strict=True)
        for leaf, text in zip((expr.address(name), expr.extent(name)), reads, strict=True)
    }
    leaves = listed(texts.get(leaf) or variable(leaf, signature) for leaf in inputs)
    lines += _DECIDE.format(
        inputs=leaves, integers_fit=" and ".join(fit_on_a_miss), size=MEMO_SIZE
    ).splitlines()
    scalars = listed(variable(expr.arg(each.name), signature) for each in unread)
    lines += [*reader.before_launch, f"return run(handle, {scalars})"]
    return Front(" and ".join(tests), ["while True:", *indented(lines)], scope | printer.scope)


def _is_ready(source: str, own: str, dtype: DType) -> tuple[str, list[str]]:
    """Tests that a scalar needs no conversion: one of its type, which also binds it to `own`, and some of its value."""
    has_type = (
        f"type({own} := {source}) is {'float' if dtype.is_float else 'int' if dtype.is_int else 'bool'}"
    )
    if dtype is DType.BF16:  # It has to be rounded.
        return has_type, ["False"]
    low, high = (-_SURELY_FINITE[dtype], _SURELY_FINITE[dtype]) if dtype.is_float else (dtype.min, dtype.max)
    return has_type, [f"{low} <= {own} <= {high}"]


def _converted(convert: Any, *values: Any) -> Any:
    try:
        return convert(*values)
    except LaunchError:
        return None
