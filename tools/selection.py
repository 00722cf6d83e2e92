"""Which files, kernels and instances a command line means."""

from __future__ import annotations

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from ..frontend.module import Module, read_module
from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic, did_you_mean
from ..ir.dtypes import DTYPES, FLOAT_DTYPES
from ..ir.errors import CompileError, error
from ..ir.signature import Bindings, Signature, python_name
from .console import Console, counted

MAX_INSTANCES = 256
"""The most instances of one kernel."""

_Value = bool | int | str


class Define(NamedTuple):
    name: str
    values: tuple[_Value, ...]

    @staticmethod
    def parse(name: str, values: str) -> Define:
        words = [word.strip() for word in values.split(",")]
        parsed = [_value(name, word) for word in words]
        # Keyed by repr, since 1 equals True.
        return Define(name, tuple({repr(value): value for value in parsed}.values()))

    @property
    def is_pattern(self) -> bool:
        return "*" in self.name or "?" in self.name

    def __str__(self) -> str:
        return f"{self.name}={','.join(str(value).lower() for value in self.values)}"


def _value(name: str, word: str) -> _Value:
    if word in DTYPES:
        return word
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    try:
        return int(word, 10 if word.isdigit() else 0)
    except ValueError:
        help = did_you_mean(word, [*DTYPES, "true", "false"])
        message = f"`-D {name}` takes integers, `true`, `false` or dtypes, not `{word}`"
        raise error(Code.BAD_DEFINE, message, help=help) from None


class SourceFile(NamedTuple):
    path: Path
    module: Module
    package: str
    kernels: tuple[str, ...]
    """The kernels that were asked for."""


class Selection(NamedTuple):
    files: list[SourceFile]
    defines: list[Define]


def select(
    paths: Sequence[Path],
    kernels: Sequence[str],
    defines: Sequence[tuple[str, str]],
    console: Console,
    *,
    recovers: bool = False,
) -> Selection:
    """The files and kernels that were asked for.

    It reports unreadable files, and leaves them out. `recovers` is as for `Module`.
    """
    parsed = [Define.parse(*define) for define in defines]
    modules = _read_modules(paths, console, recovers)
    if not console.errors:  # Otherwise a name may be in a file that could not be read.
        _check_kernel_names(kernels, list(modules.values()))
        _check_define_names(parsed, list(modules.values()), console)
    packages = _package_names(list(modules))
    files = [
        SourceFile(
            path, module, packages[path], tuple(k for k in module.kernels if not kernels or k in kernels)
        )
        for path, module in modules.items()
    ]
    return Selection([file for file in files if file.kernels], parsed)


def _read_modules(paths: Sequence[Path], console: Console, recovers: bool) -> dict[Path, Module]:
    modules: dict[str, tuple[Path, Module]] = {}
    for given in paths:
        is_folder, errors, found = os.path.isdir(given), console.errors, False
        for path in _rust_files(given, console) if is_folder else [given]:
            with console.reporting():
                module = read_module(path, recovers=recovers)
                console.report(*module.file_errors, *module.file_warnings)
                if module.kernels or not (is_folder or module.file_errors):
                    module.require_kernels()
                    modules.setdefault(os.path.realpath(path), (path, module))
                    found = True
        if not found and console.errors == errors and is_folder:
            console.report(Diagnostic(Code.NO_KERNEL, f"no `.rs` file under `{given}` has a kernel"))
    elsewhere = (each for _, module in modules.values() for each in module.kernels_elsewhere.items())
    for source, count in elsewhere:
        if os.path.realpath(source.path) not in modules:
            message = f"left out: {counted(count, 'kernel')} in the module file `{source.path}`"
            console.report(Diagnostic(None, message, help="name that file too, or its folder", level="note"))
    return dict(modules.values())


def _rust_files(root: Path, console: Console) -> Iterator[Path]:
    """The Rust files under a folder, skipping hidden names and folders that tools such as cargo mark as output."""

    def unreadable(failure: OSError) -> None:
        console.report(Diagnostic(Code.UNREADABLE, f"cannot read `{failure.filename}`: {failure.strerror}"))

    for folder, folders, names in os.walk(root, onerror=unreadable):
        folders[:] = sorted(
            name
            for name in folders
            if name[0] != "." and not os.path.exists(Path(folder, name, "CACHEDIR.TAG"))
        )
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".rs") and name[0] != ".")


def _package_names(paths: list[Path]) -> dict[Path, str]:
    """A package name for each file. Files with the same stem get their folders' names in front, until they differ."""
    parts = {path: (*Path(os.path.abspath(path)).parent.parts[1:], path.stem) for path in paths}
    depths = dict.fromkeys(paths, 1)
    while True:
        names = {path: python_name("_".join(parts[path][-depths[path] :])) for path in paths}
        places = Counter(name for name, _ in {(names[path], parts[path][:-1]) for path in paths})
        deeper = [path for path in paths if places[names[path]] > 1 and depths[path] < len(parts[path])]
        if not deeper:
            break
        depths.update({path: depths[path] + 1 for path in deeper})
    # If `my-ops.rs` and `my_ops.rs` clash, the second keeps the name.
    taken: set[str] = set()
    for path in sorted(paths, key=lambda path: (path.stem != names[path], parts[path])):
        while names[path] in taken:
            names[path] += "_"
        taken.add(names[path])
    return names


def _check_kernel_names(wanted: Sequence[str], modules: list[Module]) -> None:
    known = [name for module in modules for name in module.kernels]
    for name in wanted:
        if name not in known:
            help = did_you_mean(name, known) or f"the kernels are {some_of(known)}"
            raise error(Code.UNKNOWN_KERNEL, f"there is no kernel named `{name}`", help=help)


def _check_define_names(defines: list[Define], modules: list[Module], console: Console) -> None:
    if not defines:
        return
    try:
        signatures = [module.signature(name) for module in modules for name in module.kernels]
    except CompileError:
        return  # It is reported with its kernel.
    known = list(dict.fromkeys(name for signature in signatures for name in generic_names(signature)))
    for define in defines:
        if define.name == "*" or any(fnmatchcase(name, define.name) for name in known):
            continue
        help = did_you_mean(define.name, known) or (f"the kernels have {some_of(known)}" if known else "")
        if not define.is_pattern:
            raise error(Code.BAD_DEFINE, f"no kernel has a const or dtype named `{define.name}`", help=help)
        console.report(Diagnostic(None, f"no const matches `{define.name}`", help=help, level="warning"))


def some_of(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:12]) + f" and {len(names) - 12} more" * (len(names) > 12)


def generic_names(signature: Signature) -> list[str]:
    return [param.name for param in signature.dtypes] + [const.name for const in signature.consts]


def fits(signature: Signature, name: str, value: _Value) -> bool:
    if isinstance(value, str):
        return any(param.name == name and value in param.allowed for param in signature.dtypes)
    dtype = next((const.dtype for const in signature.consts if const.name == name), None)
    if dtype in (None, "bool") or isinstance(value, bool):
        return dtype == "bool" and isinstance(value, bool)
    return value in DTYPES[str(dtype)].range


def defined_values(signature: Signature, defines: Sequence[Define]) -> dict[str, tuple[_Value, ...]]:
    """The values that `-D` gives the kernel's generics.

    An exact name beats a pattern, a longer pattern a shorter, and a later `-D` an earlier.
    """
    values = {}
    for define in sorted(defines, key=lambda define: (not define.is_pattern, len(define.name))):
        for name in generic_names(signature):
            if name == define.name:
                values[name] = define.values
            elif define.is_pattern and fnmatchcase(name, define.name):
                fitting = tuple(value for value in define.values if fits(signature, name, value))
                values |= {name: fitting} if fitting else {}
    return values


def instances_of(signature: Signature, defines: Sequence[Define]) -> list[Bindings]:
    """The bindings of each instance, with the defaults filled in. A const that has no value is left out."""
    values: dict[str, tuple[_Value, ...]] = {param.name: (param.default,) for param in signature.dtypes}
    values |= {const.name: (const.default,) for const in signature.consts if const.default is not None}
    values |= defined_values(signature, defines)
    if (count := math.prod(map(len, values.values()))) > MAX_INSTANCES:
        message = f"`{signature.name}` would have {count} instances, past the limit of {MAX_INSTANCES}"
        raise error(Code.LIMIT, message, help="each combination of the `-D` lists is one instance")
    names = [name for name in generic_names(signature) if name in values]
    instances = [
        dict(zip(names, each, strict=True)) for each in itertools.product(*(values[n] for n in names))
    ]
    return [each for each in instances if _has_gradients(signature, each)] or instances


def _has_gradients(signature: Signature, bindings: Bindings) -> bool:
    """Whether the instance's gradients are floats.

    A kernel that is also built for integers gets a backward pass only for floats.
    """
    gradients = signature.derivation.gradients if signature.derivation else ()
    return all(
        bindings.get(p.dtype, p.dtype) in FLOAT_DTYPES for p in signature.params if p.name in gradients
    )
