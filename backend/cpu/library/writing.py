"""Helpers for generating the static library's own functions, and the layouts that they share with its header."""

from __future__ import annotations

import hashlib
from enum import IntEnum

from llvmlite import ir

from ....ir.processors import PROCESSORS
from ..llvm import I8, I64, LlvmType
from ..words import Routine, Word

BASELINES = {"x86_64": PROCESSORS["x86-64-v3"]._replace(name="x86-64"), "aarch64": PROCESSORS["aarch64"]}
"""For each machine, the baseline that these functions are compiled for. They must run even where no step can."""


class Field(IntEnum):
    """The words of a `teenyc_cpu`."""

    WORKSPACE = 0
    WORKSPACE_SIZE = 1
    PARALLEL_FOR = 2
    POOL = 3
    WORKERS = 4
    """An `int`."""
    ERROR = 5
    PROGRAM = 6
    VALUE = 7


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = -1
    BAD_GRID = -2
    BAD_SCRATCH = -3
    NO_CODE = -4
    FAULT = -6


class Writer(Routine):
    """Builds one function of the library. A shared library that links it exports only the public ones."""

    def __init__(
        self,
        module: ir.Module,
        machine: str,
        name: str,
        arity: int | list[LlvmType],
        *,
        is_public: bool = False,
    ) -> None:
        super().__init__(module, BASELINES[machine], name, arity)
        self.function.linkage = "" if is_public else "hidden"

    def elsewhere(self, name: str) -> Word:
        """The address of a function in another of the library's objects."""
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(I64, [], var_arg=True), name).linkage = "hidden"
        return Word(self, self.ptrtoint(self.module.globals[name], I64))

    def data(self, contents: bytes, *, is_constant: bool = True) -> Word:
        """The address of those bytes. Equal ones are stored once."""
        type_, name = ir.ArrayType(I8, len(contents)), f"data.{hashlib.sha256(contents).hexdigest()[:16]}"
        if name not in self.module.globals:
            variable = ir.GlobalVariable(self.module, type_, name)
            variable.initializer, variable.align = type_(bytearray(contents)), 8
            variable.linkage, variable.global_constant = "private", is_constant
        return Word(self, self.ptrtoint(self.module.globals[name], I64))

    def text(self, text: str) -> Word:
        return self.data(encoded(text))

    def fail(self, cpu: Word, status: Status, message: str) -> None:
        cpu[Field.ERROR] = self.text(message)
        self.give(status)


def encoded(text: str) -> bytes:
    return text.replace("\0", "\\0").encode(errors="backslashreplace") + b"\0"
