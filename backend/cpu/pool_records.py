"""The layouts of the shared records through which Python and the pool's threads communicate."""

from enum import IntEnum

from ...ir.native import Worker

MOST_THREADS = 1024
OPENMP_FUNCTIONS = ("omp_get_max_threads", "omp_get_thread_num", "GOMP_parallel_start", "GOMP_parallel_end")
LINE = 16
"""The spacing, in words, that avoids false sharing: two cache lines, which some processors fetch together."""
TIME_SLOTS = 1024
STOP = -1


class Header(IntEnum):
    """The words that come before a step's arguments."""

    STEP = 0
    WORKSPACE_BYTES = 1
    THREADS = 2
    """`ANY_THREADS` or `IN_ORDER`."""
    MAY_BORROW = 3
    SIZES = 4
    """A hash that is the same for launches that should take equally long."""
    GUESS = 5
    """An estimate of the launch's work in nanoseconds, used until a launch of these sizes has been timed."""


class State(IntEnum):
    """The words of the pool. They are all 0 in a new process."""

    THREADS = 0
    MAIN_THREAD = 1
    FEWEST_BORROWED = 2
    """The smallest OpenMP team that is worth borrowing. A smaller one would leave too many cores idle."""
    OPENMP = 3
    """The addresses of `OPENMP_FUNCTIONS`, or zeros."""
    IS_BUSY = LINE
    STARTED = LINE + 1
    LACKED = LINE + 2
    OFFERS = 2 * LINE
    """Counts the jobs that have been offered. Idle helpers sleep on this word."""
    JOB = 2 * LINE + 1
    """The current job, or 0 once no more helpers may join it."""
    TEAM = 2 * LINE + 2
    SLEEPERS = 2 * LINE + 3
    """Each sleeper sets the highest bit of its number, so that a small team need not wake all."""
    INSIDE = 3 * LINE
    """How many helpers may be touching the job. The caller sleeps on it."""
    CALLER_SLEEPS = 3 * LINE + 1
    SPENT = 3 * LINE + 2
    PARTS = 4 * LINE
    """A cache line for each member of the team: the next program of its part, and the part's end."""
    TIMES = PARTS + MOST_THREADS * LINE
    """A hash table of `Header.SIZES`, and the work that such a step last took."""
    END = TIMES + 2 * TIME_SLOTS


class Job(IntEnum):
    """One run of a step, on the caller's stack.

    Its first words record the lowest faulting program, laid out as in `Worker`.
    """

    HEADER = len(Worker)
    PYTHON_THREAD = HEADER + 1
    NEXT = HEADER + 2
    """The next program to run, while the caller is still working alone."""
    LIMIT = HEADER + 3
    """Programs from this number on need not run. It is the grid's size, the lowest program that faulted, or `STOP`."""
    TEAM = HEADER + 4
    LEAST_RANGE = HEADER + 5
    FAULT_LOCK = HEADER + 6
    LAST_LOOK = HEADER + 7
    REPORTER = HEADER + 8
    HAS_BORROWED = HEADER + 9
    FLOAT_MODE = HEADER + 10
    """The calling thread's floating-point mode."""
    END = HEADER + 11


class Member(IntEnum):
    """The words that follow a `Worker`'s."""

    JOB = len(Worker)
    NUMBER = JOB + 1
    """The member's number in its team. The caller is 0."""
    WORKSPACE = JOB + 2
    FIRST = JOB + 3
    END = JOB + 4
