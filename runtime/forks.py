"""Keeps teenyc usable in a process that was forked while another thread was in the middle of a launch.

Only the forking thread lives on in the child. Whatever the others held stays held, and what they began stays half done.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Hashable
from contextlib import AbstractContextManager, suppress

_PATIENCE_SECONDS = 30
_unforked = threading.RLock()


class Locks:
    """A lock for each key.

    A forked child gets new locks, so the data that they protect must be consistent at every moment.
    """

    def __init__(self) -> None:
        self._locks: dict[tuple[int, Hashable], threading.Lock] = {}

    def __getitem__(self, key: Hashable) -> threading.Lock:
        return self._locks.setdefault((os.getpid(), key), threading.Lock())


def unforked() -> AbstractContextManager[bool]:
    """Blocks forks during short work that a child could neither finish nor restart, such as an import."""
    _register_hooks("logging" in sys.modules)
    return _unforked


@functools.cache
def _register_hooks(after_logging: bool) -> None:
    """Registers the fork hooks.

    The latest runs first, and ours must precede that of `logging`, which takes a lock that imports need.
    """
    os.register_at_fork(before=_wait, after_in_parent=_go_on, after_in_child=_start_afresh)


def _wait() -> None:
    _unforked.acquire(timeout=_PATIENCE_SECONDS)


def _go_on() -> None:
    with suppress(RuntimeError):  # The wait may have timed out.
        _unforked.release()


def _start_afresh() -> None:
    global _unforked
    _unforked = threading.RLock()
    if sys.version_info >= (3, 12):
        return
    # Python 3.11 computes a cached property under a lock that all instances of the class share.
    package = __name__.partition(".")[0] + "."
    modules = [module for name, module in sys.modules.items() if module and name.startswith(package)]
    for owner in {each for module in modules for each in vars(module).values() if isinstance(each, type)}:
        for attribute in vars(owner).values():
            if isinstance(attribute, functools.cached_property):
                vars(attribute)["lock"] = threading.RLock()
