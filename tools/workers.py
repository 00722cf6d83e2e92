"""Runs each task in a forked process, so that the passes use every core."""

from __future__ import annotations

import multiprocessing
import signal
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, TypeVar

from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic, Span
from ..ir.errors import CompileError
from .console import diagnostics_of

_Key = TypeVar("_Key")
_FORK = multiprocessing.get_context("fork")


class Task(NamedTuple):
    run: Callable[[], Any]
    subject: str
    """What the task compiles, for messages."""
    span: Span | None


class Outcome(NamedTuple):
    value: Any
    """None if the task failed."""
    diagnostics: tuple[Diagnostic, ...]


def run_groups(
    groups: Iterable[tuple[_Key, Sequence[Task]]], limit: int
) -> Iterator[tuple[_Key, list[Outcome]]]:
    """Runs the tasks, and yields each group's outcomes in order. It takes the next group only once a worker is free."""
    pending: deque[tuple[_Key, list[_Worker]]] = deque()
    running: dict[Connection, _Worker] = {}

    def wait_for_one() -> None:
        for connection in wait(running):
            assert isinstance(connection, Connection)
            running[connection].finish()
            del running[connection]

    def finished() -> Iterator[tuple[_Key, list[Outcome]]]:
        while pending and not any(worker.connection in running for worker in pending[0][1]):
            key, workers = pending.popleft()
            yield key, [worker.outcome for worker in workers]

    with tempfile.TemporaryDirectory(prefix="teenyc-", ignore_cleanup_errors=True) as folder:
        try:
            for key, tasks in groups:
                workers = []
                for task in tasks:
                    if len(running) >= limit:
                        wait_for_one()
                    with _ctrl_c_deferred():
                        workers.append(worker := _Worker(task, folder))
                        running[worker.connection] = worker
                pending.append((key, workers))
                yield from finished()
            while running:
                wait_for_one()
                yield from finished()
        finally:
            for worker in running.values():
                worker.process.kill()
                worker.process.join()


def run_each(calls: Sequence[Callable[[], Any]], subject: str, limit: int) -> list[Any]:
    """The calls' results in order. It raises the error of the first that fails."""
    [(_, outcomes)] = run_groups([(None, [Task(call, subject, None) for call in calls])], limit)
    for outcome in outcomes:
        if outcome.diagnostics:
            raise CompileError(*outcome.diagnostics)
    return [outcome.value for outcome in outcomes]


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Defers Ctrl-C round a fork, since Python drops an exception in its fork hooks.

    A child never leaves the block: its parent stops it.
    """
    caught: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if caught:
        signal.raise_signal(signal.SIGINT)


class _Worker:
    outcome: Outcome

    def __init__(self, task: Task, folder: str) -> None:
        self._task, self._folder = task, folder
        self.connection, sender = _FORK.Pipe(duplex=False)
        self.process = _FORK.Process(target=self._work, args=(sender,))
        self.process.start()
        sender.close()

    def _work(self, sender: Connection) -> None:
        self.connection.close()
        tempfile.tempdir = self._folder  # So that a worker that is killed leaves no files.
        try:
            outcome = Outcome(self._task.run(), ())
        except Exception as failure:
            outcome = Outcome(None, diagnostics_of(failure, self._task.span))
        sender.send(outcome)

    def finish(self) -> None:
        with self.connection:
            try:
                sent = self.connection.recv()
            except (EOFError, OSError):
                sent = None
        self.process.join()
        self.outcome = sent or Outcome(None, (self._crash(),))

    def _crash(self) -> Diagnostic:
        status = self.process.exitcode or 0
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Diagnostic(
            Code.BACKEND_FAILED, f"the backend crashed on {self._task.subject}: {cause}", self._task.span
        )
