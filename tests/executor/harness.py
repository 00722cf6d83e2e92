"""Runs hand-written IR, so that these tests depend on neither the frontend nor the passes."""

import numpy as np

from teenyc.executor.buffers import Buffer
from teenyc.executor.run import run
from teenyc.executor.values import NUMPY_DTYPES
from teenyc.ir.builder import Builder
from teenyc.ir.diagnostics import Source, Span
from teenyc.ir.nodes import Block, Function, Value
from teenyc.ir.opcodes import Opcode
from teenyc.ir.types import I32, Type, pointer_to
from teenyc.ir.verify import verify

DTYPES = {numpy: dtype for dtype, numpy in NUMPY_DTYPES.items()}
SOURCE = Source("k.rs", "src/k.rs", "first line\n    second line\nthird line\n")


class KernelBuilder(Builder):
    def at(self, line):
        self.span = Span(SOURCE, line, 5, line, 9)
        return self

    def pid(self, axis=0):
        return self.one(Opcode.PROGRAM_ID, axis=axis)

    def tile(self, size):
        return self.add(self.arange(size), self.mul(self.pid(), size))

    def _lanes(self, base, offsets, *others):
        pointers = self.apply(Opcode.ADDPTR, base, offsets)
        dtypes = [base.dtype if not isinstance(other, bool) else self.mask(True).dtype for other in others]
        values = [
            v if isinstance(v, Value) else self.const(v, Type(d)) for v, d in zip(others, dtypes, strict=True)
        ]
        shape = max(value.shape for value in (pointers, *values))
        return [self.broadcast(value, shape) for value in (pointers, *values)]

    def load(self, base, offsets, mask=True, fill=0, **attrs):
        return self.one(Opcode.LOAD, self._lanes(base, offsets, mask, fill), **attrs)

    def store(self, base, offsets, values, mask=True):
        self.emit(Opcode.STORE, self._lanes(base, offsets, values, mask))

    def atomic(self, kind, base, offsets, values, mask=True, **attrs):
        return self.one(Opcode.ATOMIC, self._lanes(base, offsets, values, mask), kind=kind, **attrs)

    def cas(self, base, offsets, expected, values):
        return self.one(Opcode.ATOMIC_CAS, self._lanes(base, offsets, expected, values))


def buffer_of(name, array):
    return Buffer(name, array.ctypes.data, DTYPES[array.dtype], 0, array.size)


def execute(body, grid=1, sanitize=False, **args):
    """Builds `body(builder, **parameters)` and runs it. An argument is an array, a Buffer or an i32."""
    bound = [buffer_of(name, arg) if isinstance(arg, np.ndarray) else arg for name, arg in args.items()]
    types = [pointer_to(arg.dtype) if isinstance(arg, Buffer) else I32 for arg in bound]
    params = {name: Value(type_, name=name) for name, type_ in zip(args, types, strict=True)}
    function = Function("k", Block(list(params.values())))
    body(KernelBuilder(function.body), **params)
    verify(function)
    run(function, (grid, 1, 1) if isinstance(grid, int) else grid, bound, sanitize=sanitize)
