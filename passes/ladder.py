"""Chooses which variants go into a package, ahead of time and so with no launch to look at.

A ladder is a list of variants (rungs), of which a launch takes the first whose guard holds. Its *frame* is fixed:
regular tensors, column-major ones, row-major ones of any size and address, and last a variant that assumes nothing.

Between those go rungs for *mishaps*: launches that miss one fact, such as an odd row length or one transposed
operand, and should keep every optimisation that did not need it. There are more mishaps than a package has room for,
so it takes those with the best expected saving for their code size.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple, TypeGuard

from ..ir import expr
from ..ir.analysis.indices import Indices
from ..ir.analysis.structure import addresses_memory
from ..ir.expr import Expr, Leaves
from ..ir.nodes import Function, descriptor_parts
from ..ir.opcodes import Opcode
from ..ir.plans import ALIGNMENT, Plan, Variant
from ..ir.targets import CPU_CORES
from .shared.facts import Fact, Judge
from .shared.variant_costs import bulk_of, slowness_of

_WHOLE_VECTORS = frozenset({Fact.ALIGNED, Fact.DIVISIBLE})
_LAYOUTS = frozenset({Fact.ROW_MAJOR, Fact.COLUMN_MAJOR})
_SIZES = frozenset({Fact.PROFIT, Fact.LARGE, Fact.TILING})
_ANY_LAYOUT = _WHOLE_VECTORS | _SIZES | {Fact.APART, Fact.RANGE}
_ROUND, _ODD = 2**13, 2**13 - 1
_A_DEVICE = {expr.SM_COUNT: CPU_CORES}
_LARGE, _MIDDLING = 4096, 512
"""The sizes that a derived kernel's products are planned for. Each asks its own questions, in too many combinations."""

# The assumed relative likelihood of each mishap.
_ODD_LENGTH, _OFFSET_VIEW, _OTHER_SIZE, _TRANSPOSED, _OVERLAP_OR_HUGE = 4.0, 2.0, 1.0, 0.4, 0.4
_WHEN_SMALL = 0.25
"""The weight of a mishap in a small launch, which has less time to lose."""
_WRONG_SHAPE = 2.0
"""The assumed slowdown of a launch in a variant that was made for another size or layout."""
_WORTH_A_RUNG = 1.1
_ROOM, _ROOM_OF_A_MATMUL = 0.44, 0.75
"""The budget for the mishaps' code, as a share of the rest of the package.

A large matmul has most to lose, and a short frame.
"""
_MOST_MISHAPS, _MOST_WHEN_SMALL, _MOST_CLASSES, _MOST_TILINGS = 14, 4, 8, 10
"""Limits on how many candidates are tried, since each takes a run of the passes."""
_MOST_ON_A_DEVICE = 4
_NATIVE_CLASSES, _CLASSES_WHEN_TRANSPOSED = (8, 2), 4
"""How many size classes a CPU's ladder keeps.

A product has four for few rows, four for few columns, and at the other end one for a long sum.
"""


@dataclass(frozen=True)
class Rung:
    """A judge that answers for an imagined kind of launch."""

    likely: frozenset[Fact]
    false: frozenset[Expr] = frozenset()
    """Conditions that are refused whatever their kind."""
    odd: frozenset[Expr] | None = frozenset()
    """The integers and addresses that are treated as odd or misaligned. None stands for all of them."""
    size: int | None = None
    """If set, a question of size is answered as for a launch in which every length is this."""
    asked: dict[Expr, Fact] = field(default_factory=dict, init=False, compare=False)

    def __call__(self, kind: Fact, condition: Expr) -> bool:
        self.asked.setdefault(condition, kind)
        return self.grants(kind, condition)

    def grants(self, kind: Fact, condition: Expr) -> bool:
        if kind not in self.likely or condition in self.false:
            return False
        if self.size and kind in _SIZES:
            return expr.holds(condition, dict.fromkeys(expr.leaves_of(condition), self.size) | _A_DEVICE)
        leaves = set(expr.leaves_of(condition) if kind in _WHOLE_VECTORS else ())
        odd = leaves if self.odd is None else leaves & self.odd
        return not odd or expr.holds(condition, {leaf: _ODD if leaf in odd else _ROUND for leaf in leaves})


@dataclass(frozen=True)
class RecordedRung:
    """A judge that answers for one recorded launch, as `teenyc.load` would."""

    leaves: Leaves

    def __call__(self, kind: Fact, condition: Expr) -> bool:
        return expr.holds(condition, self.leaves)

    def exclusions(self, refused: Sequence[Expr]) -> tuple[Expr, ...]:
        """Extra guard conditions: the negations of the refused facts.

        This variant is tried first, so it must not catch launches that deserve a better one.
        """
        return tuple(each for each in map(_opposite, refused) if expr.holds(each, self.leaves))


def _opposite(condition: Expr) -> Expr:
    match condition:
        case ("==", a, b):
            return ("!=", a, b)
        case ("<=", a, b):
            return ("<", b, a)
    return expr.negation(condition)


Planner = Callable[[Judge], Variant]


class _Tried:
    """A rung, and the variant that it gives."""

    def __init__(self, plan: Planner, rung: Rung) -> None:
        self.rung, self.variant = rung, plan(rung)
        self.guard, self.steps = frozenset(self.variant.plan.guard), self.variant.plan.steps
        kinds = {part: kind for fact, kind in rung.asked.items() for part in expr.parts_of(fact)}
        self._kinds = {fact: kinds[fact] for fact in self.variant.plan.guard}

    def facts(self, *kinds: Fact) -> list[Expr]:
        return [fact for fact, kind in self._kinds.items() if kind in kinds]

    @cached_property
    def slowness(self) -> float:
        return slowness_of(self.variant)

    @cached_property
    def bulk(self) -> float:
        return bulk_of(self.variant)

    def slowness_for(self, other: _Tried) -> float:
        """This variant's slowness on the launches that `other` stands for. It is infinite if they fail this guard."""
        for fact, kind in self._kinds.items():
            if fact not in other.guard and (kind in _LAYOUTS | _SIZES or not other.rung.grants(kind, fact)):
                return math.inf
        is_alike = self.guard.issuperset(other.facts(Fact.COLUMN_MAJOR, *_SIZES))
        return self.slowness * (1 if is_alike else _WRONG_SHAPE)


class _Mishap(NamedTuple):
    likelihood: float
    own: _Tried


def recorded_rungs(plan: Planner, launches: Sequence[Leaves]) -> list[Judge]:
    """A judge for each variant that the recorded launches need."""

    def order(leaves: Leaves) -> str:
        """A reproducible sort key.

        Processes write a recording in no fixed order, and get other addresses in each run.
        """
        addresses = {leaf for leaf in leaves if isinstance(leaf, tuple) and leaf[0] == "address"}
        return repr([value % ALIGNMENT if leaf in addresses else value for leaf, value in leaves.items()])

    found: list[tuple[Plan, Judge]] = []
    for leaves in sorted(launches, key=order):
        if not any(made.admits(leaves) for made, _ in found):
            found.append((plan(judge := RecordedRung(leaves)).plan, judge))
    return [judge for _, judge in found]


def short_ladder(plan: Planner) -> list[Judge]:
    """One variant for regular tensors of any size, and the one that assumes nothing."""
    rungs = [regular_rung(), Rung(frozenset())]
    return without_needless(plan, rungs)


def brief_ladder(plan: Planner) -> list[Judge]:
    """Like `short_ladder`, with a variant for large regular tensors in front."""
    rungs = [Rung(_ANY_LAYOUT | {Fact.ROW_MAJOR}), regular_rung(), Rung(frozenset())]
    return without_needless(plan, rungs)


def few_rungs(plan: Planner, function: Function, *, is_native: bool) -> list[Judge]:
    """A derived kernel's judges for large and for smaller regular launches. A later ladder takes the rest."""
    by_rows = Rung(_ANY_LAYOUT | {Fact.ROW_MAJOR})
    large = _Tried(plan, replace(by_rows, size=_LARGE) if is_native or _multiplies(function) else by_rows)
    # With no question of size answered, a GPU's product has no schedule.
    is_sized = large.facts(Fact.TILING) and not is_native
    return _without_needless(
        [large, _Tried(plan, replace(by_rows, size=_MIDDLING) if is_sized else regular_rung())]
    )


def _multiplies(function: Function) -> bool:
    return any(op.code is Opcode.DOT for op in function.walk())


def device_ladder(plan: Planner, is_wanted: Callable[[Variant], bool]) -> list[Judge]:
    """The ladder for a foreign host, where the kernel tests the guards itself.

    All rungs share one function, so there are few.
    """
    attempt = functools.cache(functools.partial(_Tried, plan))
    by_rows, by_columns = Rung(_ANY_LAYOUT | {Fact.ROW_MAJOR}), Rung(_ANY_LAYOUT | {Fact.COLUMN_MAJOR})

    def classes(rung: Rung, most: int) -> list[_Tried]:
        found = islice(_size_classes(attempt, rung, _SIZES), _MOST_CLASSES)
        wanted = [each for each in found if is_wanted(each.variant)]
        # The passes that keep the author's tiles have many size classes, but the first few give nearly all the gain.
        is_scheduled = any("schedule_formulas" in each.variant.plan.passes for each in wanted)
        return wanted[: most if is_scheduled else most // 2]

    # A matmul step takes seconds to compile, and each step has its own size classes. So several such steps get only
    # one rung.
    if len((first := attempt(by_rows)).steps) > 1 and first.facts(Fact.TILING):
        return [by_rows]
    if not (regular := classes(by_rows, _MOST_ON_A_DEVICE)):
        return []
    layouts = [by_rows]
    # With several strides, no one transposed layout is likely enough to get a rung.
    if len(regular[0].facts(Fact.ROW_MAJOR)) == 1 and attempt(by_columns).facts(Fact.COLUMN_MAJOR):
        layouts.append(by_columns)
        regular += classes(by_columns, 1)
    irregular = [each for rung in layouts for each in classes(replace(rung, odd=None), 2)]
    return _without_needless([*regular, *irregular])


def regular_rung(*, asks_apart: bool = True) -> Rung:
    """The rung for regular tensors of any size."""
    return Rung(_ANY_LAYOUT - _SIZES - (frozenset() if asks_apart else {Fact.APART}) | {Fact.ROW_MAJOR})


def ladder(plan: Planner, function: Function) -> list[Judge]:
    """A judge for each variant, in the order in which a launch tries them."""
    by_rows, by_columns = Rung(_ANY_LAYOUT | {Fact.ROW_MAJOR}), Rung(_ANY_LAYOUT | {Fact.COLUMN_MAJOR})
    tried: dict[Rung, _Tried] = {}

    def attempt(rung: Rung) -> _Tried:
        return tried.get(rung) or tried.setdefault(rung, _Tried(plan, rung))

    if attempt(by_rows).facts(Fact.TILING):
        return _without_needless(_for_products(attempt, by_rows, by_columns, function))
    regular = _frame_classes(attempt, by_rows, 4)
    irregular = _frame_classes(attempt, replace(by_rows, odd=None), 3)
    large, small, last = regular[0], regular[-1], attempt(Rung(frozenset()))
    layouts = len(large.facts(Fact.ROW_MAJOR))
    columns = _frame_classes(attempt, by_columns, 1) if Fact.COLUMN_MAJOR in last.rung.asked.values() else []
    has_slight = Fact.SLIGHT in large.rung.asked.values()
    best = attempt(Rung(by_rows.likely | {Fact.SLIGHT})) if has_slight else large
    frame = [best, *regular, *columns, *irregular, last]

    share = _ROOM_OF_A_MATMUL if has_slight and len(irregular) <= 2 else _ROOM

    indices = Indices(function)
    wanted = list(islice(_mishaps(large, indices), _MOST_MISHAPS))
    if small is not large:
        wanted += [(p * _WHEN_SMALL, rung) for p, rung in islice(_mishaps(small, indices), _MOST_WHEN_SMALL)]
    if columns:
        wanted.append((_ODD_LENGTH * _TRANSPOSED / max(layouts, 1) ** 2, replace(by_columns, odd=None)))
    mishaps = [_Mishap(likelihood, attempt(rung)) for likelihood, rung in wanted]
    # A further size class catches regular launches too, so it must not cost them more than it wins.
    if irregular[0].slowness <= _WRONG_SHAPE * large.slowness:
        classes = islice(_size_classes(attempt, irregular[0].rung, _SIZES), _MOST_CLASSES)
        irregular = list(dict.fromkeys([*classes, *irregular]))
        mishaps += [_Mishap(_OTHER_SIZE, each) for each in irregular if each not in frame]

    # The package's PTX has only a regular variant and the last one, and is smaller than their cubins.
    size = sum({each.steps: each.bulk for each in frame}.values()) + 0.6 * (small.bulk + last.bulk)
    extra = _worth_most(mishaps, frame, share * size)
    partial = sorted((each for each in extra if each not in irregular), key=lambda each: each.slowness)
    irregular = [each for each in irregular if each in frame or each in extra]
    ordered = [best, *regular, *columns, *partial, *irregular]
    # A rewrite for large launches usually wins more than vector accesses do, so sort by size class first.
    questions = list(dict.fromkeys(fact for each in regular for fact in each.facts(*_SIZES)))
    ordered.sort(key=lambda each: [fact not in each.guard for fact in questions])
    return _without_needless([*ordered, last])


def native_ladder(plan: Planner, function: Function) -> list[Judge]:
    """The ladder for a CPU, which ignores alignment: some size classes in each common layout, then the fallbacks."""
    attempt = functools.cache(lambda rung: _Tried(plan, rung))

    def classes(rung: Rung, first: int, last: int = 0) -> list[_Tried]:
        """The `first` narrowest and the `last` broadest size classes, and the one for any size."""
        if function.derivation and _multiplies(function):
            found = [attempt(replace(rung, size=size)) for size in (_LARGE, _MIDDLING)[:first]]
        else:
            found = list(islice(_size_classes(attempt, rung, _SIZES), 3 * first))
        codes = list(dict.fromkeys(each.steps for each in found))
        kept = [*codes[:first], *codes[::-1][:last]]
        found = [each for each in found if each.steps in kept]
        found.append(attempt(replace(rung, likely=rung.likely - _SIZES)))
        return [
            each
            for place, each in enumerate(found, 1)
            if not any(later.steps == each.steps and later.guard <= each.guard for later in found[place:])
        ]

    by_rows, last = Rung(_ANY_LAYOUT | {Fact.ROW_MAJOR}), attempt(Rung(frozenset()))
    rungs = [attempt(Rung(by_rows.likely | {Fact.SLIGHT})), *classes(by_rows, *_NATIVE_CLASSES)]
    rungs += classes(replace(by_rows, odd=None), 0)
    if Fact.COLUMN_MAJOR in last.rung.asked.values():
        # A product's operands come first among its accesses, and often just one of them is transposed.
        for stride in attempt(by_rows).facts(Fact.ROW_MAJOR)[:2]:
            rungs += classes(Rung(by_rows.likely | _LAYOUTS, frozenset([stride])), _CLASSES_WHEN_TRANSPOSED)
        rungs += classes(Rung(by_rows.likely ^ _LAYOUTS), 0)
    overlapping = attempt(Rung(by_rows.likely - _SIZES - {Fact.APART}, odd=None))
    return _without_needless([*rungs, overlapping, last])


def _for_products(
    attempt: Callable[[Rung], _Tried], by_rows: Rung, by_columns: Rung, function: Function
) -> list[_Tried]:
    """The ladder for a scheduled product: a variant for each schedule, then the author's tiles for the rest.

    A copy mends any misalignment of the operands. So three rungs cover every odd length and address: one for the
    operands, one for the results and one for both.
    """

    def tilings(rung: Rung, most: int) -> Iterator[_Tried]:
        if function.derivation:
            yield from _derived_tilings(attempt, rung, most)
            return
        while most and (found := attempt(rung)).facts(Fact.TILING):
            yield found
            asked = (fact for fact, kind in found.rung.asked.items() if kind is Fact.TILING)
            rung, most = replace(rung, false=rung.false.union(asked)), most - 1

    cold = _cold_addresses(indices := Indices(function))
    hot = frozenset(expr.address(param.name) for param in filter(addresses_memory, function.params)) - cold
    irregular, last = replace(by_rows, odd=None), attempt(Rung(frozenset()))
    columns = [by_columns] if Fact.COLUMN_MAJOR in last.rung.asked.values() else []
    # A lone product's operands come first among its accesses, and often just one of them is transposed.
    is_lone = len(indices.having(Opcode.DOT)) == 1
    strides = attempt(by_rows).facts(Fact.ROW_MAJOR)[: 2 * is_lone]
    turned = [replace(by_rows, likely=by_rows.likely | _LAYOUTS, false=frozenset([each])) for each in strides]
    copying = replace(by_rows, odd=hot)
    # Once the operands are copied, the only lengths that the plan asks about are those of the results.
    of_results = {leaf for fact in attempt(copying).facts(Fact.DIVISIBLE) for leaf in expr.leaves_of(fact)}
    others = [*(turned or columns), copying, replace(by_rows, odd=cold | of_results), irregular]
    plain = [by_rows, *turned[1:], *columns, irregular]
    return [
        *tilings(by_rows, _MOST_TILINGS),
        *(each for rung in others for each in tilings(rung, 1)),
        *(attempt(replace(rung, likely=rung.likely - _SIZES)) for rung in plain),
        last,
    ]


def _derived_tilings(attempt: Callable[[Rung], _Tried], rung: Rung, most: int) -> list[_Tried]:
    """All its products large, and each but one, as with many rows; then none, which takes the most launches."""
    large, middling = (replace(rung, size=size) for size in (_LARGE, _MIDDLING))
    if most == 1:
        rungs = [middling if attempt(middling).facts(Fact.TILING) else large]
    else:
        asked = [fact for fact, kind in attempt(large).rung.asked.items() if kind is Fact.TILING]
        others = (replace(large, false=rung.false | {fact}) for fact in asked[::-1][: 2 * (len(asked) > 1)])
        rungs = [large, *others, replace(large, false=rung.false.union(asked)), middling]
    return [found for each in rungs if (found := attempt(each)).facts(Fact.TILING)]


def _size_classes(attempt: Callable[[Rung], _Tried], rung: Rung, kinds: frozenset[Fact]) -> Iterator[_Tried]:
    """Enumerates size classes, by answering each of the cost model's questions of those kinds both ways, yes first."""
    pending: list[tuple[frozenset[Expr], int]] = [(frozenset(), 0)]
    while pending:
        unprofitable, settled = pending.pop()
        yield (found := attempt(replace(rung, false=rung.false | unprofitable)))
        questions = [fact for fact, kind in found.rung.asked.items() if kind in kinds]
        pending += [(unprofitable | {fact}, i + 1) for i, fact in list(enumerate(questions))[settled:]]


def _frame_classes(attempt: Callable[[Rung], _Tried], rung: Rung, most: int) -> list[_Tried]:
    """The first few size classes, and last the class of launches that are too small for any rewrite."""
    found = list(islice(_size_classes(attempt, rung, frozenset({Fact.PROFIT})), most))
    if found[-1].facts(*_SIZES):
        found.append(attempt(replace(rung, likely=rung.likely - _SIZES)))
    return found


def _mishaps(base: _Tried, indices: Indices) -> Iterator[tuple[float, Rung]]:
    """The ways in which a launch can just miss one variant, each with its likelihood."""
    rung = base.rung

    def leaves(kind: Fact) -> list[Expr]:
        return [*dict.fromkeys(leaf for fact in base.facts(kind) for leaf in expr.leaves_of(fact))]

    lengths = _row_lengths(indices)
    for length in dict.fromkeys(lengths.get(leaf, leaf) for leaf in leaves(Fact.DIVISIBLE)):
        pitches = [pitch for pitch in lengths if lengths[pitch] == length]
        yield _ODD_LENGTH, replace(rung, odd=frozenset([length, *pitches]))
    addresses = leaves(Fact.ALIGNED)
    # These rungs have no likelihood of their own. Each serves several mishaps, by dropping every fact that the
    # hottest loops do not need.
    if 0 < len(cold := _cold_addresses(indices).intersection(addresses)) < len(addresses):
        yield 0, replace(rung, odd=cold)
        yield 0, replace(rung, odd=cold, likely=rung.likely - {Fact.APART})
    for address in addresses[: _MOST_MISHAPS // 2]:
        yield _OFFSET_VIEW, replace(rung, odd=frozenset([address]))
    for fact in base.facts(Fact.ROW_MAJOR):
        yield _TRANSPOSED, replace(rung, likely=rung.likely | _LAYOUTS, false=rung.false | {fact})
    for kind in (Fact.APART, Fact.RANGE):
        if base.facts(kind):
            yield _OVERLAP_OR_HUGE, replace(rung, likely=rung.likely - {kind})


def _row_lengths(indices: Indices) -> dict[Expr, Expr]:
    """Maps each descriptor's pitch to its row length.

    In a dense matrix the two are equal, but TMA asks only about the pitch.
    """
    lengths: dict[Expr, Expr] = {}
    for op in indices.having(Opcode.DESCRIPTOR):
        _, shape, strides = descriptor_parts(op)
        if _is_argument(length := indices.host(shape[-1])):
            lengths |= {pitch: length for pitch in map(indices.host, strides[:-1]) if _is_argument(pitch)}
    return lengths


def _is_argument(value: Expr | None) -> TypeGuard[Expr]:
    return isinstance(value, tuple) and value[0] == "arg"


def _cold_addresses(indices: Indices) -> frozenset[Expr]:
    depths: dict[str, int] = {}
    for op in indices.accesses:
        for root in indices.roots(op.operands[0]):
            depths[root.name] = max(depths.get(root.name, 0), len(indices.loops_around(op)))
    deepest = max(depths.values(), default=0)
    return frozenset(expr.address(name) for name, depth in depths.items() if depth < deepest)


def _worth_most(mishaps: Sequence[_Mishap], frame: Sequence[_Tried], room: float) -> list[_Tried]:
    """Greedily picks the mishaps' variants that save most for their size, within `room`.

    Each may serve other mishaps too.
    """
    now = [min(each.slowness_for(mishap.own) for each in frame) for mishap in mishaps]
    offers = {own: [own.slowness_for(mishap.own) for mishap in mishaps] for _, own in mishaps}

    def worth(candidate: _Tried) -> float:
        gains = zip(mishaps, now, offers[candidate], strict=True)
        saved = sum(p * math.log(old / new) for (p, _), old, new in gains if old >= _WORTH_A_RUNG * new)
        return saved / candidate.bulk if candidate.bulk <= room else 0

    chosen = []
    while offers and worth(best := max(offers, key=worth)):
        chosen.append(best)
        room -= best.bulk
        now = list(map(min, now, offers[best]))
    return chosen


def without_needless(plan: Planner, rungs: Sequence[Rung]) -> list[Judge]:
    return _without_needless([_Tried(plan, rung) for rung in rungs])


def _without_needless(candidates: Sequence[_Tried]) -> list[Judge]:
    """Drops redundant variants, and moves any that an earlier, weaker guard would shadow in front of it."""
    kept: list[_Tried] = []
    for new in candidates:
        weaker = next((index for index, old in enumerate(kept) if old.guard <= new.guard), None)
        if weaker is not None:
            # The new variant assumes more than that one, so it is worth having if its code differs.
            if kept[weaker].steps != new.steps and kept[weaker].guard != new.guard:
                kept.insert(weaker, new)
            continue
        # The same code behind a weaker guard makes the variant before it needless.
        while kept and kept[-1].steps == new.steps and new.guard <= kept[-1].guard:
            kept.pop()
        kept.append(new)
    return [each.rung for each in kept]
