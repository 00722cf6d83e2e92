"""Runs Triton in another process, so that its aborts and endless loops cannot take the caller down.

One server imports Triton, and forks a child for each compile. The caller is not forked itself: it may be huge,
and hold threads and a CUDA context. The server ends when the last process that could use it does.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import json
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

_START = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import serve; serve()"
_SECONDS_TO_START = 600
_servers: dict[str, socket.socket] = {}
"""The connection to the server, if any, which forked callers share.

`setdefault` settles a race to start it without a lock.
"""


class Answer(NamedTuple):
    value: Any
    """What `lowering.lower` returned or raised. None if its process died or ran out of time."""
    log: str
    """What Triton printed."""
    timed_out: bool = False


def _socket_pair(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(type=kind)
    for end in pair:
        end.setblocking(True)  # The program may have set a default timeout.
    return pair


def start() -> socket.socket:
    """Starts the server if need be, without waiting for it.

    An early call lets Triton's import overlap the caller's own work.
    """
    if server := _servers.get("server"):
        return server
    ours, theirs = _socket_pair(socket.SOCK_SEQPACKET)
    atexit.register(ours.close)
    flags = "-PB" if sys.dont_write_bytecode else "-P"
    with theirs:
        # Its own process group keeps Ctrl-C from the server. It must not hold the caller's pipes open either.
        os.posix_spawn(
            sys.executable,
            [sys.executable, flags, "-c", _START, json.dumps(list(map(str, sys.path)))],
            os.environ,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                *((os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_WRONLY, 0) for number in (1, 2)),
            ],
            setpgroup=0,
        )
    return _servers.setdefault("server", ours)


def ask(request: Any, seconds: float) -> Answer:
    deadline = time.monotonic() + seconds
    (ours, theirs), (log, log_end) = _socket_pair(), _socket_pair()
    with Connection(ours.detach()) as child, log:
        with theirs, log_end:
            _hand_over([theirs.fileno(), log_end.fileno()])
        printed, pid, sent = bytearray(), None, False
        try:
            while ready := wait([log, child], max(0, deadline - time.monotonic())):
                if log in ready and (chunk := log.recv(1 << 16)):
                    printed += chunk
                elif child not in ready:
                    continue
                elif not sent:
                    pid, sent = child.recv(), True
                    child.send((dict(os.environ), seconds, request))
                else:
                    value, pid = child.recv(), None
                    return Answer(value, printed.decode(errors="replace"))
            if not sent:
                _servers.clear()
            return Answer(None, printed.decode(errors="replace"), timed_out=True)
        except (EOFError, ConnectionError):
            pid = None
            return Answer(None, printed.decode(errors="replace"))
        finally:
            if pid:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def _hand_over(descriptors: list[int]) -> None:
    try:
        socket.send_fds(start(), [b"."], descriptors)
    except OSError:  # Something has killed the server, or closed its socket.
        _servers.clear()
        socket.send_fds(start(), [b"."], descriptors)


def serve() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.alarm(_SECONDS_TO_START)
    with contextlib.suppress(Exception):  # A child meets the same error, and can tell the caller.
        from .lowering import warm_up

        warm_up()
    signal.alarm(0)
    callers = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(callers, 1, 2)[1]:
        if os.fork() == 0:
            callers.close()
            try:
                _answer(*descriptors)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        for each in descriptors:
            os.close(each)
    os.killpg(0, signal.SIGKILL)


def _answer(connection: int, log: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in (1, 2):
        os.dup2(log, number)
    faulthandler.enable()  # Only this says which signal ended the process.
    caller = Connection(connection)
    caller.send(os.getpid())
    environment, seconds, request = caller.recv()
    os.environ.clear()
    os.environ.update(environment)
    signal.alarm(int(seconds) + 1)  # In case the caller has been killed.
    try:
        from .lowering import lower

        value: Any = lower(request)
    except Exception as failure:
        value = failure
    sys.stdout.flush()
    try:
        pickle.loads(payload := pickle.dumps(value))
    except Exception:  # Some of Triton's exceptions cannot be rebuilt.
        payload = pickle.dumps(RuntimeError(f"{type(value).__name__}: {value}"))
    caller.send_bytes(payload)
