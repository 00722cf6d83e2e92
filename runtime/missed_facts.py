"""Puts into words the facts that kept a launch from a quicker variant."""

from __future__ import annotations

from collections.abc import Container

from ..ir import expr
from ..ir.derived import is_about_work
from ..ir.dtypes import DTYPES
from ..ir.expr import Expr, Leaves
from ..ir.lists import length_of, sharing_of
from ..ir.optional import is_about_presence, is_presence, pointer_of
from .arguments import Call
from .code import Standing

_LARGE_BYTES, _LARGE_PROGRAMS = 2**20, 8
"""A smaller launch takes about as long whichever variant runs it."""
CURE = "run once with TEENYC_RECORD=FILE, and rebuild the package with `teenyc compile --launches FILE`"


def missed(condition: Expr, leaves: Leaves) -> list[Expr]:
    return [fact for fact in dict.fromkeys(expr.parts_of(condition)) if not expr.holds(fact, leaves)]


def better_than(standing: Standing, leaves: Leaves) -> dict[int, Expr]:
    """The guards that would have given the launch a better variant.

    In a package, they are keyed by the variant's number.
    """
    better: dict[int, Expr] = {}
    for number, (guard, is_recorded) in enumerate(standing.ladder, 1):
        # A recorded variant is not better, only more specific: its guard requires that what its own launch lacked is
        # false.
        if not is_recorded:
            if expr.holds(guard, leaves):
                return {n: each for n, each in better.items() if suits_layout_of(each, guard)}
            better[number] = guard
    return dict(enumerate(standing.rivals))


def is_for_other_options(guard: Expr, leaves: Leaves) -> bool:
    """Whether the guard is for another set of optional pointers.

    Such a variant does different work, and is no better.
    """
    return any(map(is_about_work, missed(guard, leaves)))


def suits_layout_of(rival: Expr, guard: Expr) -> bool:
    """Whether the rival is for the same layout as the launch's own guard. A variant for another layout is no better."""
    return _unit_strides(guard) <= _unit_strides(rival)


def _unit_strides(guard: Expr) -> set[Expr]:
    return {fact for fact in expr.parts_of(guard) if isinstance(fact, tuple) and fact[::2] == ("==", 1)}


def describe(fact: Expr, leaves: Leaves) -> str:
    """Describes a missed fact: what is true of the launch instead, and the fact itself."""
    text, value = wording(fact, leaves)
    return text.format(value=expr.evaluate(value, leaves), leaves=expr.show_leaves(fact, leaves))


def wording(fact: Expr, leaves: Container[Expr]) -> tuple[str, Expr]:
    """The template for `describe`, with gaps for the fact's `{leaves}` and for a `{value}`.

    The report page fills it in too.
    """
    value: Expr = 0
    match fact:
        case ("==", ("%", ("address" | "arg" as kind, name), int(multiple)), 0) if (
            expr.arg(length_of(name)) in leaves
        ):
            found = (
                f"an item of `{name}` {'starts at' if kind == 'address' else 'is'} no multiple of {multiple}"
            )
        case ("==", ("%", ("address", name), int(multiple)) as value, 0):
            found = f"`{name}` starts {{value}} bytes past a multiple of {multiple}"
        case ("==", ("%", ("arg", name) as value, int(multiple)), 0):
            found = f"`{name}` is {{value}}, which is no multiple of {multiple}"
        case ("==", ("arg", name), 0) | ("or", ("==", ("arg", name), 0), *_) if name.endswith(sharing_of("")):
            found = f"a member of `{name.removesuffix(sharing_of(''))}` overlaps another buffer"
        case ("arg", name) | ("not", ("arg", name)) if is_presence(name):
            found = f"`{pointer_of(name)}` is {'None' if fact == expr.arg(name) else 'given'}"
        case ("==", ("arg", name) as value, int(wanted)):
            found = f"`{name}` is {{value}}, not {wanted}"
        case ("disjoint", *_) | ("or", ("disjoint", *_), *_):
            buffers = [leaf[1] for leaf in expr.leaves_of(fact) if leaf[0] == "address"]
            found = f"{' and '.join(f'`{name}`' for name in dict.fromkeys(buffers))} overlap"
        case _ if is_about_size(fact):
            found = "a rewrite does not pay at {leaves}"
        case _:
            found = "{leaves}"
    return f"{found} (wanted: {expr.show(fact)})", value


def is_about_size(fact: Expr) -> bool:
    """Whether it only asks that the launch be large or small enough for a rewrite to pay."""
    match fact:
        case ("<" | "<=", int(least), _) if least > 1:
            return True
        case ("<" | "<=", _, int(most)) if 0 < most < 2**24:  # Larger limits are against overflow.
            return True
    return any(leaf == expr.SM_COUNT for leaf in expr.leaves_of(fact))


def is_slow(standing: Standing, call: Call) -> Expr:
    """The condition that a launch is needlessly slow: it gets a package's fallback, and its size has a better one."""
    place = len(standing.rivals)
    # Each set of optional pointers has a fallback of its own.
    if not standing.ladder or standing.ladder[place][1] or not is_about_presence(standing.ladder[place][0]):
        return 0
    sizes = (expr.mul(expr.extent(name), DTYPES[call.dtypes[name]].bytes) for name in call.arrays)
    return expr.all_of(
        expr.at_most(_LARGE_PROGRAMS, expr.mul(*map(expr.grid, range(3)))),
        expr.at_most(_LARGE_BYTES, _balanced_sum([*sizes])),
        expr.any_of(
            *(_size_class(guard) for guard, is_recorded in standing.ladder[:place] if not is_recorded)
        ),
    )


def _balanced_sum(terms: list[Expr]) -> Expr:
    half = len(terms) // 2
    return expr.add(_balanced_sum(terms[:half]), _balanced_sum(terms[half:])) if half else expr.add(*terms)


def _size_class(guard: Expr) -> Expr:
    return expr.all_of(*(fact for fact in expr.parts_of(guard) if is_about_size(fact) or is_about_work(fact)))


def slow_launch_warning(name: str, standing: Standing, leaves: Leaves) -> str:
    """The warning for a launch that `is_slow`. It names the facts that the nearest quicker variant needs."""
    better = better_than(standing, leaves).values()
    rivals = [missed(guard, leaves) for guard in better if expr.holds(_size_class(guard), leaves)]
    facts = "; ".join(describe(fact, leaves) for fact in min(rivals, key=len))
    return (
        f"this launch of `{name}` gets its package's last variant, which assumes nothing and may be much slower: "
        f"{facts}. Pass arguments that meet that, or {CURE}. `teenyc.explain` tells more"
    )
