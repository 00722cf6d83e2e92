"""Builds generated kernels as C libraries for one processor, with a program that checks them all.

`sh FOLDER/run.sh` then links and runs that. It needs gcc and no Python, so the folder may go to another machine.
On a machine of another kind it takes Debian's cross compiler and qemu-user.
"""

import argparse
import functools
import io
import shutil
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from teenyc.ir.processors import PROCESSORS
from teenyc.tools import compile as compile_command
from teenyc.tools.main import main as teenyc_command
from tests.edges import DTYPES, FLOATS
from tests.fuzz import compare
from tests.fuzz.generate import generate
from tests.fuzz.passing import Pointer
from tests.fuzz.summary import Summary
from tests.fuzz.workers import run_all

_EXAMPLE = Path(__file__).parents[2] / "examples" / "c_mlp"
_PATIENCE_SECONDS = 600
_SCRIPT = """\
set -e
cd "$(dirname "$0")"
if [ "$(uname -m)" = {machine} ]; then cc=gcc emulator=; else cc={machine}-linux-gnu-gcc emulator=qemu-{machine}; fi
$cc -pthread ${{emulator:+-static}} through_c.c pool.c seed_*_cpu.a -o through_c
$emulator ./through_c
"""


class BuildLibrary(NamedTuple):
    """A way for `compare.check` to try a kernel. It runs `teenyc compile --c-api`, with the whole ladder."""

    folder: Path
    processor: str

    def attempt(self, seed, kernel, machine, options, fired):
        name, build = f"seed_{seed}", compile_command.build

        def with_options(requests, settings, console):
            for built in build(requests, settings._replace(options=options), console):
                ladder = built.ladders[self.processor] if built else ()
                fired.update(each for compiled in ladder for each in compiled.variant.plan.passes)
                yield built

        with (
            tempfile.TemporaryDirectory() as work,
            mock.patch.object(compile_command, "build", with_options),
            redirect_stderr(io.StringIO()) as said,
            redirect_stdout(said),
        ):
            (source := Path(work, f"{name}.rs")).write_text(kernel.source())
            if teenyc_command(
                ["compile", str(source), "--arch", self.processor, "--c-api", "-j1", "-o", work]
            ):
                return f"CompileError\n{said.getvalue()}"
            for path in Path(work, name).glob(f"{name}_cpu.*"):
                shutil.copy(path, self.folder)
        (self.folder / f"{name}.pools").write_bytes(b"".join(_pools(kernel, machine)))
        (self.folder / f"{name}.case").write_text(_case(seed, kernel))
        return ""


def _pools(kernel, machine):
    for pool in kernel.pools:
        dtype, is_float = DTYPES[pool.dtype], pool.dtype in FLOATS
        sign = (is_float and not kernel.compares_bits) << 8 * dtype.itemsize - 1
        yield np.array([dtype.itemsize, len(pool.initial), sign], np.uint64).tobytes()
        yield np.array(pool.initial, dtype).tobytes()
        yield machine.memory[pool].astype(np.float64 if is_float else dtype).astype(dtype).tobytes()


def _case(seed, kernel):
    def address(pointer):
        if pointer is None:
            return "NULL"
        view = pointer.view
        return (
            f"(void *)(pools[{kernel.pools.index(view.pool)}] + {view.start * DTYPES[view.dtype].itemsize})"
        )

    def array(type_, items):
        return f"(const void *)({type_}[]){{{', '.join(map(str, items))}}}"

    arguments, sizes = ["cpu", *kernel.grid], ["workers", *kernel.grid]
    for value in kernel.passing.values:
        if value is None or isinstance(value, Pointer):
            arguments += [address(value), value.size if value else 0]
            continue
        if isinstance(value, list) and any(isinstance(item, Pointer) for item in value):
            arguments += [
                array("void *", map(address, value)),
                array("size_t", (p.size if p else 0 for p in value)),
            ]
        elif isinstance(value, list):
            arguments.append(array("int32_t", value))
        for own in (arguments, sizes):
            own.append(len(value) if isinstance(value, list) else value)
    arguments, sizes = (", ".join(map(str, own)) for own in (arguments, sizes))
    return f'#include "seed_{seed}_cpu.h"\nCASE({seed}, ({arguments}), ({sizes}))\n'


def write_program(folder, processor):
    """For every kernel that is in the folder."""
    seeds = sorted(int(path.stem.removeprefix("seed_")) for path in folder.glob("seed_*.case"))
    lines = [
        *(f'#include "seed_{seed}.case"' for seed in seeds),
        "#define ROWS " + " ".join(f"ROW({s})" for s in seeds),
    ]
    (folder / "cases.h").write_text("\n".join(lines) + "\n")
    (folder / "run.sh").write_text(_SCRIPT.format(machine=PROCESSORS[processor].machine))
    for path in (Path(__file__).with_suffix(".c"), _EXAMPLE / "pool.c", _EXAMPLE / "pool.h"):
        shutil.copy(path, folder)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.through_c", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="a later run for the same processor adds to it")
    add("--arch", choices=PROCESSORS, required=True)
    add("--count", type=int, default=100)
    add("--seed", type=int, default=0, help="of the first kernel; the others follow it")
    add("--jobs", type=int, default=1)
    args = parser.parse_args(argv)
    args.folder.mkdir(parents=True, exist_ok=True)
    seeds = range(args.seed, args.seed + args.count)
    job = functools.partial(compare.check, way=BuildLibrary(args.folder, args.arch), settings=None)
    summary = Summary(seeds, args.folder / "failures")
    for result in run_all(job, seeds, args.jobs, _PATIENCE_SECONDS, [compare.__name__]):
        lost = result.loss and compare.failed(
            result.seed, generate(result.seed)[0], "", f"the worker {result.loss}"
        )
        summary.add(lost or result.value)
    write_program(args.folder, args.arch)
    summary.print(f"are built. To check them: sh {args.folder / 'run.sh'}")
    return bool(summary.failed)


if __name__ == "__main__":
    sys.exit(main())
