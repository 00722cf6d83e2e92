"""Copies of arrays that lie against a page which may not be touched."""

import ctypes
import mmap
from contextlib import contextmanager

import numpy as np
from numpy.lib.array_utils import byte_bounds

_CANARY = 0xA5
_GUARD = 16 * mmap.PAGESIZE
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(size):
    """Whole pages of at least that many bytes, between guards. They are full of canaries."""
    size += -size % mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, size + 2 * _GUARD, mmap.MAP_PRIVATE), np.uint8)
    for start in (0, _GUARD + size):
        assert _mprotect(whole.ctypes.data + start, _GUARD, 0) == 0
    whole[_GUARD : _GUARD + size] = _CANARY
    return whole[_GUARD : _GUARD + size]


def _bytes_at(low, high):
    return np.frombuffer((ctypes.c_uint8 * (high - low)).from_address(low), np.uint8)


def _stretches(arrays):
    """Arrays that overlap share one."""
    stretches = []
    for low, high in sorted(map(byte_bounds, arrays)):
        if stretches and low < stretches[-1][1]:
            low, high = stretches[-1][0], max(high, stretches.pop()[1])
        stretches.append((low, high))
    return stretches


@contextmanager
def guarded(args, at_end=True, alignment=16):
    """The arguments, with each NumPy array moved to end at a guard, or to start at one. They are copied back after.

    Arrays keep their strides, their overlap and their address modulo `alignment`, which may leave a few canaries
    between them and the guard.
    """
    items = (item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg]))
    arrays = [item for item in items if isinstance(item, np.ndarray) and item.size]
    moves = []
    for low, high in _stretches(arrays):
        pages = fenced(high - low + alignment)
        start = len(pages) - (high - low) - -high % alignment if at_end else low % alignment
        pages[start : start + high - low] = _bytes_at(low, high)
        moves.append((low, high, pages, start))

    def moved(array):
        if isinstance(array, list | tuple):
            return type(array)(map(moved, array))
        if not (isinstance(array, np.ndarray) and array.size):
            return array
        low, _, pages, start = next(move for move in moves if move[0] <= array.ctypes.data < move[1])
        copy = np.ndarray(array.shape, array.dtype, pages, start + array.ctypes.data - low, array.strides)
        copy.flags.writeable = array.flags.writeable
        return copy

    try:
        yield [moved(arg) for arg in args]
    finally:
        for low, high, pages, start in moves:
            inside = pages[start : start + high - low]
            if (inside != _bytes_at(low, high)).any():
                _bytes_at(low, high)[:] = inside
            inside[:] = _CANARY
            assert (pages == _CANARY).all(), "memory outside the arguments was written"
