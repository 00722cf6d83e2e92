"""The pool that native launches share, and how many threads it may use."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from ..backend.cpu.pool import Pool
from ..backend.cpu.pool_records import MOST_THREADS, OPENMP_FUNCTIONS
from ..ir.errors import TeenycError
from ..ir.processors import PROCESSORS
from . import forks
from .processors import runnable

_SIBLINGS = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
_FORKED_WITHOUT_EXEC = 0x40
"""Among Linux's flags of a process."""
_OMP_PAUSE_SOFT = 1


def _setting() -> str:
    return os.environ.get("TEENYC_NUM_THREADS", "").strip()


def thread_count() -> int:
    """How many threads a launch may use, counting the caller's."""
    if not (setting := _setting()):
        return min(len(os.sched_getaffinity(0)), cores_by_quota(), MOST_THREADS)
    if not (setting.isdecimal() and len(setting) < 10 and 1 <= int(setting) <= MOST_THREADS):
        raise TeenycError(f"TEENYC_NUM_THREADS is a whole number from 1 to {MOST_THREADS}, not {setting!r}")
    return int(setting)


@functools.cache
def cores_by_quota(groups: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """The tightest limit on this process's control group and those above it, rounded up."""
    cores = MOST_THREADS
    for files in _quota_files(groups, root):
        # Most are missing, or say `max` or -1 for no limit.
        with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def _quota_files(groups: Path, root: Path) -> Iterator[list[Path]]:
    """The files that may hold a CPU quota.

    In a container only the top of the path exists, and is the container's own group.
    """
    with contextlib.suppress(OSError, ValueError):
        for line in groups.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                if not controllers:
                    yield [root / folder / "cpu.max"]
                elif "cpu" in controllers.split(","):
                    yield [root / "cpu" / folder / f"cpu.cfs_{name}_us" for name in ("quota", "period")]


@functools.cache
def _physical_cores(cpus: frozenset[int]) -> int:
    """The number of physical cores among those CPUs, which is torch's default number of threads."""
    try:
        return len({Path(_SIBLINGS.format(cpu)).read_text() for cpu in cpus})
    except OSError:
        return len(cpus)


@functools.cache
def _pool() -> Pool:
    made = Pool(PROCESSORS[runnable()[-1]], recount)
    os.register_at_fork(after_in_child=made.forget_threads)
    return made


def pool() -> Pool:
    with forks.unforked():
        return _pool()


def recount() -> None:
    """Reads the number of threads again, for all launches from now on."""
    count = thread_count()
    fewest_borrowed = count if _setting() else min(count, _physical_cores(frozenset(os.sched_getaffinity(0))))
    pool().set_threads(count, fewest_borrowed, threading.main_thread().ident or 0)


@functools.cache
def borrow_from_torch() -> None:
    """Lets launches on torch's tensors use torch's threads, if they are GNU OpenMP's.

    A forked child would wait for ever for the threads that its parent had. So a child borrows none, and a parent ends
    them before it forks, since teenyc may have been what started them.
    """
    openmp = ctypes.CDLL(None)
    has_all = all(hasattr(openmp, name) for name in (*OPENMP_FUNCTIONS, "omp_pause_resource_all"))
    if has_all and not hasattr(openmp, "__kmpc_fork_call") and not _may_be_forked():
        pool().borrow_from(openmp)
        parent = os.getpid()
        os.register_at_fork(
            before=lambda: os.getpid() == parent and openmp.omp_pause_resource_all(_OMP_PAUSE_SOFT)
        )


def _may_be_forked() -> bool:
    """Whether this process may be a fork with no exec. A sandbox may show no flags at all, which counts as yes."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (OSError, ValueError, IndexError):
        return True
    return not flags or bool(flags & _FORKED_WITHOUT_EXEC)
