"""Generates the thread pool as machine code, since Python would take longer to hand a step over than most steps run.

A run of a step is a *job*. The calling thread starts it alone, and offers the rest to the pool once that looks
worthwhile. The remaining programs are then cut into a part for each member of a team. A member runs its own part
first, whose data its cache may still hold from the last launch, and then steals from the others. So the caller never
waits for a thread that has not started.

The pool runs one job at a time. A second caller works alone until the pool is free.

After each torch op, torch's OpenMP threads spin for milliseconds on the cores that our helpers would need. So a job
may borrow those threads as its team.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from ...ir.errors import KernelFault
from ...ir.native import WORKSPACE_ALIGNMENT, Outcome, Worker
from ...ir.processors import Processor
from .pool_records import LINE, MOST_THREADS, OPENMP_FUNCTIONS, STOP, TIME_SLOTS, Header, Job, Member, State
from .words import Operand, Routine, Word

# In nanoseconds.
_WORTH_SHARING = 10_000
_WORK_FOR_A_THREAD = 4_000
_WORTH_STARTING = 1_000_000
"""The pool starts threads only once launches have done this much work without the threads that they wanted."""
_SPIN = 200_000
"""How long a thread spins before it sleeps. Waking one takes tens of microseconds."""
_SELFISH_SPIN = 10_000
"""After spinning this long, a helper yields its core to any other thread."""
_BETWEEN_SIGNALS = 50_000_000
"""The time between checks for signals. A check takes the GIL, which can mean a 5 ms wait for a busy Python thread."""

_FAULT = range(Worker.SITE, Worker.DETAIL + 1)

_FUTEX = {"x86_64": 202, "aarch64": 98}
_FUTEX_WAIT, _FUTEX_WAKE, _FUTEX_WAIT_BITSET, _FUTEX_WAKE_BITSET = (128 + each for each in (0, 1, 9, 10))
_CLOCK_MONOTONIC, _SIG_BLOCK, _PR_SET_NAME, _DEFAULT_FLOAT_MODE = 1, 0, 15, -1
_FORKED = "a signal's handler forked in the middle of a launch, which the child cannot finish"


def address_of(thing: Any) -> int:
    return ctypes.cast(thing, ctypes.c_void_p).value or 0


def c_string(text: str) -> int:
    """The address of a copy that is never freed."""
    return address_of(for_good(text.encode()))


def for_good(thing: object) -> object:
    """Leaks a reference to the object, since our threads outlive the interpreter, which frees what it can at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


class Routines:
    """The pool's routines. They embed addresses of this process, so each process generates its own."""

    def __init__(self, processor: Processor, state: int, settle: int) -> None:
        self.module, self._futex_number, self._settle = ir.Module(), _FUTEX[processor.machine], settle
        self._libraries = ctypes.CDLL(None), ctypes.CDLL("libm.so.6")
        key = ctypes.c_uint()
        if self._libraries[0].pthread_key_create(ctypes.byref(key), self._libraries[0].free):
            raise MemoryError
        self._workspace_key = key.value
        builders: list[Callable[..., Operand | None]] = [
            *(self.now, self.enter, self.leave, self.run_range, self.work, self.visit, self.helper),
            *(self.borrowed, self.offer, self.poll, self.print, self.finish, self.run_job, self.launch),
        ]
        self._routines = {
            build: Routine(self.module, processor, build.__name__, build.__code__.co_argcount - 1)
            for build in builders
        }
        for build, routine in self._routines.items():
            self.code, self.pool = routine, routine.word(state)
            result = build(*self.code.parameters)
            self.code.give(0 if result is None else result)

    def call(self, callee: str | Callable[..., Any], *arguments: Operand) -> Word:
        """Emits a call to one of these routines, or to a named function of the C library or of Python's C API."""
        if callee in OPENMP_FUNCTIONS:
            return self.code.run(self.pool[State.OPENMP + OPENMP_FUNCTIONS.index(callee)], *arguments)
        if isinstance(callee, str):
            return self.code.run(address_of(self._symbol(callee)), *arguments)
        return self.code.run(self._routines[callee], *arguments)

    def _symbol(self, name: str) -> Any:
        library = ctypes.pythonapi if name.startswith("Py") else self._libraries[name.startswith("fe")]
        return getattr(library, name)

    def _futex(
        self, word: State, action: int, value: Operand, timeout: Operand = 0, bits: Operand = 0
    ) -> None:
        self.call("syscall", self._futex_number, self.pool.at(word), action, value, timeout, 0, bits)

    def _power_above(self, number: Word) -> Word:
        power = self.code.variable(1)
        with self.code.looping() as leave_if:
            leave_if(power > number)
            power.set(power * 2)
        return power

    def now(self) -> Word:
        time = self.code.on_stack(2)
        self.call("clock_gettime", _CLOCK_MONOTONIC, time)
        return time[0] * 10**9 + time[1]

    def enter(self, member: Word, job: Word, number: Word) -> Word:
        """Prepares a member for the job, and gives false if memory ran out.

        Each thread caches its workspace, whose size is stored in the cache line before it.
        """
        code, size = self.code, job[Job.HEADER][Header.WORKSPACE_BYTES]
        block = code.variable(self.call("pthread_getspecific", self._workspace_key))
        # Take the workspace out of its cache, since a signal handler may launch in the middle of this job.
        self.call("pthread_setspecific", self._workspace_key, 0)
        with code.when(block), code.when(block[0] < size):
            self.call("free", block)
            block.set(0)
        with code.when(block.equals(0)):
            whole = (size // WORKSPACE_ALIGNMENT + 2) * WORKSPACE_ALIGNMENT
            block.set(self.call("aligned_alloc", WORKSPACE_ALIGNMENT, whole))
            with code.when(block.equals(0)):
                code.give(False)
            block[0] = size
        member[Worker.POLL], member[Worker.PRINT] = (
            code.address_of(self._routines[each]) for each in (self.poll, self.print)
        )
        member[Member.JOB], member[Member.NUMBER] = job, number
        member[Member.WORKSPACE], member[Member.FIRST] = block + WORKSPACE_ALIGNMENT, 0
        return code.word(True)

    def leave(self, member: Word) -> None:
        self.call("free", self.call("pthread_getspecific", self._workspace_key))
        self.call("pthread_setspecific", self._workspace_key, member[Member.WORKSPACE] - WORKSPACE_ALIGNMENT)

    def run_range(self, member: Word, first: Word, end: Word) -> None:
        code, job = self.code, member[Member.JOB]
        header, member[Member.FIRST] = job[Job.HEADER], first
        arguments, workspace = header.at(len(Header)), member[Member.WORKSPACE]
        outcome = code.run(header[Header.STEP], arguments, first, end, member, workspace).as_int()
        with code.when(outcome.equals(Outcome.FAULT)):
            with code.looping() as leave_if:
                leave_if(job.update(Job.FAULT_LOCK, "xchg", 1).equals(0))
                code.relax()
            with code.when(job.update(Job.LIMIT, "min", member[Worker.PROGRAM]) > member[Worker.PROGRAM]):
                for word in _FAULT:
                    job[word] = member[word]
            job[Job.FAULT_LOCK] = 0

    def work(self, member: Word) -> None:
        """Runs a member's part, and then steals from the others.

        After a fault the lower-numbered programs still run, so the fault that is reported does not depend on timing.
        """
        code, job, began = self.code, member[Member.JOB], self.call(self.now)
        team = job[Job.TEAM]
        with code.counting(team) as turn:
            part = self.pool.at(State.PARTS).at((member[Member.NUMBER] + turn) % team * LINE)
            with code.looping() as leave_if:
                seen, end = part[0], part[1]
                leave_if(seen >= end)
                # Ranges shrink towards the end, where members should finish together.
                count = code.most((end - seen) // 4, job[Job.LEAST_RANGE])
                first = part.update(0, "add", count)
                leave_if(first >= code.least(end, job[Job.LIMIT]))
                self.call(self.run_range, member, first, code.least(first + count, end))
        self.pool.update(State.SPENT, "add", self.call(self.now) - began)

    def visit(self, number: Word) -> None:
        """Joins the job, if there still is one."""
        code, pool, member = self.code, self.pool, self.code.on_stack(Member.END)
        pool.update(State.INSIDE, "add", 1)
        with code.when(job := pool[State.JOB]), code.when(self.call(self.enter, member, job, number)):
            self.call(self.work, member)
            self.call(self.leave, member)
        with code.when(pool.update(State.INSIDE, "sub", 1).equals(1) & pool[State.CALLER_SLEEPS]):
            self._futex(State.INSIDE, _FUTEX_WAKE, 1)

    def helper(self, number: Word) -> None:
        code, pool = self.code, self.pool
        signals = code.on_stack(16)
        self.call("sigfillset", signals)
        self.call("pthread_sigmask", _SIG_BLOCK, signals, 0)
        self.call("prctl", _PR_SET_NAME, c_string("teenyc"))
        self.call("fesetmode", _DEFAULT_FLOAT_MODE)
        bit, seen, idle_since = self._power_above(number) // 2, code.variable(0), code.variable(0)
        with code.looping():
            with code.looping() as leave_if:
                leave_if(pool[State.OFFERS].differs(seen))
                code.relax()
                with code.when((idle := self.call(self.now) - idle_since) > _SELFISH_SPIN):
                    self.call("sched_yield")
                with code.when(idle > _SPIN):
                    pool.update(State.SLEEPERS, "or", bit)
                    self._futex(State.OFFERS, _FUTEX_WAIT_BITSET, seen, bits=bit)
            seen.set(pool[State.OFFERS])
            with code.when(number < pool[State.TEAM]):
                self.call(self.visit, number)
                idle_since.set(self.call(self.now))

    def borrowed(self) -> None:
        number, mode = self.call("omp_get_thread_num").as_int(), self.code.on_stack(1)
        with self.code.when(number < self.pool[State.TEAM]), self._float_mode(_DEFAULT_FLOAT_MODE, mode):
            self.call(self.visit, number)

    @contextmanager
    def _float_mode(self, wanted: Operand, old: Word) -> Iterator[None]:
        """Switches to the `wanted` floating-point mode for the block, and saves the thread's own in `old`.

        Threads' modes can differ: `torch.set_flush_denormal` flushes subnormals, for example.
        """
        self.call("fegetmode", old)
        self.call("fesetmode", wanted)
        yield
        self.call("fesetmode", old)

    def offer(self, job: Word, most_members: Word, expected: Word) -> None:
        """Shares the programs that are left, unless the pool is busy."""
        code, pool = self.code, self.pool
        wanted = code.least(code.least(most_members, pool[State.THREADS]), expected // _WORK_FOR_A_THREAD)
        with code.when(wanted < 2):
            code.give()
        with code.when(pool.update(State.IS_BUSY, "xchg", 1)):
            code.give()
        borrows = self._borrowable(job)
        with code.when(borrows.equals(0) & (pool[State.STARTED] + 1 < wanted)):
            self._start_helpers(wanted, expected)
        team = code.least(wanted, code.choose(borrows, borrows, pool[State.STARTED] + 1))
        with code.when(team < 2):
            pool[State.IS_BUSY] = 0
            code.give()
        start = code.variable(job[Job.NEXT])
        left = job[Job.LIMIT] - start
        with code.counting(team) as number:
            part = pool.at(State.PARTS).at(number * LINE)
            part[0] = start
            start.set(start + left // team + (number < left % team))
            part[1] = start
        job[Job.TEAM], job[Job.LEAST_RANGE] = team, left // team // 32 + 1
        pool[State.SPENT], pool[State.TEAM], pool[State.JOB] = 0, team, job
        with code.when(borrows):
            job[Job.HAS_BORROWED] = True
            with self._float_mode(job.at(Job.FLOAT_MODE), code.on_stack(1)):  # New threads inherit it.
                self.call("GOMP_parallel_start", code.address_of(self._routines[self.borrowed]), 0, 0)
            code.give()
        # Clear the bits before making the offer. Otherwise a helper that has seen the offer could lose its bit for
        # good.
        bits = self._power_above(team - 1) - 1
        sleepers = pool.update(State.SLEEPERS, "and", bits ^ -1)
        pool.update(State.OFFERS, "add", 1)
        with code.when((sleepers | pool[State.SLEEPERS]) & bits):
            self._futex(State.OFFERS, _FUTEX_WAKE_BITSET, MOST_THREADS, bits=bits)

    def _borrowable(self, job: Word) -> Word:
        """The size of the OpenMP team that the job may borrow, or 0.

        Only the main thread's team is borrowed, at its own size, since OpenMP would otherwise start new threads.
        """
        code, pool, count = self.code, self.pool, self.code.variable(0)
        with code.when(job[Job.HEADER][Header.MAY_BORROW] & pool[State.OPENMP].differs(0)):
            size = self.call("omp_get_max_threads").as_int()
            fits = (size >= pool[State.FEWEST_BORROWED]) & (size <= pool[State.THREADS])
            count.set(code.choose(fits & self._is_main_thread(), size, 0))
        return count

    def _is_main_thread(self) -> Word:
        return self.call("pthread_self").equals(self.pool[State.MAIN_THREAD])

    def _start_helpers(self, team: Word, expected: Word) -> None:
        """Starts more threads, once enough work has lacked them. If the system allows no more, the team is smaller."""
        code, pool = self.code, self.pool
        pool[State.LACKED] = pool[State.LACKED] + expected
        with code.when(pool[State.LACKED] >= _WORTH_STARTING):
            pool[State.LACKED], helper = 0, code.address_of(self._routines[self.helper])
            with code.looping() as leave_if:
                leave_if((number := pool[State.STARTED] + 1) >= team)
                leave_if(self.call("pthread_create", code.on_stack(1), 0, helper, number).as_int())
                pool[State.STARTED] = number

    def poll(self, member: Word) -> Word:
        code, job = self.code, member[Member.JOB]
        with code.when(member[Member.NUMBER].equals(0) & job[Job.LIMIT].differs(STOP)):
            with code.when(job[Job.TEAM].equals(0)):
                self.call(self.offer, job, job[Job.LIMIT] - job[Job.NEXT] + 1, MOST_THREADS * _WORTH_STARTING)
            is_due = self.call(self.now) - job[Job.LAST_LOOK] > _BETWEEN_SIGNALS
            with code.when(is_due & self._is_main_thread()):
                self._in_python(job, lambda: self.call("PyErr_CheckSignals").as_int())
                job[Job.LAST_LOOK] = self.call(self.now)
        return job[Job.LIMIT] < member[Member.FIRST]

    def print(self, member: Word, site: Word, program: Word, tile: Word) -> None:
        """Hands a tile to Python to print. A step that prints runs only on the calling thread."""
        job = member[Member.JOB]
        with self.code.when(job[Job.LIMIT].differs(STOP)):
            self._in_python(job, lambda: self._is_null(self._report(job, "print", site, program, tile)))

    def _report(self, job: Word, method: str, *words: Word) -> Word:
        words = job[Job.HEADER].at(len(Header)), *words
        return self.call(
            "PyObject_CallMethod", job[Job.REPORTER], c_string(method), c_string("L" * len(words)), *words
        )

    def _is_null(self, result: Word) -> Word:
        """Releases the result of a Python call, and gives whether it was null, which means that the call raised."""
        self.call("Py_DecRef", result)
        return result.equals(0)

    def _in_python(self, job: Word, raises: Callable[[], Word]) -> None:
        """Emits a call into Python, with the GIL. An exception stops the job, and stays set until `launch` returns."""
        self.call("PyEval_RestoreThread", job[Job.PYTHON_THREAD])
        with self.code.when(raises()):
            job.update(Job.LIMIT, "min", STOP)
        self.call("PyEval_SaveThread")

    def finish(self, member: Word) -> Word:
        """Runs the caller's share of a team's job, and waits for every helper to leave.

        Gives the time that they all spent.
        """
        code, pool, job = self.code, self.pool, member[Member.JOB]
        self.call(self.work, member)
        pool.update(State.JOB, "xchg", 0)
        since, timeout = self.call(self.now), code.on_stack(2)
        timeout[0], timeout[1] = 0, _BETWEEN_SIGNALS // 2
        with code.looping() as leave_if:
            leave_if((inside := pool[State.INSIDE]).equals(0))
            code.relax()
            with code.when(self.call(self.now) - since > _SPIN):
                pool.update(State.CALLER_SLEEPS, "xchg", 1)
                self._futex(State.INSIDE, _FUTEX_WAIT, inside, timeout)
                pool[State.CALLER_SLEEPS] = 0
                self.call(self.poll, member)
        with code.when(pool[State.IS_BUSY].equals(0)):
            self._in_python(job, self._lost_helpers)
            code.give()
        with code.when(job[Job.HAS_BORROWED]):
            self.call("GOMP_parallel_end")
        spent, pool[State.IS_BUSY] = pool[State.SPENT], 0
        return spent

    def _lost_helpers(self) -> Word:
        self.call("PyErr_SetString", id(KernelFault), c_string(_FORKED))
        return self.code.word(True)

    def run_job(self, member: Word) -> None:
        """Runs a job.

        The caller starts alone on growing ranges of programs, and uses their times to decide whether to share the rest.
        """
        code, job = self.code, member[Member.JOB]
        header, programs, began = job[Job.HEADER], job[Job.LIMIT], job[Job.LAST_LOOK]
        with code.when(header[Header.THREADS] | programs.equals(1) | self.pool[State.THREADS].equals(1)):
            job[Job.NEXT] = programs
            self.call(self.run_range, member, 0, programs)
            code.give()
        time = self.pool.at(State.TIMES).at((header[Header.SIZES] & TIME_SLOTS - 1) * 2)
        expected = code.variable(
            code.choose(time[0].equals(header[Header.SIZES]), time[1], header[Header.GUESS])
        )
        last = code.variable(began)
        with code.looping() as leave_if:
            leave_if(job[Job.TEAM] | ((first := job[Job.NEXT]) >= job[Job.LIMIT]))
            with code.when(expected >= _WORTH_SHARING):
                self.call(self.offer, job, programs - first, expected)
            leave_if(job[Job.TEAM])
            count = code.least(code.most(first * 3, programs // 32 + 1), programs - first)
            job[Job.NEXT] = first + count
            self.call(self.run_range, member, first, first + count)
            now = self.call(self.now)
            expected.set((now - last) * ((programs - first - count) // count))
            last.set(now)
        spent = code.variable(last - began)
        with code.when(job[Job.TEAM]):
            spent.set(spent + self.call(self.finish, member))
        time[0], time[1] = header[Header.SIZES], spent

    def launch(self, reporter: Word, given: Word, _count: Word) -> Word:
        """The entry point, which Python calls with the GIL. It returns None, or null for an exception."""
        code, header = self.code, self.call("PyBytes_AsString", given[0])
        with (
            code.when(self.pool[State.THREADS].equals(0)),
            code.when(self._is_null(self.call("PyObject_CallNoArgs", self._settle))),
        ):
            code.give()
        job, member = code.on_stack(Job.END), code.on_stack(Member.END)
        grid = header.at(len(Header))
        programs = grid[0] * grid[1] * grid[2]
        job[Job.HEADER], job[Job.LIMIT], job[Job.REPORTER] = header, programs, reporter
        job[Job.NEXT] = job[Job.TEAM] = job[Job.HAS_BORROWED] = job[Job.FAULT_LOCK] = 0
        with code.when(self.call(self.enter, member, job, 0).equals(0)):
            code.give(self.call("PyErr_NoMemory"))
        job[Job.PYTHON_THREAD], job[Job.LAST_LOOK] = self.call("PyEval_SaveThread"), self.call(self.now)
        with self._float_mode(_DEFAULT_FLOAT_MODE, job.at(Job.FLOAT_MODE)):
            self.call(self.run_job, member)
        self.call(self.leave, member)
        self.call("PyEval_RestoreThread", job[Job.PYTHON_THREAD])
        with code.when(job[Job.LIMIT].equals(STOP)):
            code.give()
        with code.when(job[Job.LIMIT] < programs):
            code.give(self._report(job, "fault", *(job[word] for word in _FAULT)))
        self.call("Py_IncRef", id(None))
        return code.word(id(None))
