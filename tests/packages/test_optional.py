"""A package whose kernel has optional pointers, from Python, C and Rust."""

import ctypes
import itertools

import pytest
from numpy.testing import assert_array_equal

import teenyc
from teenyc.driver import Job
from teenyc.ir.packages import only
from teenyc.ir.processors import PROCESSORS
from teenyc.runtime.package import Manifest
from tests.ops.test_optional import SOURCE, choices
from tests.packages.mock_driver import STRICT, compiler
from tests.packages.opening import import_package
from tests.packages.rust_programs import program_in
from tests.passes.harness import function_of, leaves_for, source
from tests.tools.command import run_program, succeed, write

CALLER = """
#include "optional_cpu.h"
#include <stdio.h>
#include <stdlib.h>

int main(void) {
  float x[] = {1, 2}, gain[] = {3}, bias[] = {10, 20}, y[2];
  teenyc_cpu cpu = {0};
  cpu.workspace = malloc(cpu.workspace_size = optional_cpu_affine_workspace_size(1, 2));
  for (int turn = 0; turn < 4; turn++) {
    if (optional_cpu_affine(&cpu, x, 2, turn & 1 ? gain : NULL, 1, turn & 2 ? bias : NULL, turn & 2, y, 2, 2)) return 1;
    printf("%g %g\\n", y[0], y[1]);
  }
}
"""


@pytest.fixture(scope="module", params=["folded", "tested"])
def folder(request, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param)
    disabled = "schedule_formulas" + ",fold_options" * (request.param == "tested")
    succeed("compile", SOURCE, "--arch", "sm_90,cpu", "--c-api", "--disable", disabled, "-o", out)
    return out / "optional"


def test_from_python(folder, launch):
    kernel = import_package(folder).affine
    for arguments, expected in choices():
        launch(kernel, 2, *arguments)
        assert_array_equal(arguments[3], expected)


def test_from_c_on_the_cpu(folder, tmp_path):
    sources = write(tmp_path / "main.c", CALLER), folder / "optional_cpu.a"
    run_program(compiler(), *STRICT, f"-I{folder}", *sources, "-o", tmp_path / "main")
    assert run_program(tmp_path / "main").splitlines() == ["1 2", "3 6", "11 22", "13 26"]


@pytest.mark.parametrize("language", ["C", "Rust"])
def test_a_gpu_gets_the_variant_of_the_choice(folder, tmp_path, language):
    package = only(Manifest(folder).read_all(), lambda target: target not in PROCESSORS)
    program = program_in(language, "optional", package, tmp_path).start()

    def launched(gain, bias):
        pointers = [ctypes.c_uint64(word) for each in (2**20, gain, bias, 2**23) for word in (each, 4096)]
        assert program.call("optional_affine", 0, *pointers, 4096, 0, 0) == 0
        launch = program.launches[-1]
        return dict(zip(launch.step.arguments, launch.arguments, strict=False))

    for gain, bias in itertools.product([2**21, 0], [2**22, 0]):
        given = launched(gain, bias)
        assert (given.get("gain", 0), given.get("bias", 0)) == (gain, bias)
        flags = [given[name] & 255 for name in ("gain.is_some", "bias.is_some") if name in given]
        assert flags == ([gain != 0, bias != 0] if "tested" in folder.parent.name else [])


def test_the_ladder_of_many_optional_pointers_stays_short_and_takes_every_choice():
    names = [f"p{index}" for index in range(6)]
    body = " ".join(f"if let Some(p) = {name} {{ T::store(p + at, 1.0); }}" for name in names)
    body = f"let at = T::program_id(Axis::X) * 512 + T::arange(0, 512); {body}"
    function = function_of(source(", ".join(f"{name}: Option<T::Pointer<f32>>" for name in names), body))
    job = Job(function)
    plans = [job.plan(judge).variant.plan for judge in job.ladder()]
    assert len(plans) < 40 and not plans[-1].guard
    for given in itertools.product([0, 1], repeat=6):
        leaves = leaves_for(
            function, (1,), **{f"{name}.is_some": each for name, each in zip(names, given, strict=True)}
        )
        plan = next(plan for plan in plans if plan.admits(leaves))
        is_tested = "p0.is_some" in plan.steps[0].arguments
        assert is_tested == (0 < sum(given) < 5)
        assert is_tested or {*plan.steps[0].arguments}.intersection(names) == {
            *itertools.compress(names, given)
        }


def test_a_recorded_launch_keeps_its_choice(tmp_path, monkeypatch):
    monkeypatch.setenv("TEENYC_CPU", "native")
    monkeypatch.setenv("TEENYC_RECORD", str(recording := tmp_path / "launches.jsonl"))
    arguments, expected = [*choices(101)][1]
    teenyc.load(SOURCE, disable="schedule_formulas").affine(*arguments)
    monkeypatch.delenv("TEENYC_RECORD")
    succeed(
        "compile",
        SOURCE,
        "--arch",
        "cpu",
        "--launches",
        recording,
        "--disable",
        "schedule_formulas",
        "-o",
        tmp_path,
    )
    said = teenyc.explain(import_package(tmp_path / "optional").affine, *arguments)
    assert "made for a recorded launch" in said and "not(bias.is_some)" in said
    assert_array_equal(arguments[3], expected)
