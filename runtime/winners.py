"""What tuning chose, and how a package picks among those choices."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from ..ir.errors import LaunchError
from ..ir.signature import Signature
from . import cuda
from .arguments import Config, Request, Settings, config_of, show_settings, spellings
from .arrays import CPU
from .kernel import Choice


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


def nearest(winners: Iterable[Winner], request: Request) -> Winner | None:
    """Of the winners that have the request's own settings, the one from the closest card and key."""
    card, arch = card_of(request)

    def distance(winner: Winner) -> tuple[bool, bool, bool, float]:
        ratios = [
            abs(math.asinh(value) - math.asinh(winner.key[name]))  # Like a logarithm, with room for 0.
            for name, value in request.values_of(winner.key).items()
        ]
        return winner.card != card, winner.arch != arch, not winner.arch, sum(ratios)

    matching = [w for w in winners if request.fixed.items() <= (w.chosen | w.fixed).items()]
    return min(matching, key=distance, default=None)


class Pretuned:
    """Chooses among the winners that a package was built with."""

    def __init__(self, signature: Signature, winners: Sequence[Winner]) -> None:
        self._signature = signature
        # What one winner was given and another chose is optional for both.
        optional = {name for winner in winners for name in winner.chosen} | {"num_warps", "num_stages"}
        self._winners = [
            winner._replace(chosen=winner.chosen | {n: v for n, v in winner.fixed.items() if n in optional})
            for winner in winners
        ]
        distinct = {show_settings(winner.chosen): winner.chosen for winner in self._winners}
        self.key: Collection[str] = {name for winner in winners for name in winner.key}
        self.candidates: Sequence[Settings] = [*distinct.values(), {}]

    def choose(self, request: Request) -> Choice:
        if winner := nearest(self._winners, request):
            return Choice(winner.chosen)
        spelled = spellings(self._signature)
        if all(spelled[c.name] in request.fixed or c.default is not None for c in self._signature.consts):
            return Choice({})
        tuned_for = dict.fromkeys(show_settings(winner.chosen | winner.fixed) for winner in self._winners)
        raise LaunchError(
            f"`{self._signature.name}` was not tuned for {show_settings(request.fixed)}; the package has "
            f"{'; '.join(tuned_for)}. Launch it once through `teenyc.load`, then run `teenyc compile --tuned`"
        )
