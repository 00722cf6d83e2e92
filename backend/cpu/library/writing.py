"""What the library's own functions are written with: words of memory, texts and plain loops."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from llvmlite import ir

from ....ir.processors import PROCESSORS
from ..llvm import I8, I32, I64, POINTER, Builder, LlvmType, Register

BASELINES = {"x86_64": PROCESSORS["x86-64-v3"]._replace(name="x86-64"), "aarch64": PROCESSORS["aarch64"]}
"""For each machine, what these functions are compiled for. They must run on a processor that no step can."""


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


def declared(module: ir.Module, name: str, type_: LlvmType, linkage: str = "hidden") -> Register:
    if name not in module.globals:
        function = ir.Function(module, type_, name)
        function.linkage = linkage
    return module.globals[name]


class Writer(Builder):
    """Builds the body of one function."""

    def __init__(self, function: Register, machine: str) -> None:
        super().__init__(function.append_basic_block(), BASELINES[machine])

    def past(self, base: Register, offset: Register | int) -> Register:
        """The address so many bytes further."""
        return self.gep(base, [I64(offset) if isinstance(offset, int) else offset], source_etype=I8)

    def read(self, base: Register, word: int, type_: LlvmType = I64) -> Register:
        return self.load(self.past(base, 8 * word), typ=type_)

    def write(self, base: Register, word: int, value: Register) -> None:
        self.store(value, self.past(base, 8 * word))

    def words(self, count: int) -> Register:
        """So many on the stack."""
        with self.goto_block(self.function.entry_basic_block):
            self.position_at_start(self.block)
            return _untyped(self.alloca(ir.ArrayType(I64, count)))

    def data(self, contents: bytes) -> Register:
        """The address of constant bytes. Equal ones are stored once."""
        type_ = ir.ArrayType(I8, len(contents))
        name = f"data.{hashlib.sha256(contents).hexdigest()[:16]}"
        if name not in self.module.globals:
            variable = ir.GlobalVariable(self.module, type_, name)
            variable.initializer, variable.align = type_(bytearray(contents)), 4
            variable.linkage, variable.global_constant = "private", True
        return _untyped(self.module.globals[name])

    def text(self, text: str) -> Register:
        return self.data(encoded(text))

    def call_at(self, address: Register, result: LlvmType, arguments: Sequence[Register]) -> Register:
        type_ = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(self.inttoptr(self.ptrtoint(address, I64), type_.as_pointer()), arguments)

    def is_null(self, address: Register) -> Register:
        return self.icmp_unsigned("==", address, POINTER(None))

    def fail(self, cpu: Register, status: Status, message: str) -> None:
        self.write(cpu, Field.ERROR, self.text(message))
        self.ret(I32(status))

    @contextmanager
    def forever(self) -> Iterator[None]:
        """A loop that only a return leaves."""
        self.branch(head := self.append_basic_block())
        self.position_at_end(head)
        yield
        self.branch(head)


def encoded(text: str) -> bytes:
    return text.replace("\0", "\\0").encode(errors="backslashreplace") + b"\0"


def _untyped(address: Register) -> Register:
    """llvmlite still gives some addresses a type, and holds what is stored there to it."""
    address.type = POINTER
    return address
