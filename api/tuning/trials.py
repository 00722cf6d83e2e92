"""Compiles a tuned kernel's candidates, checks them against each other, and times them."""

from __future__ import annotations

import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..executor.values import NUMPY_DTYPES
from ..ir.codes import Code
from ..ir.dtypes import FLOAT_DTYPES, FLOAT_FORMATS, DType
from ..ir.errors import CompileError, KernelFault, TeenycError
from ..ir.lists import parameter_of
from ..ir.plans import Variant
from ..runtime.arguments import Call, Request, Settings, show_settings, without_own_tiles
from ..runtime.arrays import CPU
from ..runtime.launcher import resolve
from .tunable import Tunable
from .workbench import Workbench, open_workbench

# For each round: how many runs a candidate gets, and how many times the best one's time it may take and still stay
# in.
_ROUNDS = ((2, 2.0), (6, 1.15), (20, 1.04), (40, 1.0))
_SECONDS_A_ROUND = 0.03
"""The time for each candidate in a round. A slow one gets fewer runs, but at least one."""

# These are wider than two results of one instance would need, since block sizes change the order of sums.
_TOLERANCES = {"f64": 1e-9, "f32": 1e-4, "f16": 4e-3, "bf16": 3e-2}
_DOT_TOLERANCE = 4e-3
_CHUNK = 2**20
_BAR_WIDTH = 24

Outputs = dict[str, np.ndarray[Any, Any]]
"""The bytes of each written argument."""


@dataclass
class _Candidate:
    settings: Settings
    run: Callable[[], None]
    seconds: list[float] = field(default_factory=list)

    @property
    def time(self) -> float:
        """The lower quartile of the times, since noise only ever slows a run."""
        return sorted(self.seconds)[(len(self.seconds) - 1) // 4]


class Outcome(NamedTuple):
    winner: Settings
    seconds: float
    setbacks: list[Settings]
    """The candidates that did not get a fair trial: the compiler fell back on plainer code, or had no room."""


def _had_no_room(failure: BaseException | None) -> bool:
    return isinstance(failure, CompileError) and failure.diagnostics[0].code is Code.NO_ROOM


def run_trials(code: Tunable, request: Request, entrants: Sequence[Settings]) -> Outcome | None:
    """The fastest of the candidates that agree. None if the launch is empty."""
    name, failures = code.signature.name, list[TeenycError]()

    def attempt(action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except TeenycError as failure:
            failures.append(failure)
            return None

    # The user's grid function runs on the user's thread.
    calls = [(each, call) for each in entrants if (call := attempt(request.call, each))]
    if any(0 in call.grid for _, call in calls):
        return None
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "teenyc-tuning")
    try:
        # The largest tiles take longest, so they start first.
        by_size = sorted(calls, key=lambda each: -math.prod(int(value) for value in each[0].values()))
        pending = {call.config: pool.submit(resolve, code, call) for _, call in by_size}
        for done, _ in enumerate(as_completed(pending.values())):
            _show_progress(f"tuning {name}", done + 1, len(pending))
        compiled = []
        for settings, call in calls:
            if resolved := attempt(pending[call.config].result):
                compiled.append((settings, call, resolved))
        if not compiled:
            raise failures[0]
        written = {each for _, call, _ in compiled for each in code.contract(call.config).written}
        with open_workbench(request, written) as bench:
            runs = [
                (settings, attempt(bench.prepare, call, *resolved)) for settings, call, resolved in compiled
            ]
            candidates = [_Candidate(settings, run) for settings, run in runs if run]
            if not candidates:
                raise failures[0]
            tolerance = _tolerance(compiled[0][1], [variant for _, _, (_, variant) in compiled])
            best = _fastest(bench, _in_agreement(request, bench, candidates, tolerance))
        setbacks = [
            settings
            for settings, call in calls
            if code.has_stopgap(call.config) or _had_no_room(pending[call.config].exception())
        ]
        return Outcome(best.settings, best.time, setbacks)
    finally:
        pool.shutdown(cancel_futures=True)
        _show_progress("", 0, 0)


def _show_progress(label: str, done: int, total: int) -> None:
    """Draws the progress bar on a terminal. With a total of 0 it clears the line."""
    if sys.stderr and sys.stderr.isatty():
        bar = f"{label} [{'#' * (_BAR_WIDTH * done // total):{_BAR_WIDTH}}] {done}/{total}" if total else ""
        print(f"\r\x1b[K{bar}", end="", file=sys.stderr, flush=True)


def _tolerance(call: Call, variants: Iterable[Variant]) -> float:
    floats = {dtype for name, dtype in call.dtypes.items() if name in call.arrays and dtype in FLOAT_DTYPES}
    floats -= {
        DType.F8E4M3,
        DType.F8E5M2,
    }  # Nothing is computed in these dtypes, so only their own buffers are coarse.
    tolerance = max((_TOLERANCES[dtype] for dtype in floats), default=0.0)
    has_dot = any(re.search(r"= dot\b", step.ir) for each in variants for step in each.plan.steps)
    return max(tolerance, _DOT_TOLERANCE) if has_dot and floats != {"f64"} else tolerance


def _in_agreement(
    request: Request, bench: Workbench, candidates: Sequence[_Candidate], tolerance: float
) -> list[_Candidate]:
    """The largest group that gives one result. Of equal groups, the one that was listed first."""

    def first_difference(a: Outputs, b: Outputs) -> str | None:
        return next(
            (n for n in a if not _agree(a[n], b[n], DType(request.dtypes[parameter_of(n)]), tolerance)), None
        )

    groups: list[tuple[Outputs, list[_Candidate]]] = []
    faults: list[tuple[_Candidate, KernelFault]] = []
    for candidate in candidates:
        try:
            outputs = bench.outputs_of(candidate.run)
        except KernelFault as fault:
            if request.device != CPU:  # A fault has destroyed the CUDA context.
                raise KernelFault(f"while trying {show_settings(candidate.settings)}: {fault}") from None
            faults.append((candidate, fault))
            continue
        members = next((members for first, members in groups if not first_difference(first, outputs)), None)
        if members is None:
            groups.append(({name: data.copy() for name, data in outputs.items()}, members := []))
        members.append(candidate)
    if not groups:
        raise faults[0][1]

    # A candidate that ran with its own tiles and with the compiler's schedule has one vote.
    expected, majority = max(
        groups,
        key=lambda group: len({frozenset(without_own_tiles(each.settings).items()) for each in group[1]}),
    )
    reports = [f"{show_settings(candidate.settings)} faults: {fault}" for candidate, fault in faults]
    reports += [
        f"{show_settings(candidate.settings)} disagrees with {show_settings(majority[0].settings)} "
        f"on `{first_difference(expected, outputs)}`"
        for outputs, members in groups
        if members is not majority
        for candidate in members
    ]
    if reports:
        lines = "".join(f"\n  {report}" for report in reports)
        warnings.warn(f"tuning `{request.signature.name}` left out candidates:{lines}", stacklevel=1)
    return majority


def _agree(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any], dtype: DType, tolerance: float) -> bool:
    """Whether two outputs agree.

    Errors are relative to the largest value that differs, since unwritten memory may hold anything.
    """
    if not dtype.is_float:
        return np.array_equal(a, b)
    if dtype.is_fp8:
        tolerance = 2.0 ** (1 - FLOAT_FORMATS[dtype].digits)
    bits = f"u{dtype.bytes}"
    a, b, error, scale = a.view(bits), b.view(bits), 0.0, 0.0
    for start in range(0, len(a), _CHUNK):
        pair = a[start : start + _CHUNK], b[start : start + _CHUNK]
        differs = pair[0] != pair[1]
        if not differs.any():
            continue
        # Equal elements become 0, which is several times quicker than picking out the others.
        x, y = (
            (each * differs).view(NUMPY_DTYPES[dtype]).astype("f8" if dtype == "f64" else "f4", copy=False)
            for each in pair
        )
        with np.errstate(all="ignore"):
            distance = np.abs(x - y)
        if not np.isfinite(largest := distance.max()):
            both_nan = np.isnan(x) & np.isnan(y)
            x, largest = np.where(both_nan, 0, x), np.where(both_nan, 0, distance).max()
            if not np.isfinite(largest):
                return False
        error, scale = max(error, float(largest)), max(scale, float(x.max()), -float(x.min()))
    return error <= tolerance * scale


def _fastest(bench: Workbench, candidates: list[_Candidate]) -> _Candidate:
    for runs, margin in _ROUNDS:
        if candidates[0].seconds:
            runs = max(1, min(runs, int(_SECONDS_A_ROUND / max(candidates[0].time, 1e-9))))
        # Interleave the candidates, so that a change of clock speed affects all alike.
        order = candidates * runs
        for candidate, seconds in zip(order, bench.time([each.run for each in order]), strict=True):
            candidate.seconds.append(seconds)
        ranked = sorted(candidates, key=lambda candidate: candidate.time)
        candidates = [candidate for candidate in ranked if candidate.time <= margin * ranked[0].time]
        if len(candidates) == 1:
            break
    return candidates[0]
