"""What tuning chose, and how a package picks among those choices."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from ..ir.errors import LaunchError
from ..ir.signature import Signature
from . import cuda
from .arguments import Config, Request, Settings, config_of, params_among, show_settings, spellings
from .arrays import CPU
from .code import Choice


class Winner(NamedTuple):
    card: str
    arch: int
    """0 for the CPU."""
    fixed: dict[str, bool | int | str]
    """The dtype parameters, and the settings that were not tuned."""
    key: dict[str, int]
    chosen: dict[str, bool | int | str]

    def config(self, signature: Signature) -> Config:
        return config_of(signature, self.chosen | self.fixed)

    def to_json(self) -> dict[str, Any]:
        return self._asdict()

    @staticmethod
    def from_json(data: dict[str, Any]) -> Winner:
        key = {name: int(value) for name, value in dict(data["key"]).items()}
        return Winner(str(data["card"]), int(data["arch"]), dict(data["fixed"]), key, dict(data["chosen"]))


def card_of(request: Request) -> tuple[str, int]:
    if request.device == CPU:
        return "cpu", 0
    device = cuda.device(request.device)
    return device.name, device.arch


def nearest(
    winners: Iterable[Winner], request: Request, keywords: Collection[str]
) -> Callable[[tuple[int, ...]], Settings | None]:
    """Maps `request.key(keywords)` to the winner of the closest card and key that has the request's own settings."""
    card, arch = card_of(request)

    def remoteness(winner: Winner) -> tuple[bool, bool, bool]:
        return winner.card != card, winner.arch != arch, not winner.arch

    matching = [w for w in winners if request.fixed.items() <= (w.chosen | w.fixed).items()]
    least = min(map(remoteness, matching), default=None)
    names = [spellings(request.signature)[name] for name in params_among(request.signature, keywords)]
    # Keys are compared by asinh, which is like a logarithm with room for 0.
    points = [
        (
            sum(
                abs(math.asinh(int(v)) - math.asinh(w.key[n])) for n, v in request.fixed.items() if n in w.key
            ),
            [(place, math.asinh(w.key[name])) for place, name in enumerate(names) if name in w.key],
            w.chosen,
        )
        for w in matching
        if remoteness(w) == least
    ]

    def chosen_for(key: tuple[int, ...]) -> Settings | None:
        point, best, shortest = [*map(math.asinh, key)], None, math.inf
        for distance, own, chosen in points:
            for place, value in own:
                distance += abs(point[place] - value)
            if distance < shortest:
                best, shortest = chosen, distance
        return best

    return chosen_for


class Pretuned:
    """Chooses among the winners that a package was built with."""

    def __init__(self, signature: Signature, winners: Sequence[Winner]) -> None:
        self._signature = signature
        # A setting that one winner was given and another chose is optional for both.
        optional = {name for winner in winners for name in winner.chosen} | {"num_warps", "num_stages"}
        self._winners = [
            winner._replace(chosen=winner.chosen | {n: v for n, v in winner.fixed.items() if n in optional})
            for winner in winners
        ]
        distinct = {show_settings(winner.chosen): winner.chosen for winner in self._winners}
        self.key: Sequence[str] = sorted({name for winner in winners for name in winner.key})
        self.candidates: Sequence[Settings] = [*distinct.values(), {}]

    def choose(self, request: Request, may_launch: bool = True) -> Choice:
        recall = nearest(self._winners, request, self.key)
        if (chosen := recall(request.key(self.key))) is not None:
            return Choice(chosen, recall)
        spelled = spellings(self._signature)
        if all(spelled[c.name] in request.fixed or c.default is not None for c in self._signature.consts):
            return Choice({}, lambda key: {})
        tuned_for = dict.fromkeys(show_settings(winner.chosen | winner.fixed) for winner in self._winners)
        raise LaunchError(
            f"`{self._signature.name}` was not tuned for {show_settings(request.fixed)}; the package has "
            f"{'; '.join(tuned_for)}. Launch it once through `teenyc.load`, then run `teenyc compile --tuned`"
        )
