"""NAME_cpu.h and NAME_cpu.a, as C and C++ programs use them."""

import shutil
from pathlib import Path

import pytest

from teenyc.runtime.processors import runnable
from tests.fuzz import compare, through_c
from tests.packages.cpu.building import OPS, aarch64_program, on_x86, program
from tests.packages.mock_driver import STRICT, compiler
from tests.tools.command import contents, run_program, storing, succeed, write

pytestmark = on_x86
CALLER = Path(__file__).with_name("caller.c")
STORE = "T::store(y + at, T::load(x + at, Some(at < n)) * factor, Some(at < n));"
EXPECTED = {
    "alone": "0\n100000 right, then -1; 0 calls of 0",
    "threads": "0\n100000 right, then -1; 1 calls of 2",
    "small": "0\n100 right, then -1; 0 calls of 0",
    "short buffer": "-6\nprogram 4375, value 70000\nout-of-bounds store of `y`, in `scale`\n"
    f"  --> ops.rs:5:5\n   | {STORE}\n70000 right, then -1; 1 calls of 5",
    "short workspace": "-3\nthe workspace is NULL or too small: `ops_cpu_scale_workspace_size` gives its size\n"
    "0 right, then -1; 0 calls of 0",
    "division": "0\n2000",
    "by zero": "-6\nprogram 777, value 7002\ninteger division by zero, or one that overflows, in `divide`\n"
    "  --> ops.rs:14:26\n   | T::store(x + at, T::load(x + at) / T::load(by + at));\n777",
    "scalars": "0\n1 -2 200 -300 4e+09 -5e+09 9.22337e+18 -2.5 0.25 1e+100",
    "empty grid": "0",
    "bad grid": "-2\na grid's sizes run from 0 to 2147483647, 65535 and 65535",
    "null": "-1\n`x` is NULL with a length, or is not aligned to its 4-byte elements",
    "no workers": "-1\nthere is a `parallel_for`, but `workers` is less than 1",
    "endless": "-1\n`x` spans more than 2147483647 elements, and the kernel's i32 offsets would overflow: "
    "compute them in i64",
    "no cpu": "-1",
}


def findings(*command):
    sections = (section.partition("\n") for section in run_program(*command).split("== ")[1:])
    return {name: text.strip() for name, _, text in sections}


@pytest.fixture(scope="module")
def caller(built_ops, tmp_path_factory):
    path = tmp_path_factory.mktemp("caller") / "caller"
    return program(path, "-std=c99", f"-I{built_ops}", CALLER, built_ops / "ops_cpu.a")


def test_from_c(caller):
    assert findings(*caller) == EXPECTED | {"target": runnable()[0]}


def test_from_c_on_aarch64(ops, tmp_path):
    command = aarch64_program(tmp_path / "caller", f"-I{ops}", CALLER, ops / "ops_cpu_aarch64.a")
    assert findings(*command) == EXPECTED | {"target": "aarch64"}


def test_a_processor_without_avx_512_runs_the_avx2_code(caller):
    assert findings(compiler("qemu-x86_64"), "-cpu", "Haswell", *caller) == EXPECTED | {"target": "x86-64-v3"}


@pytest.mark.parametrize("model", ["qemu64", "IvyBridge", "Haswell,-xsave"])
def test_an_older_processor_is_refused(caller, model):
    found = findings(compiler("qemu-x86_64"), "-cpu", model, *caller)
    assert found["target"] == "none"
    assert found["alone"].startswith(
        "-4\n`scale` has no code for this processor, only for x86-64-v4, x86-64-v3"
    )


def test_two_packages_and_a_gpu_header_in_one_cxx_program(ops, tmp_path):
    """Their kernels have one name, and one of them a parameter that C++ reserves."""
    source = write(tmp_path / "other.rs", storing(7, "scale").replace("y", "new"))
    succeed("compile", source, "--arch", "sm_90,cpu", "--c-api", "-o", tmp_path)
    main = """#include "ops_cpu.h"
        #include "other.h"
        #include "other_cpu.h"
        #include <cstdio>
        int main() {
          static char workspace[1 << 14];
          teenyc_cpu cpu = {};
          cpu.workspace = workspace, cpu.workspace_size = sizeof workspace;
          float x = 3; int32_t y = 0;
          int status = ops_cpu_scale(&cpu, 1, 1, 1, &x, 1, &x, 1, 1, 2) + other_cpu_scale(&cpu, 1, 1, 1, &y, 1);
          std::printf("%d %g %d", status, x, y);
        }"""
    archives = [
        "-Wl,--whole-archive",
        ops / "ops_cpu.a",
        tmp_path / "other/other_cpu.a",
        "-Wl,--no-whole-archive",
    ]
    words = [
        "-std=c++11",
        f"-I{ops}",
        f"-I{tmp_path / 'other'}",
        write(tmp_path / "main.cc", main),
        *archives,
    ]
    assert run_program(*program(tmp_path / "main", *words, cc="g++")) == "0 6 7"


@pytest.mark.parametrize(
    ("cc", "name"), [("gcc", "ops_cpu.a"), ("aarch64-linux-gnu-gcc", "ops_cpu_aarch64.a")]
)
def test_it_needs_no_other_library_and_shows_only_the_header_s_names(ops, tmp_path, cc, name):
    flags = ["-shared", "-nostdlib", "-Wl,--no-undefined,--fatal-warnings,-z,text,--whole-archive"]
    run_program(compiler(cc), *STRICT, *flags, ops / name, "-o", tmp_path / "ops.so")
    shown = run_program(compiler("nm"), "--dynamic", "--just-symbols", tmp_path / "ops.so").split()
    kernels = [f"ops_cpu_{kernel}" for kernel in ("divide", "scalars", "scale")]
    assert set(shown) == {"ops_cpu_target", *kernels, *(f"{each}_workspace_size" for each in kernels)}


def test_the_bytes_are_the_same_anywhere_and_need_no_tools(built_ops, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.chdir(tmp_path)
    succeed("compile", shutil.copy(OPS, "."), "--arch", "x86-64-v3,x86-64-v4,aarch64", "--c-api", "-j", 1)
    assert contents(tmp_path / "build" / "ops") == contents(built_ops)


def test_a_later_compile_leaves_no_stale_archive(ops):
    (ops / "main.o").write_text("mine")
    (ops / "manifest.json").unlink()
    succeed("compile", OPS, "-k", "scalars", "--arch", "aarch64", "--c-api", "-o", ops.parent)
    kept = {name for name in contents(ops) if name.endswith((".a", ".o"))}
    assert {name for name in kept if not name.startswith("scalars.aarch64")} == {"main.o", "ops_cpu.a"}


def test_generated_kernels_on_aarch64(tmp_path):
    compiler("aarch64-linux-gnu-gcc"), compiler("qemu-aarch64")
    for seed in range(6):
        assert compare.check(seed, through_c.BuildLibrary(tmp_path, "aarch64"), None).failure == ""
    through_c.write_program(tmp_path, "aarch64")
    assert run_program("sh", tmp_path / "run.sh") == "6 of 6 kernels agree as aarch64\n"

    pools = tmp_path / "seed_3.pools"
    pools.write_bytes(pools.read_bytes()[:-1] + b"\x55")
    with pytest.raises(AssertionError, match=r"seed 3, 1 workers: element .*\n5 of 6"):
        run_program("qemu-aarch64", "through_c", cwd=tmp_path)
