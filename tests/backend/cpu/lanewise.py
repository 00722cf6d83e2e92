"""Runs the backend's arithmetic over arrays, with none of the lowering or the runtime round it."""

import ctypes
import functools
import platform
import subprocess
from typing import NamedTuple

import numpy as np
from llvmlite import binding, ir

from teenyc.backend.cpu import llvm
from teenyc.backend.cpu.arithmetic import ops
from teenyc.backend.cpu.machine_code import object_file
from teenyc.executor.values import NUMPY_DTYPES
from teenyc.ir.dtypes import DType
from teenyc.ir.opcodes import COMPARISONS, Opcode
from teenyc.ir.processors import PROCESSORS


class Case(NamedTuple):
    code: Opcode
    source: DType
    target: DType
    operands: int = 1
    toward_zero: bool = False

    @staticmethod
    def of(code, dtype, operands=1):
        return Case(code, dtype, DType.BOOL if code in COMPARISONS else dtype, operands)


def processors_here():
    if platform.machine() == "aarch64":
        return [PROCESSORS["aarch64"]]
    has_avx512 = binding.get_host_cpu_features().get("avx512vl")
    return [PROCESSORS[name] for name in ["x86-64-v4"] * bool(has_avx512) + ["x86-64-v3"]]


def compiled(cases, processor, lanes, listener=None):
    """An object with `void caseN(count, result, operands...)` for each. The count is a multiple of the lanes."""
    module = ir.Module()
    for number, case in enumerate(cases):
        signature = ir.FunctionType(llvm.VOID, [llvm.I64] + [llvm.POINTER] * (1 + case.operands))
        _write_loop(ir.Function(module, signature, f"case{number}"), case, processor, lanes)
    return object_file(module, processor, listener)


def _write_loop(function, case, processor, lanes):
    count, result, *operands = function.args
    entry, loop, done = (function.append_basic_block() for _ in range(3))
    b = llvm.Builder(entry, processor)
    b.branch(loop)
    b.position_at_end(loop)
    index = b.phi(llvm.I64)

    def stored(dtype):
        return llvm.I8 if dtype is DType.BOOL else llvm.element_type(dtype)

    def load(pointer):
        at = b.gep(pointer, [index], source_etype=stored(case.source))
        value = b.load(at, typ=llvm.vector_of(stored(case.source), lanes), align=1)
        return b.trunc(value, llvm.like(value, llvm.element_type(case.source)))

    values = [load(pointer) for pointer in operands]
    if case.code is Opcode.CAST:
        value = ops.cast(b, *values, case.source, case.target, case.toward_zero)
    else:
        value = ops.apply(b, case.code, case.source, values)
    value = b.zext(value, llvm.like(value, stored(case.target)))
    b.store(value, b.gep(result, [index], source_etype=stored(case.target)), align=1)
    following = b.add(index, llvm.I64(lanes))
    index.add_incoming(llvm.I64(0), entry)
    index.add_incoming(following, b.block)
    b.cbranch(b.icmp_signed("<", following, count), loop, done)
    b.position_at_end(done)
    b.ret_void()


class Loaded:
    """The cases, compiled for this machine."""

    def __init__(self, cases, lanes=None, processor=None):
        processor = processor or processors_here()[0]
        self.cases, self.lanes = list(cases), lanes or processor.lanes
        image = compiled(self.cases, processor, self.lanes)
        machine = binding.Target.from_default_triple().create_target_machine()
        self.engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self.engine.add_object_file(binding.ObjectFileRef.from_data(image))
        self.engine.finalize_object()

    def bound(self, case, *arrays):
        """A call of the case on the result's array and the operands'."""
        assert len(arrays[0]) and len(arrays[0]) % self.lanes == 0
        address = self.engine.get_function_address(f"case{self.cases.index(case)}")
        function = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(arrays))(address)
        return functools.partial(function, len(arrays[0]), *(array.ctypes.data for array in arrays))

    def run(self, case, *operands):
        out = np.empty(len(operands[0]), NUMPY_DTYPES[case.target])
        arrays = [np.ascontiguousarray(each, NUMPY_DTYPES[case.source]) for each in operands]
        self.bound(case, out, *arrays)()
        return out


class Emulated:
    """The cases, compiled for AArch64 and run under qemu. The program has no library to call."""

    TOOLS = ("aarch64-linux-gnu-gcc", "qemu-aarch64")

    def __init__(self, cases, lanes, folder):
        self.cases, self.program = list(cases), folder / "cases"
        (folder / "cases.o").write_bytes(compiled(self.cases, PROCESSORS["aarch64"], lanes))
        names = [f"case{number}" for number in range(len(self.cases))]
        (folder / "main.c").write_text(
            _MAIN.replace("DECLARED", "(), ".join(names)).replace("ALL", ", ".join(names))
        )
        flags = ["-static", "-nostdlib", "-std=gnu11", "-o", self.program]
        subprocess.run([self.TOOLS[0], *flags, "main.c", "cases.o"], cwd=folder, check=True)

    def run(self, case, *operands):
        count = len(operands[0])
        sizes = [self.cases.index(case), count, count * case.source.bytes, count * case.target.bytes]
        data = b"".join(each.tobytes() for each in (np.int64(sizes), *operands))
        done = subprocess.run([self.TOOLS[1], self.program], input=data, capture_output=True, check=True)
        return np.frombuffer(done.stdout, NUMPY_DTYPES[case.target])


_MAIN = """
void DECLARED();
static void (*cases[])() = {ALL};
static long in[1 << 20], out[1 << 20];

static long call(long number, long file, void *data, long size) {
    register long x8 asm("x8") = number, x0 asm("x0") = file, x1 asm("x1") = (long)data, x2 asm("x2") = size;
    asm volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
    return x0;
}

void _start(void) {
    enum { READ = 63, WRITE = 64, EXIT = 93 };
    char *at = (char *)in, *first = (char *)(in + 4);
    for (long got; (got = call(READ, 0, at, 1 << 16)) > 0;) at += got;
    cases[in[0]](in[1], out, first, first + in[2], first + 2 * in[2]);
    call(WRITE, 1, out, in[3]);
    call(EXIT, 0, 0, 0);
}
"""
