"""The CPU itself, as a device that host programs run machine code on."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import struct
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, NoReturn

from ..backend.cpu.loading import Loaded
from ..backend.cpu.pool_records import Header
from ..backend.host.program import Argument, Encode, Parameter, Pointer, RunStep, Table, TakeScratch, Upload
from ..backend.host.python import Run, defined, listed
from ..ir.errors import LaunchError
from ..ir.plans import Binary
from ..ir.targets import CPU_CORES, Target
from . import forks, threads

if TYPE_CHECKING:
    from ..ir.diagnostics import Source
    from .native_wording import Wording

_ELEMENTS_A_NANOSECOND = 4
"""The assumed rate at which a step goes through its buffers, for a first guess at its time."""
_HUGE_PAGE = 2**21
_LARGEST_KEPT_SCRATCH = 2**28
_FORMATS = {"u64": "Q", "f16": "e6x", "bf16": "2s6x", "f32": "f4x", "f64": "d"}
# A bound method is quicker to make than a closure. Without late values, a launch runs no Python of ours.
_PREPARE = """\
def prepare(x, y, z, {early}):
    return MethodType(launch, pack({header}{sizes}x, y, z, {arguments}))
"""
_PREPARE_WITH_LATE = """\
def run(known, stream, {late}):
    sizes, guess, x, y, z, {early} = known{lists}
    launch(pack({header}sizes, guess, x, y, z, {arguments}))
def prepare(x, y, z, {early}):
    return MethodType(run, ({sizes}x, y, z, {early}))
"""
_READ_LIST = """
    {0}_extents = {0}.extent_table
    sizes, guess = hash((sizes, {0}.extents)), guess + sum({0}.extents) // elements_a_nanosecond"""

_loaded: weakref.WeakValueDictionary[bytes, Loaded] = weakref.WeakValueDictionary()
_free_scratch: deque[tuple[int, int, mmap.mmap]] = deque()
"""Scratch blocks for reuse, each as its size, address and owner.

Faulting in fresh pages would cost more than many launches.
"""


def _new_scratch(size: int) -> tuple[int, int, mmap.mmap]:
    """A new scratch block, with room to grow. That room takes no memory until it is touched."""
    room = max(1 << size.bit_length(), _HUGE_PAGE) if size < _LARGEST_KEPT_SCRATCH else size
    try:
        block = mmap.mmap(-1, room, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise LaunchError(f"there is no room for {size} bytes of scratch memory") from None
    if size >= _HUGE_PAGE:
        with contextlib.suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    return room, ctypes.addressof(ctypes.c_char.from_buffer(block)), block


def _with_scratch(size: int, steps: Run, *values: Any) -> None:
    try:
        block = _free_scratch.pop()
    except IndexError:
        block = _new_scratch(size)
    if block[0] < size:
        block = _new_scratch(size)
    try:
        steps(block[1], *values)
    finally:
        if block[0] <= _LARGEST_KEPT_SCRATCH:
            _free_scratch.append(block)


def _upper_half(number: float) -> bytes:
    return struct.pack("=f", number)[2:]


def _address_of(table: bytes) -> int | None:
    return ctypes.c_void_p.from_buffer(ctypes.c_char_p(table)).value


class _Step:
    """Keeps a step's code loaded, and formats its faults and prints. Only the formatting imports the IR and NumPy."""

    def __init__(self, step: RunStep, sources: Callable[[], Sequence[Source]]) -> None:
        binary = step.code
        assert isinstance(binary, Binary)
        self._step, self._sources = step, sources
        with forks.unforked():
            self.code = _loaded.get(binary.image) or Loaded(binary.image, binary.symbol)
            _loaded[binary.image] = self.code

    @functools.cached_property
    def _wording(self) -> Wording:
        with forks.unforked():
            from .native_wording import Wording

            return Wording(self._step, self._sources())

    def fault(self, arguments: int, site: int, program: int, value: int, detail: int) -> NoReturn:
        raise self._wording.fault(arguments, site, program, value, detail)

    def print(self, arguments: int, site: int, program: int, tile: int) -> None:
        self._wording.print(arguments, site, program, tile)


class Native:
    checks_bounds = True

    def __init__(self, processor: str, sources: Callable[[], Sequence[Source]], is_torchs: bool) -> None:
        self.target, self._sources = Target(processor, CPU_CORES), sources
        self._is_torchs = is_torchs
        threads.recount()
        if is_torchs:
            threads.borrow_from_torch()

    def scratch(self, take: TakeScratch) -> Callable[..., None]:
        return _with_scratch

    def encoder(self, encode: Encode) -> NoReturn:
        raise AssertionError("a native plan has no descriptors")

    def uploader(self, upload: Upload) -> NoReturn:
        raise AssertionError("native code reads the lists themselves")

    def step(self, step: RunStep, early: Sequence[Argument], late: Sequence[Argument]) -> Callable[..., Run]:
        binary = step.code
        assert isinstance(binary, Binary)
        own = _Step(step, self._sources)
        names = {argument: f"value{number}" for number, argument in enumerate([*early, *late])}
        packings = [_packing(each, names[each]) for each in step.arguments]
        extents = [f"{names[each]}[2]" for each in early if isinstance(each, Pointer)]
        integers = [names[each] for each in early if not isinstance(each, Pointer)]
        text = (_PREPARE_WITH_LATE if late else _PREPARE).format(
            early=listed(map(names.__getitem__, early)),
            late=listed(map(names.__getitem__, late)),
            header=f"{own.code.address}, {binary.scratch_bytes}, {binary.threads}, {self._is_torchs:d}, ",
            sizes=f"hash(({own.code.address}, x, y, z, {listed(extents + integers)})), "
            f"({' + '.join(extents) or 0}) // {_ELEMENTS_A_NANOSECOND}, ",
            lists="".join(_READ_LIST.format(names[each]) for each in late if isinstance(each, Table)),
            arguments="".join(values for _, values in packings),
        )
        scope = {
            "launch": threads.pool().launcher(own),
            "pack": struct.Struct(f"={len(Header) + 3}q{''.join(format_ for format_, _ in packings)}").pack,
            "MethodType": MethodType,
            "upper_half": _upper_half,
            "address_of": _address_of,
            "elements_a_nanosecond": _ELEMENTS_A_NANOSECOND,
        }
        return defined("prepare", [text], scope, "native launch")  # type: ignore[no-any-return]


def _packing(argument: Argument, name: str) -> tuple[str, str]:
    """An argument's format for `struct`, and the Python code for the values that fill it."""
    if isinstance(argument, Pointer):
        return "Q2q", f"{name}[0], {name}[1], {name}[2], "
    if isinstance(argument, Table):
        return "2Qq", f"address_of({name}.table), address_of({name}_extents), len({name}.values), "
    dtype = argument.dtype if isinstance(argument, Parameter) else "i64"
    return _FORMATS.get(dtype, "q"), f"upper_half({name}), " if dtype == "bf16" else f"{name}, "
