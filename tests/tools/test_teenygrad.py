"""The call that teenygrad makes to `TEENYC_PATH`."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from teenyc.backend.triton import ptxas
from teenyc.backend.triton.bindings import get_ptxas
from tests.tools.command import MATMUL, SCALE, run_program, succeed, teenyc, write

PRELUDE = """\
#![no_core]
pub unsafe auto trait Sync {}
pub mod triton { pub trait Triton { fn name<'a>(text: &'a str) -> &'a str; } }
pub use triton::*;
"""


def driver_input(kernel, call, parameters):
    function = kernel[kernel.index("fn ") :]
    name = call.partition(":")[0]
    arguments = ", ".join(parameter.partition(":")[0] for parameter in parameters.split(", "))
    return (
        f"{PRELUDE}pub {function}\ntype LlvmTriton = triton::llvm::triton::LlvmTriton;\n"
        f'#[no_mangle]\npub extern "C" fn {name}_entry_point({parameters}) {{ {call}({arguments}); }}\n'
    )


SCALE_INPUT = driver_input(
    SCALE, "scale::<LlvmTriton, f32, 128>", "x: *mut f32, y: *mut f32, n: i32, factor: f32"
)
MATMUL_INPUT = driver_input(
    MATMUL.read_text(),
    "matmul_bias::<LlvmTriton, f32, 32, 32, 32>",
    "a: *mut f32, b: *mut f32, bias: *mut f32, c: *mut f32, M: i32, N: i32, K: i32",
)


def words(text, *more):
    return [
        write("k_1f.rs", text).absolute(),
        *["-Copt-level=3", "-Zcodegen-backend=mlir", "--emit=obj", f"-o{os.getcwd()}/k_1f.o.tmp.77"],
        *[
            "--target=nvptx64-nvidia-cuda",
            "--crate-type=lib",
            "-C",
            "overflow-checks=off",
            "--frontend=triton",
        ],
        *more,
    ]


@pytest.mark.parametrize(
    ("text", "name", "arch", "widths"),
    [
        (SCALE_INPUT, "scale", 75, "64 64 32 32"),
        (SCALE_INPUT, "scale", 89, "64 64 32 32"),
        (MATMUL_INPUT, "matmul_bias", 90, "64 64 64 64 32 32 32"),
    ],
    ids=["sm_75", "sm_89", "descriptors"],
)
def test_the_output_is_ptx_that_assembles_when_cut_as_teenygrad_cuts_it(text, name, arch, widths):
    succeed(*words(text, f"-Ctarget-cpu=sm_{arch}"))
    assert sorted(os.listdir()) == ["k_1f.o.tmp.77", "k_1f.o.tmp.mlir", "k_1f.rs"]
    assert f"@{name}_entry_point" in Path("k_1f.o.tmp.mlir").read_text()
    ptx = Path("k_1f.o.tmp.77").read_text()
    assert ".version 8.7" in ptx
    meta = dict(re.findall(r"^// meta:(\w+)=(\S+)$", ptx, re.MULTILINE))
    assert (meta["name"], meta["num_warps"]) == (f"{name}_entry_point", "4")
    assert (int(meta["global_scratch_size"]) > 0) == ("tensormap" in ptx)
    assert (int(meta["shared"]) > 0) == (name == "matmul_bias")
    assert re.findall(r"\.param \.[ubf](\d+) .*_entry_point_param_", ptx) == [*widths.split(), "64", "64"]
    cut = write("cut.ptx", re.split(r"^\s*(?:\.file|\.section\s+\.debug_)", ptx, flags=re.MULTILINE)[0])
    run_program(get_ptxas(arch).path, f"--gpu-name=sm_{arch}{'a' * (arch >= 90)}", cut, "-o", "cut.cubin")


def test_the_environment_sets_the_ptx_version_and_asks_for_each_phase(monkeypatch):
    monkeypatch.setenv("TEENYC_PTX_VERSION", "82")
    monkeypatch.setenv("RUSTC_LOG", "rustc_codegen_llvm::mlir=debug")
    assert "// ttgir\n" in succeed(*words(SCALE_INPUT, "-C", "target-cpu=sm_80")).err
    assert ".version 8.2" in Path("k_1f.o.tmp.77").read_text()


def metadata():
    return dict(re.findall(r"^// meta:(\w+)=(\S*)$", Path("k_1f.o.tmp.77").read_text(), re.MULTILINE))


def test_ptxas_s_figures_are_given_when_asked_for(monkeypatch):
    succeed(*words(SCALE_INPUT, "-Ctarget-cpu=sm_80"))
    plain = metadata()
    monkeypatch.setenv("TEENYC_GENERATE_BIN", "1")
    succeed(*words(SCALE_INPUT, "-Ctarget-cpu=sm_80"))
    figures = dict(metadata().items() - plain.items())
    command = [get_ptxas(80).path, "-v", "--gpu-name=sm_80", "k_1f.o.tmp.77", "-o", "k.cubin"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert f"Used {figures.pop('num_regs')} registers" in log
    # Bank 0 has 352 bytes of the driver's, then the parameters and the two scratch pointers.
    assert figures == {"spill_stores": "0", "spill_loads": "0", "stack_frame": "0", "cmem": "0:392"}


def test_figures_are_those_of_the_entry_and_not_of_a_function_that_it_calls():
    log = """\
ptxas info    : Function properties for k_helper
    8 bytes stack frame, 1 bytes spill stores, 2 bytes spill loads
ptxas info    : Compiling entry function 'k' for 'sm_80'
ptxas info    : Function properties for k
    40 bytes stack frame, 24 bytes spill stores, 16 bytes spill loads
ptxas info    : Used 255 registers, used 1 barriers, 8 bytes cmem[2], 376 bytes cmem[0]
"""
    assert ptxas.read_usage(log, "k") == (255, 40, 24, 16, {0: 376, 2: 8})


def test_figures_that_could_not_be_measured_are_left_out(monkeypatch):
    def fail(*arguments):
        raise ptxas.PtxasFailed("ptxas fatal: out of memory")

    monkeypatch.setenv("TEENYC_GENERATE_BIN", "1")
    # The compile itself, in its worker, needs the real one.
    parent, assemble = os.getpid(), ptxas.assemble
    monkeypatch.setattr(
        ptxas, "assemble", lambda *given: (fail if os.getpid() == parent else assemble)(*given)
    )
    assert "out of memory" in succeed(*words(SCALE_INPUT, "-Ctarget-cpu=sm_80")).err
    assert metadata().keys().isdisjoint(["num_regs", "spill_stores", "spill_loads", "stack_frame", "cmem"])


@pytest.mark.parametrize(
    ("text", "cpu", "expected"),
    [
        (SCALE_INPUT, "sm_61", "cannot compile for sm_61"),
        (SCALE_INPUT, "native", "cannot compile for `native`"),
        (SCALE_INPUT.replace("128", "0"), "sm_89", "E0402"),
        (PRELUDE, "sm_89", "_entry_point"),
    ],
    ids=["old card", "no card", "bad kernel", "no kernel"],
)
def test_a_failure_is_on_stderr_and_writes_nothing(text, cpu, expected):
    status, _, err = teenyc(*words(text, f"-Ctarget-cpu={cpu}"))
    assert status == 1
    assert expected in err
    assert os.listdir() == ["k_1f.rs"]
