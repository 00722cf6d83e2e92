"""Answers the rustc-style call that teenygrad makes to the program in `TEENYC_PATH`."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from ..backend.triton import ptxas
from ..driver import compile_for_foreign_host
from ..frontend.entry_point import read_entry_point
from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic
from ..ir.errors import error
from ..ir.options import Options
from ..ir.pass_names import kernel_options
from ..ir.plans import Binary
from .building import default_arch
from .console import Console
from .output import write_file
from .workers import Task, run_groups

_SCRATCH_ALIGNMENT = 128
"""The alignment of the descriptors that a program builds in scratch memory."""
_PTXAS_SECONDS = 600


def run(args: argparse.Namespace, console: Console) -> None:
    arch = _arch(args.codegen)
    ptx_version = _ptx_version(arch)
    function, signature = read_entry_point(args.file)
    options = kernel_options(Options(), signature, function.span)

    def compile_entry() -> object:
        compiled = compile_for_foreign_host(
            function, arch, ptx_version, options, traced=True, max_registers=signature.max_registers
        )
        return compiled.variant.binaries[0], compiled.trace, compiled.warnings

    [(_, [outcome])] = run_groups([(None, [Task(compile_entry, f"`{function.name}`", function.span)])], 1)
    console.report(*outcome.diagnostics)
    if outcome.value is None:
        return
    binary, trace, warnings = outcome.value
    console.report(*warnings)
    if re.search(r"mlir=(debug|trace)", os.environ.get("RUSTC_LOG", "")):
        for phase, _, text, _ in trace:
            print(f"// {phase}\n{text}", file=sys.stderr)
    values = _metadata(binary)
    if os.environ.get("TEENYC_GENERATE_BIN") is not None:
        values |= _figures(binary, arch, console)
    lines = "".join(f"// meta:{key}={value}\n" for key, value in values.items())
    output: Path = args.output
    write_file(output.with_suffix(".mlir"), next(text for phase, _, text, _ in trace if phase == "ttir"))
    write_file(output, binary.image.decode().rstrip("\n") + "\n" + lines)


def _arch(codegen_options: list[str]) -> int:
    cpu = dict(option.partition("=")[::2] for option in codegen_options).get("target-cpu")
    if cpu is None:
        return default_arch()
    if not (match := re.fullmatch(r"sm_(\d{2,3})[af]?", cpu)):
        raise error(
            Code.UNSUPPORTED_ON_TARGET, f"cannot compile for `{cpu}`", help="a target looks like `sm_90`"
        )
    return int(match[1])


def _ptx_version(arch: int) -> int:
    setting = os.environ.get("TEENYC_PTX_VERSION")
    if setting and not re.fullmatch(r"[1-9][0-9]{1,2}", setting):
        raise error(Code.BAD_DEFINE, f"TEENYC_PTX_VERSION is `{setting}`", help="write 82 for PTX 8.2")
    # The driver compiles this PTX, and may be older than the ptxas that Triton would write for.
    return int(setting) if setting else 87 if arch < 100 else 88


def _metadata(binary: Binary) -> dict[str, object]:
    return {
        "name": binary.symbol,
        "num_warps": binary.threads // 32,
        "num_ctas": 1,
        "shared": binary.shared_bytes,
        "global_scratch_size": binary.scratch_bytes,
        "global_scratch_align": _SCRATCH_ALIGNMENT if binary.scratch_bytes else 1,
        "profile_scratch_size": 0,
        "profile_scratch_align": 1,
    }


def _figures(binary: Binary, arch: int, console: Console) -> dict[str, object]:
    """All of ptxas's figures, or none: teenygrad reads their absence as "not measured"."""
    from ..backend.triton.bindings import get_ptxas

    try:
        # Assemble with none of teenyc's own options, since the driver will not have them either.
        _, log = ptxas.assemble(binary.image.decode(), [str(get_ptxas(arch).path)], arch, _PTXAS_SECONDS)
    except (ptxas.PtxasFailed, subprocess.TimeoutExpired) as failure:
        log = str(failure)
    if (usage := ptxas.read_usage(log, binary.symbol)) is None:
        message = f"ptxas gave no figures for `{binary.symbol}`, so they are left out"
        console.report(Diagnostic(None, message, notes=tuple(log.splitlines()[:2]), level="warning"))
        return {}
    return {
        "num_regs": usage.registers,
        "spill_stores": usage.spill_stores,
        "spill_loads": usage.spill_loads,
        "stack_frame": usage.stack_frame,
        "cmem": ",".join(f"{bank}:{size}" for bank, size in usage.constant_banks.items()),
    }
