"""Decides what runs CPU arrays, from `cpu=`, `TEENYC_CPU`, and the code that this machine can run."""

from __future__ import annotations

import functools
import os
import sys
import warnings

from ..ir.errors import TeenycError
from ..ir.processors import PROCESSORS
from . import forks

NATIVE, REFERENCE = "native", "reference"


def cpu_setting(given: str | None = None) -> str:
    """`native`, `reference`, or the name of the best processor to use. It imports nothing."""
    machine = os.uname().machine
    known = [NATIVE, REFERENCE, *(name for name, each in PROCESSORS.items() if each.machine == machine)]
    if given is not None and given not in known:
        raise ValueError(f"`cpu` is one of {', '.join(known)}, not {given!r}")
    if (default := os.environ.get("TEENYC_CPU") or NATIVE) not in known:
        raise TeenycError(f"TEENYC_CPU is one of {', '.join(known)}, not {default!r}")
    return default if given is None or (given == NATIVE and default != REFERENCE) else given


@functools.cache
def runnable(setting: str = NATIVE) -> tuple[str, ...]:
    """The processors whose code this machine runs and the setting allows, the best first."""
    if setting == REFERENCE or sys.platform != "linux":
        return ()
    with forks.unforked():
        try:
            from ..backend.cpu.loading import is_runnable
        except ImportError as missing:  # As after `pip install --no-deps`.
            warnings.warn(
                f"CPU arrays run on the slow executor, since native code needs llvmlite: {missing}",
                stacklevel=1,
            )
            return ()

        names = [*PROCESSORS]
        allowed = names if setting == NATIVE else names[names.index(setting) :]
        return tuple(name for name in allowed if is_runnable(PROCESSORS[name]))
