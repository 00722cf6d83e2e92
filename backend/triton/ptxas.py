"""Runs NVIDIA's assembler and disassembler."""

from __future__ import annotations

import contextlib
import errno
import re
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...ir.codes import Code
from ...ir.errors import CompileError, error

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SPARE_BYTES = 1 << 20


class PtxasFailed(Exception):
    """ptxas failed. The message is what it printed."""


class Usage(NamedTuple):
    """What a kernel takes: registers for each thread, and the rest in bytes."""

    registers: int
    stack_frame: int
    spill_stores: int
    spill_loads: int
    constant_banks: dict[int, int]


def read_usage(log: str, symbol: str) -> Usage | None:
    """Reads one kernel's usage from the log of `assemble`, ignoring the entries for the functions that it calls."""
    found = re.search(
        rf"Function properties for {re.escape(symbol)}\s+(\d+) bytes stack frame, (\d+) bytes spill stores, "
        r"(\d+) bytes spill loads\s+.*Used (\d+) registers(.*)",
        log,
    )
    if not found:
        return None
    frame, stores, loads, registers = map(int, found.groups()[:4])
    banks = {int(bank): int(size) for size, bank in re.findall(r"(\d+) bytes cmem\[(\d+)\]", found[5])}
    return Usage(registers, frame, stores, loads, dict(sorted(banks.items())))


def no_room(failure: OSError) -> CompileError:
    return error(
        Code.NO_ROOM,
        f"cannot write the compiler's temporary files: {failure.strerror}",
        help="make room, or set TMPDIR to a folder that has some",
    )


@contextlib.contextmanager
def _temporary_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="teenyc-") as folder:
            yield Path(folder)
    except OSError as failure:
        raise no_room(failure) from None


def _run(command: Sequence[str], folder: Path, seconds: float) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
            timeout=seconds,
        )
    except OSError as failure:
        raise PtxasFailed(str(failure)) from None


def assemble(ptx: str, ptxas: Sequence[str], arch: int, seconds: float) -> tuple[bytes, str]:
    """The cubin and ptxas' log. Raises PtxasFailed, or subprocess.TimeoutExpired."""
    # The file names are fixed, because they reach the cubin.
    target = f"--gpu-name=sm_{arch}{'a' * (arch >= 90)}"
    with _temporary_folder() as folder:
        (folder / "kernel.ptx").write_text(ptx, encoding="utf-8")
        done = _run([*ptxas, "-lineinfo", "-v", target, "kernel.ptx", "-o", "kernel.cubin"], folder, seconds)
        output = folder / "kernel.cubin"
        cubin = output.read_bytes() if output.exists() else b""
        if done.returncode == 0 and _is_whole(cubin):
            return cubin, done.stderr
        # On a full disk ptxas says little or nothing, so try a write, which raises the real error.
        (folder / "spare").write_bytes(bytes(len(cubin) + _SPARE_BYTES))
    raise PtxasFailed(done.stderr or f"it ended with status {done.returncode} and no whole cubin")


def _is_whole(elf: bytes) -> bool:
    """Whether an ELF file is complete: it must reach the end of both header tables, which come last."""
    if len(elf) < 64:
        return False
    segments, sections, segment_size, segment_count, section_size, section_count = struct.unpack_from(
        "<QQ6xHHHH", elf, 32
    )
    return bool(
        len(elf) >= max(segments + segment_size * segment_count, sections + section_size * section_count)
    )


def disassemble(cubin: bytes, nvdisasm: str, seconds: float) -> str:
    with _temporary_folder() as folder:
        (folder / "kernel.cubin").write_bytes(cubin)
        flags = ["--print-code", "--print-line-info", "--print-line-info-ptx"]
        return _run([nvdisasm, *flags, "kernel.cubin"], folder, seconds).stdout
