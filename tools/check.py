"""`teenyc check`. Editors run it on every save, so it imports nothing of the backend."""

from __future__ import annotations

import argparse
import contextlib
import io

from ..frontend.module import Module
from ..ir.diagnostics import Diagnostic
from ..ir.errors import CompileError
from ..ir.gpu_support import gpu_refusals
from ..ir.nodes import Function
from ..ir.signature import Bindings
from ..passes.race_warning import race_warnings
from .console import Console, counted, diagnostics_of
from .selection import instances_of, select, some_of

_STAND_IN_SIZE = 32


def run(args: argparse.Namespace, console: Console) -> None:
    files, defines = select(args.paths, args.kernels, args.defines, console, recovers=True)
    kernels = [(file, name) for file in files for name in file.kernels]
    left: dict[str, None] = {}
    for done, (file, name) in enumerate(kernels):
        console.progress(done, len(kernels), name)
        try:
            instances = instances_of(file.module.signature(name), defines)
            for bindings in instances:
                with console.reporting(name):
                    found, missing = check_instance(file.module, name, bindings)
                    console.report(*found, kernel=name)
                    left |= dict.fromkeys(missing)
        except Exception as failure:
            console.report(*diagnostics_of(failure), kernel=name)
    if left:
        message = f"the shapes and values that depend on {some_of(list(left))} are not checked"
        console.report(Diagnostic(None, message, help="give the consts with `-D`", level="note"))
    if kernels:
        total = f"{counted(console.errors, 'error')}, {counted(console.warnings, 'warning')}"
        console.say(f"checked {counted(len(kernels), 'kernel')} in {counted(len(files), 'file')}: {total}")


def check_instance(module: Module, name: str, bindings: Bindings) -> tuple[list[Diagnostic], list[str]]:
    """The diagnostics of a kernel that does lower to IR, and the consts that had no value.

    Raises CompileError for one that does not.
    """
    missing = [const for const in module.signature(name).consts if const.name not in bindings]
    if not missing:
        return _examine(module, module.instantiate(name, bindings)), []
    module.check(name, bindings)
    found = list(module.kernel_warnings(name))
    for flag in (True, False) if any(const.dtype == "bool" for const in missing) else (True,):
        stand_ins = {const.name: flag if const.dtype == "bool" else _STAND_IN_SIZE for const in missing}
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # `static_print` would show the stand-ins.
                function = module.instantiate(name, bindings | stand_ins)
        except CompileError:
            continue
        found += _examine(module, function)
    return found, [const.name for const in missing]


def _examine(module: Module, function: Function) -> list[Diagnostic]:
    if function.derivation:  # Everything else is reported for its forward kernel.
        from ..passes.gradients.differentiate import buffers_needed

        buffers_needed(function)
        return []
    return [*module.instance_warnings(function), *gpu_refusals(function), *race_warnings(function)]
