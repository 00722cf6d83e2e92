"""Ways to spread even the smallest native launch over threads. The launcher itself would keep it on one."""

import ctypes
import functools
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from teenyc.backend.cpu import pool_routines
from teenyc.backend.cpu.pool_records import Header
from teenyc.ir.native import IN_ORDER, WORKSPACE_ALIGNMENT, Outcome, Worker
from teenyc.runtime import threads
from tests.guard_pages import fenced

_THREADS = 4
_STEP = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p
)
_build_pool = threads._pool.__wrapped__


@functools.cache
def _eager_pool():
    with mock.patch.multiple(pool_routines, _WORTH_SHARING=0, _WORK_FOR_A_THREAD=1, _WORTH_STARTING=0):
        return _build_pool()


def _on_pool(count, reporter, call):
    _eager_pool().set_threads(count, count, 0)
    _eager_pool().launcher(reporter)(call)


def _shuffled(reporter, call):
    """Ranges of programs in any order, each with a workspace that holds NaNs and ends at a guard page."""
    *header, x, y, z = struct.unpack_from(f"{len(Header) + 3}q", call)
    programs, rng = x * y * z, random.Random(x)
    cuts = [] if header[Header.THREADS] == IN_ORDER else rng.sample(range(programs), min(programs, 12))
    ends = sorted({0, *cuts, programs})
    size = header[Header.WORKSPACE_BYTES]
    size += -size % WORKSPACE_ALIGNMENT

    step, arguments = (
        _STEP(header[Header.STEP]),
        np.frombuffer(call, np.int64)[len(header) :].ctypes.data,
    )

    def run(part):
        worker, pages = np.zeros(len(Worker), np.int64), fenced(size + 1)
        pages[:] = 0xFF
        workspace = pages.ctypes.data + len(pages) - size
        outcome = step(arguments, ends[part], ends[part + 1], worker.ctypes.data, workspace)
        return tuple(worker[Worker.SITE :].tolist()) if outcome == Outcome.FAULT else None

    with ThreadPoolExecutor(_THREADS) as team:
        faults = list(filter(None, team.map(run, rng.sample(range(len(ends) - 1), len(ends) - 1))))
    if faults:
        reporter.fault(arguments, *min(faults, key=lambda words: words[Worker.PROGRAM - Worker.SITE]))


SPREADS = {
    "on one thread": functools.partial(_on_pool, 1),
    "on the pool's threads": functools.partial(_on_pool, _THREADS),
    "in shuffled ranges": _shuffled,
}


@contextmanager
def spreading():
    """Kernels that are first launched within this run by whichever of `SPREADS` is then its `spread`."""
    stand_in = SimpleNamespace(
        launcher=lambda reporter: lambda call, *_: stand_in.spread(reporter, call),
        set_threads=lambda *_: None,
    )
    with mock.patch.object(threads, "_pool", lambda: stand_in):
        yield stand_in
