"""Names a tensor's size in terms of consts, given what it came to with several values for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

USUAL_VALUES = (16, 64, 128)
"""To try for all consts at once. Tiles with many axes need a small one, and `BLOCK / 32` a large one."""
_SMALL, _LARGE = 6, 192
_POWERS = {Fraction(2) ** power: power for power in range(-2, 4)}

_Formula = tuple[str, Callable[[dict[str, int]], Fraction]]
"""Its text, and its value for some consts."""


class Trial(NamedTuple):
    consts: dict[str, int]
    size: int | None
    """None if the kernel does not get this far with these consts."""


def trial_values(consts: Sequence[str], value: int) -> list[dict[str, int]]:
    """All at a usual value, and then each doubled in turn.

    The last two only test the formula. They tell `BLOCK` from `min(BLOCK, 64)` or the next power of two.
    """
    usual = dict.fromkeys(consts, value)
    tests = [dict.fromkeys(consts, size) for size in (_SMALL, _LARGE) if consts]
    return [usual, *(usual | {name: 2 * value} for name in consts), *tests]


def name_size(trials: Sequence[Trial]) -> str:
    """The trials are those of `trial_values`. Gives `?` for a size that is no product or sum of the consts."""
    consts, size = trials[0]
    assert size is not None
    if all(trial.size == size for trial in trials):
        return str(size)
    doubled = {name: trial.size for name, trial in zip(consts, trials[1:], strict=False)}
    for text, value in _formulas(size, doubled, max(consts.values())):
        if all(trial.size in (None, math.floor(value(trial.consts))) for trial in trials):
            return text
    return "?"


def _formulas(size: int, doubled: dict[str, int | None], usual: int) -> Iterator[_Formula]:
    known = {name: other for name, other in doubled.items() if other is not None and other != size}
    if all(Fraction(other, size or 1) in _POWERS for other in known.values()) and size:
        powers = {name: _POWERS[Fraction(other, size)] for name, other in known.items()}
        yield _product(size, powers, usual)
        # Consts that must be equal cannot be doubled alone. Any of them will do.
        for name in (name for name, other in doubled.items() if other is None):
            yield from (_product(size, powers | {name: power}, usual) for power in (1, 2))
    yield _sum(size, {name: Fraction(other - size, usual) for name, other in known.items()}, usual)


def _product(size: int, powers: dict[str, int], usual: int) -> _Formula:
    factor = size / Fraction(usual) ** sum(powers.values())
    above = [str(factor.numerator)] * (factor.numerator != 1)
    above += [name for name, power in powers.items() for _ in range(power)]
    below = [name for name, power in powers.items() for _ in range(-power)]
    below += [str(factor.denominator)] * (factor.denominator != 1)
    text = " / ".join([" * ".join(above) or "1", *below])
    return text, lambda consts: math.prod((Fraction(consts[n]) ** p for n, p in powers.items()), start=factor)


def _sum(size: int, slopes: dict[str, Fraction], usual: int) -> _Formula:
    rest = size - usual * sum(slopes.values(), Fraction())
    terms = [
        (slope, _product(int(abs(slope) * usual), {name: 1}, usual)[0]) for name, slope in slopes.items()
    ]
    terms = sorted([*terms, (rest, str(abs(rest)))], key=lambda term: term[0] < 0)
    text = " ".join(f"{'-' if value < 0 else '+'} {term}" for value, term in terms if value)
    return text.removeprefix("+ ") or "0", lambda consts: sum(
        (consts[n] * s for n, s in slopes.items()), rest
    )
