"""The calling convention of a step that was compiled for a CPU.

    int32_t step(const int64_t *arguments, int64_t first, int64_t end, int64_t *worker, void *workspace);

The function runs programs `first` to `end - 1` in order, and returns an `Outcome`. Programs are numbered with x
changing fastest. It starts no thread, allocates nothing, and calls only the worker's two callbacks.

`arguments` has the grid's three sizes, then each parameter of the step's IR. A pointer takes three words: its
address, how many elements it may reach below that, and how many from there up. A scalar is in the low bytes of one
word. A list takes three: the address of its items, the address of its members' extents (or 0), and its length.

Each thread has its own `worker`, an array that `Worker` indexes, and its own `workspace`, which holds large tiles.

In the step's `Binary`, `image` is a self-contained ELF object, and `scratch_bytes` is the size of the workspace.
`threads` is `IN_ORDER` or `ANY_THREADS`.
"""

from enum import IntEnum

WORKSPACE_ALIGNMENT = 64
ANY_THREADS = 0
IN_ORDER = 1
"""One thread must run all programs in order, since they print, wait for each other, or depend on the order of atomics.
"""


class Outcome(IntEnum):
    DONE = 0
    FAULT = 1
    STOPPED = 2


class Worker(IntEnum):
    """The words of a `worker`.

    The launcher sets the first two to a callback or to 0, and a step that faults sets the rest.
    """

    POLL = 0
    """`int32_t poll(int64_t *worker)`, which a long run calls every few milliseconds.

    A nonzero result stops the step.
    """
    PRINT = 1
    """`void print(int64_t *worker, int64_t site, int64_t program, const void *tile)`. The tile is row-major."""
    SITE = 2
    """The op that faulted, by its place in `Function.walk()`."""
    PROGRAM = 3
    VALUE = 4
    """An access's element, a division's dividend, a gather's or a list's index, or the number that breaks a hint."""
    DETAIL = 5
    """The position of an access's buffer among the parameters, a division's divisor, or a hint's axis.

    For a member of a list, the position's high half has the index."""
