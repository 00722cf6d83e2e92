"""Takes one function through Triton's stages and ptxas. It needs no GPU."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..ir.codes import Code
from ..ir.diagnostics import error
from ..ir.errors import CompileError
from ..ir.nodes import Function
from ..ir.opcodes import ACCESSES, ELEMENTWISE, Opcode, Precision
from ..ir.plans import Binary, TensorMap
from ..ir.types import DType
from ..ir.verify import verify
from .break_runs import break_runs
from .guard_divisors import guard_divisors
from .hide_constants import hide_constants
from .line_table import with_true_lines
from .triton_api import Toolchain, disassembler, ir, passes
from .ttir import build_module, symbol_of

STAGES = ("ttir", "ttgir", "llir", "ptx", "sass")
MAX_INSTRUCTIONS = 100_000
"""Triton unrolls every op over a thread's elements. At this size it takes about a minute."""
Listener = Callable[[str, str], None]
"""Gets the name and the text of each stage's output."""

_DRIVER_TYPE_NUMBERS = {8: 10, 9: 8, 10: 9}
"""Triton numbers TMA's element types as the device does, which differs from the driver in these."""


def compile_function(
    function: Function,
    arch: int,
    num_warps: int,
    num_stages: int,
    *,
    as_ptx: bool = False,
    ptx_version: int | None = None,
    max_registers: int | None = None,
    listener: Listener | None = None,
) -> Binary:
    """With `as_ptx`, the image is PTX text, and registers and spills are unknown and given as 0."""
    verify(function)
    _check_size(function, 32 * num_warps)
    try:
        toolchain = Toolchain(arch, num_warps, num_stages, ptx_version, max_registers)
        ptx = _lower(function, toolchain, listener)
    except RuntimeError as failure:
        raise _failed(function, arch, "Triton", str(failure)) from None
    image, log = (ptx.encode(), "") if as_ptx else _assemble(function, ptx, arch, toolchain.ptxas)
    if listener and not as_ptx:
        listener("sass", _disassemble(image))

    meta = toolchain.metadata
    if (meta["tmem_size"] or 0) > 512:
        raise _failed(
            function, arch, "Triton", "its accumulators do not fit in tensor memory: lower the block sizes"
        )
    names = [param.name for param in function.params if param.type.is_descriptor]
    tensor_maps = tuple(
        TensorMap(
            name,
            _DRIVER_TYPE_NUMBERS.get(m["elem_type"], m["elem_type"]),
            m["elem_size"],
            tuple(m["block_size"]),
            m["swizzle"],
        )
        for name, m in zip(names, meta["tensordesc_meta"] or (), strict=True)
    )
    registers, spills = (
        re.search(pattern, log) for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    )
    return Binary(
        image,
        symbol_of(function),
        32 * meta["num_warps"],
        meta["shared"],
        meta["global_scratch_size"] or 0,
        tensor_maps,
        int(registers[1]) if registers else 0,
        int(spills[1]) if spills else 0,
    )


def _check_size(function: Function, threads: int) -> None:
    instructions = 0
    for op in function.walk():
        if op.code is Opcode.DOT:
            operand = op.operands[0]
            on_tensor_cores = operand.dtype.bits < 32 or (
                operand.dtype is DType.F32 and op.attrs["precision"] != Precision.IEEE
            )
            instructions += (
                op.result.type.size * operand.shape[-1] // threads // (32 if on_tensor_cores else 1) * 2
            )
        elif op.code in ELEMENTWISE or op.code in ACCESSES:
            instructions += max(1, max(value.type.size for value in op.operands) // threads)
    if instructions > MAX_INSTRUCTIONS:
        raise error(
            Code.LIMIT,
            f"`{function.name}` unrolls to about {instructions} instructions a thread, "
            f"past the limit of {MAX_INSTRUCTIONS}",
            function.span,
            help="use smaller blocks, or more warps",
        )


def _lower(function: Function, toolchain: Toolchain, listener: Listener | None) -> str:
    module = build_module(hide_constants(guard_divisors(break_runs(function))), toolchain.context)
    if not module.verify():
        raise RuntimeError("the TTIR does not verify")
    stages = toolchain.stages
    if any(op.code is Opcode.REDUCE and op.operands[0].type.rank == 3 for op in function.walk()):
        stages["ttir"] = _simplify_without_combining
    for name in STAGES[:-1]:
        module = stages[name](module, toolchain.metadata)
        if name == "ptx":
            module = with_true_lines(module, function)
        if listener:
            listener(name, module if isinstance(module, str) else module.str())
    # File names reach its comments, and ptxas takes only ASCII.
    return str(module).encode("ascii", "backslashreplace").decode()


def _simplify_without_combining(module: Any, metadata: dict[str, Any]) -> Any:
    """Triton's own stage would turn the sum of a 3-D product into a `dot`, at TF32's precision."""
    manager = ir.pass_manager(module.context)
    for add in (passes.common.add_canonicalizer, passes.ttir.add_reorder_broadcast, passes.common.add_cse):
        add(manager)
    manager.run(module, "make_ttir")
    return module


def _assemble(function: Function, ptx: str, arch: int, ptxas: str) -> tuple[bytes, str]:
    # The file names are fixed, because they reach the cubin.
    command = [
        ptxas,
        "-lineinfo",
        "-v",
        f"--gpu-name=sm_{arch}{'a' * (arch >= 90)}",
        "kernel.ptx",
        "-o",
        "kernel.cubin",
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode:
            raise _failed(function, arch, "ptxas", done.stderr)
        return Path(folder, "kernel.cubin").read_bytes(), done.stderr


def _disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [disassembler(), "--print-code", "--print-line-info", file.name]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stdout


def _failed(function: Function, arch: int, tool: str, output: str) -> CompileError:
    message = f"{tool} could not compile `{function.name}` for sm_{arch}"
    return error(Code.BACKEND_FAILED, message, function.span, notes=output.strip().splitlines()[:5])
