"""Packages with CPU code, from Python and from the command line."""

import json
import os
import re

import numpy as np
import pytest

import teenyc
from teenyc.runtime import package as package_module
from teenyc.runtime.processors import runnable
from tests.packages.cpu.building import OPS, on_x86
from tests.packages.opening import import_package
from tests.tools import command
from tests.tools.command import storing, succeed, write

pytestmark = on_x86
ASSEMBLY = """#[kernel]
fn halve<T: Triton>(x: T::Pointer<f32>) {
    let at = x + T::arange(0, 4);
    T::store(at, T::inline_asm_elementwise::<f32>("mul.f32 $0, $1, 0.5;", "=f,f", true, 1, T::load(at)));
}
"""


@pytest.fixture(autouse=True)
def natively(monkeypatch):
    monkeypatch.delenv("TEENYC_CPU", raising=False)


def scaled(folder):
    """The binaries that gave the right values."""
    kernel, x, y = import_package(folder).scale, np.arange(99, dtype=np.float32), np.zeros(99, np.float32)
    kernel[7](x, y, 99, 3.0)
    np.testing.assert_array_equal(y, 3 * x)
    return [binary.image for variant in kernel._variants() for binary in variant.binaries]


def test_it_runs_the_best_code_that_the_processor_has(ops, monkeypatch):
    assert scaled(ops)[0] in [path.read_bytes() for path in ops.glob(f"scale.{runnable()[0]}.*.o")]
    monkeypatch.setenv("TEENYC_CPU", "x86-64-v3")
    assert scaled(ops)[0] in [path.read_bytes() for path in ops.glob("scale.x86-64-v3.*.o")]


def test_a_fault_has_its_line(ops):
    with pytest.raises(teenyc.KernelFault, match=r"(?s)division of 5 by zero.*ops.rs:14"):
        import_package(ops).divide(np.full(1, 5, np.int32), np.zeros(1, np.int32), 1, 1, 1)


def test_a_damaged_object_is_never_loaded(ops):
    for path in ops.glob("*.o"):
        path.write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(teenyc.LaunchError, match=r"\.o does not match its checksum"):
        scaled(ops)


def test_no_code_for_this_machine(tmp_path, monkeypatch):
    succeed("compile", OPS, "-k", "scale", "--arch", "aarch64", "-o", tmp_path)
    with pytest.raises(
        teenyc.LaunchError, match=f"only for aarch64; .* --arch aarch64 --arch {runnable()[0]}`"
    ):
        scaled(tmp_path / "ops")
    monkeypatch.setenv("TEENYC_CPU", "reference")
    scaled(tmp_path / "ops")
    kernel, x = import_package(tmp_path / "ops").scale, np.zeros(99, np.float32)
    assert "assumes: nothing" in teenyc.explain(kernel[7], x, x.copy(), 99, 3.0)


def test_a_gpu_s_plans_stand_in_with_a_warning(tmp_path):
    succeed("compile", write(tmp_path / "k.rs", storing(7)), "--arch", "aarch64,sm_90", "-o", tmp_path)
    with pytest.warns(teenyc.PerformanceWarning, match="only for sm_90, aarch64, ptx.*run on the executor"):
        import_package(tmp_path / "k").fill[1](y := np.zeros(1, np.int32))
    assert y == 7


def test_llvmlite_is_missed_by_name(ops, monkeypatch):
    monkeypatch.setattr(package_module, "find_spec", lambda name: None)
    with pytest.raises(teenyc.LaunchError, match="needs `llvmlite`"):
        scaled(ops)


def test_with_no_arch_a_package_has_no_cpu_code(tmp_path):
    said = succeed("compile", write(tmp_path / "k.rs", storing(7)), "--c-api", "-o", tmp_path).out
    assert ("`--arch cpu`" in said) == ("with no GPU" in said)
    assert [name for name in os.listdir(tmp_path / "k") if "cpu" in name or name.endswith(".o")] == []


def test_a_recorded_launch_gets_its_variant(tmp_path, monkeypatch):
    monkeypatch.setenv("TEENYC_RECORD", str(tmp_path / "launches"))
    teenyc.load(OPS).scale[7](np.zeros(99, np.float32), np.zeros(99, np.float32), 99, 3.0)
    monkeypatch.delenv("TEENYC_RECORD")
    succeed(
        "compile", OPS, "-k", "scale", "--launches", tmp_path / "launches", "--arch", "cpu", "-o", tmp_path
    )
    kernel, x = import_package(tmp_path / "ops").scale, np.zeros(99, np.float32)
    assert "made for a recorded launch" in teenyc.explain(kernel[7], x, x.copy(), 99, 3.0)


def test_inspect(ops):
    shown = succeed("inspect", ops).out
    assert "--arch aarch64 --arch x86-64-v3 --arch x86-64-v4 --c-api" in shown
    assert re.search(
        r"x86-64-v4 variant 1\n(.*\n)+? +step 1: \d+ bytes of object file, \d+ bytes of workspace", shown
    )
    assert "warps" not in shown


def test_emit_takes_the_targets_that_have_the_phase():
    def emitted(phase, *archs):
        return command.teenyc("compile", OPS, "-k", "scale", "-O0", "--emit", phase, *archs)

    shown = emitted("asm", "--arch", "sm_90,x86-64-v3,aarch64").out
    assert re.search(r"^# scale, x86-64-v3, .*vmulps.*ymm", shown, re.M | re.S) and "sm_90" not in shown
    assert re.search(r"^// scale, aarch64, .*fmul\s+v\d+\.4s", shown, re.M | re.S)
    assert runnable()[0] in emitted("asm").out
    assert "fmul <16 x float>" in emitted("llir", "--arch", "aarch64").out
    for refused in emitted("ptx", "--arch", "cpu"), emitted("asm", "--arch", "sm_90"):
        assert refused.status == 1 and "`--arch` names none" in refused.err


def test_dumps_opt_and_the_report(tmp_path):
    words = [OPS, "-k", "scalars", "--arch", "aarch64", "-o"]
    succeed("compile", *words, tmp_path, "--dump-dir", tmp_path / "dumps")
    dumps = sorted((tmp_path / "dumps/ops/scalars/aarch64.1").iterdir())
    assert [path.suffix for path in dumps[-3:]] == [".ir", ".llir", ".asm"]

    assert "scalars" in succeed("opt", dumps[1], "--arch", "aarch64", "--passes", "solve_loops").out
    refused = command.teenyc("opt", dumps[1], "--arch", "aarch64", "--passes", "choose_tma")
    assert refused.status == 1 and "`choose_tma` is for GPUs, and not for aarch64" in refused.err

    succeed("report", *words, tmp_path / "page.html")
    data = json.loads(re.search(r'id="data">(.*?)</script>', (tmp_path / "page.html").read_text())[1])
    phases = dict(data["ladders"][0]["variants"][0]["phases"])
    assert list(phases) == ["IR", "LLIR", "ASM"]
    assert any(
        text.startswith("  st") and "store" in data["source"][row][1] for text, row, _ in phases["ASM"][0]
    )


def test_inline_assembly_is_refused_at_its_line(tmp_path):
    refused = command.teenyc(
        "compile", write(tmp_path / "k.rs", ASSEMBLY), "--arch", "aarch64", "-o", tmp_path
    )
    assert refused.status == 1 and not (tmp_path / "k").exists()
    assert re.search(r"E0504.*inline assembly.*\n.*k.rs:4(?s:.*)for aarch64", refused.err)


def test_an_unknown_processor_gets_the_list():
    refused = command.teenyc("compile", OPS, "--arch", "x86-64-v2")
    assert refused.status == 2 and "aarch64, x86-64-v3, x86-64-v4" in refused.err
