"""Checks a package's name for clashes that would keep it from being imported."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from ..backend.host.rust.crate import crate_name
from ..ir.diagnostics import Diagnostic
from ..runtime.names import as_parsed

_NEEDED = ("teenyc", "triton", "lark", "numpy", "ml_dtypes", "torch", "jax", "cupy")
"""What teenyc imports, or looks for among the imported modules."""
_SPECIAL = ("__debug__", "__init__", "__main__", "__pycache__", "sitecustomize", "usercustomize", "test")
_C_HEADERS = """
    assert complex ctype cuda cuda_runtime endian errno fcntl features fenv float inttypes limits locale malloc math
    memory pthread sched search setjmp signal stdarg stdbool stddef stdint stdio stdlib string strings threads time
    unistd wchar
"""


def crate_diagnostics(source: Path, package: str) -> Iterator[Diagnostic]:
    if (name := crate_name(package)) != source.stem:
        yield Diagnostic(None, f"the crate of `{source}` is named `{name}`", level="note")


def name_diagnostics(source: Path, package: str, has_c_api: bool) -> Iterator[Diagnostic]:
    def warning(message: str, help: str) -> Diagnostic:
        return Diagnostic(None, message, help=help, level="warning")

    nest = "rename the file, or import the package from inside one of your own"
    if package != source.stem:
        yield Diagnostic(None, f"the package of `{source}` is imported as `{package}`", level="note")
    if package in sys.stdlib_module_names:
        yield warning(f"`import {package}` clashes with the standard library", nest)
    elif package in _NEEDED:
        yield warning(f"`import {package}` clashes with the library of that name", nest)
    elif package in _SPECIAL:
        yield warning(
            f"`import {package}` clashes with a name that Python has its own use for", "rename the file"
        )
    elif (parsed := as_parsed(package)) != package:
        message = f"`import {package}` cannot find the package: Python reads {package!a} as {parsed!a}"
        yield warning(message, f"rename the file to `{parsed}.rs`, or use `importlib.import_module`")
    if has_c_api and package in _C_HEADERS.split():
        message = f"`{package}.h` hides the system's header of that name if its folder is on the include path"
        yield warning(message, "rename the file, or name the folder with `-iquote` in place of `-I`")
