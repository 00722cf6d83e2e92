"""The Python interface to the thread pool that runs native steps. `pool_routines.py` says how the pool works."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Protocol

from ...ir.processors import Processor
from .loading import Loaded
from .machine_code import object_file
from .pool_records import LINE, OPENMP_FUNCTIONS, State
from .pool_routines import Routines, address_of, c_string, for_good

_METH_FASTCALL = 0x80


class Reporter(Protocol):
    """Callbacks for a step's prints and faults.

    `arguments` and `tile` are addresses that are valid only during the call.
    """

    def print(self, arguments: int, site: int, program: int, tile: int) -> None: ...

    def fault(self, arguments: int, site: int, program: int, value: int, detail: int) -> None:
        """Raises the fault's exception."""


class Pool:
    """The process's one thread pool, which is never freed.

    A launch first calls `settle` if the thread count is not set.
    """

    def __init__(self, processor: Processor, settle: Callable[[], None]) -> None:
        self._memory = (ctypes.c_int64 * (State.END + LINE))()
        start = -ctypes.addressof(self._memory) % (8 * LINE)
        self._state = (ctypes.c_int64 * State.END).from_buffer(self._memory, start)
        self._settle = settle
        module = Routines(processor, ctypes.addressof(self._state), id(settle)).module
        self._code = Loaded(object_file(module, processor, level=0), "launch")
        for_good(self)
        self._method = (ctypes.c_size_t * 4)(c_string("launch"), self._code.address, _METH_FASTCALL, 0)

    def launcher(self, reporter: Reporter) -> Callable[..., None]:
        """A function that takes the bytes of a `Header` and the arguments, and ignores whatever follows.

        It is a builtin, since a call through ctypes would take longer than a small step.
        """
        kinds = ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        new = ctypes.PYFUNCTYPE(*kinds)(("PyCFunction_NewEx", ctypes.pythonapi))
        return new(self._method, reporter, None)  # type: ignore[no-any-return]

    def set_threads(self, count: int, fewest_borrowed: int, main_thread: int) -> None:
        self._state[State.FEWEST_BORROWED] = fewest_borrowed
        self._state[State.MAIN_THREAD], self._state[State.THREADS] = main_thread, count

    def borrow_from(self, openmp: ctypes.CDLL) -> None:
        addresses = [address_of(getattr(openmp, name)) for name in OPENMP_FUNCTIONS]
        self._state[State.OPENMP : State.OPENMP + len(addresses)] = [*addresses]

    def forget_threads(self) -> None:
        """Resets the pool in the child of a fork, which inherits no threads."""
        ctypes.memset(self._state, 0, 8 * State.TIMES)
