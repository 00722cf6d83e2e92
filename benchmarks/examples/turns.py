"""Gives each row a process of its own, since a fault on the GPU spoils every later call in its process."""

import multiprocessing
import time
import traceback


def _serve(prepare, name, parent):
    try:
        finish = prepare(name)
        parent.send(None)
        parent.recv()
        parent.send(finish())
    except Exception as error:
        traceback.print_exc(limit=-6)
        parent.send(RuntimeError(f"{type(error).__name__}: {error}".splitlines()[0]))


def _answer(process, pipe, deadline):
    try:
        if pipe.poll(max(0, deadline - time.monotonic())):
            return pipe.recv()
    except EOFError:
        return RuntimeError("its process died")
    process.kill()
    return RuntimeError("it took too long")


def in_turns(prepare, names, patience):
    """Runs `prepare(name)` for all at once, then what each returned, alone. Yields each name with its result or error.

    Each of those stages may take `patience` seconds. The processes are forked, so call it before using CUDA.
    """
    context, rows = multiprocessing.get_context("fork"), {}
    for name in names:
        pipe, other_end = context.Pipe()
        rows[name] = context.Process(target=_serve, args=(prepare, name, other_end), daemon=True), pipe
        rows[name][0].start()
        other_end.close()
    deadline = time.monotonic() + patience
    failures = {name: _answer(*row, deadline) for name, row in rows.items()}
    for name, (process, pipe) in rows.items():
        if not failures[name]:
            pipe.send(None)
        yield name, failures[name] or _answer(process, pipe, time.monotonic() + patience)
        process.join()
