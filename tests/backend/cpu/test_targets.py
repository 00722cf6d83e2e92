"""On each target, arithmetic needs no library, and gives the right values where it can be run.

The suite has a part. `python -m tests.backend.cpu.test_targets` does every dtype at every width.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from teenyc.ir.dtypes import DType
from teenyc.ir.processors import PROCESSORS
from tests.backend.cpu.accuracy import BOUNDS, case_of, check_function
from tests.backend.cpu.lanewise import Emulated, Loaded, compiled, processors_here
from tests.backend.cpu.test_arithmetic import check_exact, exact_cases
from tests.edges import DTYPES


def all_cases(dtype):
    return list(
        dict.fromkeys(exact_cases(dtype) + [case_of(name, dtype) for name in BOUNDS if dtype.is_float])
    )


def check_values(dtype, built):
    for case in exact_cases(dtype):
        check_exact(case, built.run)
    for name in BOUNDS if dtype.is_float else ():
        check_function(name, dtype, built.run)


def outside_symbols(dtype, processor, lanes, folder):
    (folder / "all.o").write_bytes(compiled(all_cases(dtype), processor, lanes))
    return subprocess.check_output(["nm", "--undefined-only", folder / "all.o"], text=True).split()


@pytest.mark.skipif(not shutil.which("nm"), reason="needs binutils")
@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize(("dtype", "lanes"), [(DType.F16, 2), (DType.F64, 4), (DType.U64, 1)])
def test_no_library_is_needed(dtype, lanes, processor, tmp_path):
    assert outside_symbols(dtype, PROCESSORS[processor], lanes, tmp_path) == []


@pytest.mark.skipif(not all(map(shutil.which, Emulated.TOOLS)), reason="needs qemu-user and gcc for AArch64")
def test_f32_on_aarch64(tmp_path):
    check_values(DType.F32, Emulated(all_cases(DType.F32), 16, tmp_path))


def main(folder):
    for dtype in map(DType, DTYPES):
        for lanes in (1, 2, 4, 8, 16, 32):
            for processor in PROCESSORS.values():
                if lanes > processor.lanes:
                    continue
                if processor in processors_here():
                    check_values(dtype, Loaded(all_cases(dtype), lanes, processor))
                elif processor.name == "aarch64":
                    check_values(dtype, Emulated(all_cases(dtype), lanes, folder))
                assert not outside_symbols(dtype, processor, lanes, folder), (dtype, processor, lanes)
        print(dtype, "is right", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
