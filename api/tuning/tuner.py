"""Chooses a tuned kernel's settings: from memory, from the stored results, or by trials."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from .. import cache
from ..ir.dtypes import FLOAT_DTYPES
from ..ir.errors import LaunchError, TeenycError
from ..ir.signature import Signature
from ..ir.targets import CPU_CORES, Arch
from ..runtime import cuda, forks
from ..runtime.arguments import (
    OWN_TILES,
    Request,
    Settings,
    checked_settings,
    show_settings,
    spellings,
    without_own_tiles,
)
from ..runtime.arrays import CPU, launch_stream
from ..runtime.code import Choice
from ..runtime.launcher import resolve
from ..runtime.names import respelled
from ..runtime.winners import Winner, card_of, nearest
from . import results
from .tunable import Tunable

MAX_CANDIDATES = 4096


def candidates_of(
    signature: Signature, configs: Iterable[Mapping[str, Any]] | None, choices: Mapping[str, Any]
) -> list[Settings]:
    """Checks what `Kernel.tune` was given."""
    spelled = spellings(signature)
    known = [*(spelled[const.name] for const in signature.consts), "num_warps", "num_stages"]
    for name, values in choices.items():
        if not isinstance(values, Iterable):
            raise ValueError(f"`{name}` takes a list of candidates, not {values!r}")
    candidates = []
    for config, *values in itertools.product([{}] if configs is None else configs, *choices.values()):
        if not isinstance(config, Mapping):
            raise ValueError(f"`configs` is a list of dicts, and has {config!r}")
        if twice := [name for name in config if name in choices]:
            raise ValueError(f"`{twice[0]}` is both in `configs` and a keyword")
        named = {**config, **dict(zip(choices, values, strict=True))}
        named = {respelled(str(name), known): value for name, value in named.items()}
        if unknown := [name for name in named if name not in known]:
            raise ValueError(f"`{signature.name}` has no `{unknown[0]}` to tune; it has {', '.join(known)}")
        try:
            candidates.append(checked_settings(signature, named))
        except LaunchError as refused:
            raise ValueError(str(refused)) from None
        if len(candidates) > MAX_CANDIDATES:
            raise ValueError(f"`{signature.name}` has more candidates than the limit of {MAX_CANDIDATES}")
    if not any(candidates):
        raise ValueError(f"`{signature.name}` has no candidates to tune")
    return _distinct(candidates)


def key_of(signature: Signature, key: Iterable[str]) -> tuple[str, ...]:
    spelled = spellings(signature)
    floats = {*FLOAT_DTYPES, *(generic.name for generic in signature.dtypes)}
    integers = [p.name for p in signature.params if not (p.is_pointer or p.is_list) and p.dtype not in floats]
    known = [spelled[name] for name in integers + [const.name for const in signature.consts]]
    names = [respelled(str(name), known) for name in ([key] if isinstance(key, str) else key)]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"a key of `{signature.name}` names some of {', '.join(known)}, not {unknown[0]!r}")
    return tuple(names)


def _distinct(candidates: Iterable[Settings]) -> list[Settings]:
    return list({tuple(candidate.items()): candidate for candidate in candidates}.values())


def _with_distinct_consts(candidates: Iterable[Settings]) -> list[Settings]:
    """The candidates without those that differ only in warps or stages, which native code does not have."""
    firsts: dict[Hashable, Settings] = {}
    for each in candidates:
        firsts.setdefault(
            frozenset(item for item in each.items() if item[0] not in ("num_warps", "num_stages")), each
        )
    return [*firsts.values()]


class Tuner:
    def __init__(self, code: Tunable, candidates: Sequence[Settings], key: Sequence[str]) -> None:
        self.candidates = candidates
        self._code = code
        self.key, self._filed_as = key, results.name_for(code.signature)
        self._chosen: dict[Hashable, dict[tuple[int, ...], Settings]] = {}
        self._locks = forks.Locks()

    def choose(self, request: Request, may_launch: bool = True) -> Choice:
        chosen, key = (
            self._chosen.setdefault((request.device, *request.fixed.items()), {}),
            request.key(self.key),
        )
        if key not in chosen:
            with self._locks["choosing"]:
                if key not in chosen:
                    settings, is_final = self._decide(request, may_launch)
                    if not is_final:
                        return Choice(settings, None)
                    chosen[key] = settings
        return Choice(chosen[key], chosen.get)

    def _decide(self, request: Request, may_launch: bool) -> tuple[Settings, bool]:
        """The chosen settings, and whether that choice is final."""
        code, fixed, key = self._code, dict(request.fixed), request.values_of(self.key)
        field = _distinct({n: v for n, v in each.items() if n not in fixed} for each in self.candidates)
        if not any(field):
            return {}, True
        if code.options.deterministic or code.sanitize:
            # Timings differ from run to run, and so would the order of a sum.
            return self._first_that_runs(request, field), True
        card, arch = card_of(request)
        target, terms = (
            arch or code.best_processor,
            (card, sorted(fixed.items()), key, field, code.options_key),
        )
        contest = cache.digest(*terms) if arch else cache.digest(*terms, target)
        # A CPU result from an early release does not say what ran it, and serves for every processor.
        for name in dict.fromkeys((contest, cache.digest(*terms))):
            if (stored := results.find(code.file, self._filed_as, name)) and _is_of(stored, field):
                return stored.chosen, True
        if not may_launch:
            return self._stand_in(request, field), False
        if _is_capturing(request):
            warnings.warn(
                f"`{code.name}` cannot be tuned while a CUDA graph is captured: launch it once before",
                stacklevel=1,
            )
            return self._stand_in(request, field), False

        with forks.unforked():
            from .trials import run_trials  # This imports NumPy.

        if (result := run_trials(code, request, self._entrants(request, field, target))) is None:
            return self._first_that_runs(request, field), False
        chosen, seconds, setbacks = result
        if setbacks:
            warnings.warn(
                f"the winner of tuning `{code.name}` is not stored, since these candidates could not be compiled "
                f"as usual: {'; '.join(map(show_settings, setbacks))}. If that lasts, leave them out",
                stacklevel=1,
            )
        else:
            results.save(
                code.file, self._filed_as, contest, Winner(card, arch, fixed, key, dict(chosen)), seconds
            )
        return chosen, True

    def _entrants(self, request: Request, field: Sequence[Settings], arch: Arch) -> Sequence[Settings]:
        """The settings to try.

        The compiler's schedule is the same for any tiles, so it runs once, beside each candidate as written.
        """
        if isinstance(arch, str):
            field = _with_distinct_consts(field)
        for candidate in field:
            # The trials will meet any error again, and report it if no candidate runs.
            with contextlib.suppress(TeenycError):
                call = request.call(candidate)
                sms = cuda.device(request.device).sms if isinstance(arch, int) else CPU_CORES
                if 0 in call.grid or not self._code.is_scheduled(call.config, call.leaves(sms), arch):
                    break
                return [candidate, *({**each, OWN_TILES: True} for each in field)]
        return field

    def _stand_in(self, request: Request, field: Sequence[Settings]) -> Settings:
        code = self._code
        known = [winner for winner in results.newest(code.file, self._filed_as) if _is_of(winner, field)]
        closest = nearest(known, request, self.key)(request.key(self.key))
        return self._first_that_runs(request, [closest, *field] if closest else field)

    def _first_that_runs(self, request: Request, field: Sequence[Settings]) -> Settings:
        failures = []
        for candidate in field:
            try:
                if 0 not in (call := request.call(candidate)).grid:
                    resolve(self._code, call)
                return candidate
            except TeenycError as failure:
                failures.append(failure)
        raise failures[0]


def _is_of(winner: Winner, field: Sequence[Settings]) -> bool:
    return without_own_tiles(winner.chosen) in field


def _is_capturing(request: Request) -> bool:
    if request.device == CPU:
        return False
    device = cuda.device(request.device)
    return device.is_capturing(launch_stream(request.arrays.values(), request.stream, device))
