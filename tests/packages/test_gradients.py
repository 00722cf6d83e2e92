"""`#[differentiable]` puts a backward pass in the library, the package, and its C and Rust APIs."""

import ctypes
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import teenyc
from teenyc.driver import Job
from teenyc.frontend.module import parse_module, read_module
from teenyc.ir import expr
from teenyc.ir.derived import derived_signature
from teenyc.ir.options import Options
from teenyc.ir.packages import only
from teenyc.ir.processors import PROCESSORS
from teenyc.runtime.package import Manifest
from tests.packages.mock_driver import STRICT, compiler
from tests.packages.opening import import_package
from tests.packages.rust_programs import program_in
from tests.passes.gradients.cases import RAISED
from tests.tools.command import run_program, succeed, write
from tests.tools.command import teenyc as command

SOURCE = Path(__file__).with_name("gradients.rs")
REQUEST = {"inputs": ["x", "weight"], "outputs": ["y"], "overwrite": True}
CALLER = """
#include "gradients_cpu.h"
#include <stdio.h>
#include <stdlib.h>

int main(void) {
  float x[] = {1, 2, 3, 4}, weight[] = {5, 6}, grad_y[] = {1, 1, 2, 2}, grad_x[4] = {0}, grad_weight[2];
  for (int turn = 0; turn < 3; turn++) {
    int rows = turn < 2 ? 2 : 0, size = 2 * rows, wanted = turn ? size : 0;
    teenyc_cpu cpu = {0};
    cpu.workspace_size = gradients_cpu_scale_vjp_workspace_size(1, size, 2, 0, rows, 2, 2, size, wanted, 2);
    cpu.workspace = malloc(cpu.workspace_size);
    if (gradients_cpu_scale_vjp(&cpu, x, size, weight, 2, NULL, 0, rows, 2, 2, grad_y, size,
                                turn ? grad_x : NULL, wanted, grad_weight, 2)) return 1;
    printf("%g %g %g\\n", grad_x[3], grad_weight[0], grad_weight[1]);
  }
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("gradients")
    succeed("compile", SOURCE, "--arch", "sm_90,cpu", "--c-api", "-O0", "-o", out)
    return out / "gradients"


def arguments(rows=3, n=5):
    x, weight = np.arange(rows * n, dtype=np.float32).reshape(rows, n), np.arange(n, dtype=np.float32)
    return [x, weight, None, rows, n, n, np.ones_like(x), np.full_like(x, 7), np.full_like(weight, 7)]


@pytest.mark.parametrize("rows", [3, 0])
def test_from_python(folder, rows, launch, monkeypatch):
    monkeypatch.setenv("TEENYC_VERIFY", "1")
    package = import_package(folder)
    for kernel in (teenyc.load(SOURCE).scale_vjp, package.scale_vjp, package.scale.vjp(**REQUEST)):
        x, weight, *_, grad_x, grad_weight = given = arguments(rows)
        launch(kernel, rows, *given)
        assert_array_equal(grad_x, np.broadcast_to(weight, x.shape))
        np.testing.assert_allclose(grad_weight, x.sum(0), rtol=1e-6)


def test_a_package_says_what_it_lacks(folder):
    package, given = import_package(folder), arguments()
    with pytest.raises(teenyc.TeenycError, match=r"#\[differentiable\(inputs = \[x\], outputs = \[y\]\)\]"):
        package.scale.vjp(inputs=["x"], outputs=["y"])
    given[0], given[6], given[7] = (np.ones((3, 8), np.float32)[:, :5] for _ in range(3))
    with pytest.raises(teenyc.LaunchError, match="`grad_x` is a view with gaps"):
        package.scale_vjp(*given)
    assert "grad_weight: " in (folder / "__init__.pyi").read_text()
    assert "The backward pass of `scale`. It sets" in succeed("inspect", folder).out


def test_from_c_on_the_cpu(folder, tmp_path):
    sources = write(tmp_path / "main.c", CALLER), folder / "gradients_cpu.a"
    run_program(compiler(), *STRICT, f"-I{folder}", *sources, "-o", tmp_path / "main")
    assert run_program(tmp_path / "main").splitlines() == ["0 7 10", "12 7 10", "12 0 0"]


@pytest.mark.parametrize("language", ["C", "Rust"])
def test_an_empty_grid_clears_the_gradients_on_a_gpu(folder, tmp_path, language):
    package = only(Manifest(folder).read_all(), lambda target: target not in PROCESSORS)
    program = program_in(language, "gradients", package, tmp_path).start()
    words = [0, 0, 2**20, 5000, 0, 0, 0, 5000, 5000, 0, 0, 0, 0, 2**21, 5000]
    assert program.call("gradients_scale_vjp", 0, *map(ctypes.c_uint64, words), 0, 0) == 0
    (launch,) = program.launches
    assert launch.grid == (3, 1, 1)
    assert dict(zip(launch.step.arguments, launch.arguments, strict=False))["grad_weight"] == 2**21


def test_check_reports_a_refusal_and_integers_get_no_backward_pass(tmp_path):
    assert "checked 2 kernels" in succeed("check", SOURCE, "-D", "D=f32,i32").out
    text = SOURCE.read_text().replace("D: Num", "D: Float").replace("T::store(", "T::atomic_max(")
    result = command("check", write(tmp_path / "refused.rs", text))
    assert result.status == 1 and "error[E0601]" in result.err and "refused.rs:10:" in result.err


def test_its_phases_can_be_read(tmp_path):
    flags = "-k", "scale_vjp", "--emit", "ir", "--remarks", "--dump-dir", tmp_path, "--arch", "sm_90", "-O0"
    result = succeed("compile", SOURCE, *flags)
    assert "@ gradients.rs:10:" in result.out and "`weight` may be read twice" in result.err
    assert list(tmp_path.glob("gradients/scale_vjp/sm_90.2/*-differentiate.ir"))


def test_a_recorded_launch_needs_the_attributes_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("TEENYC_CPU", "native")
    monkeypatch.setenv("TEENYC_RECORD", str(recording := tmp_path / "launches.jsonl"))
    forward = teenyc.load(SOURCE, optimize=False).scale
    forward.vjp(**REQUEST)(*arguments())
    forward.vjp(inputs=["x"], outputs=["y"])(*arguments()[:-1])
    monkeypatch.delenv("TEENYC_RECORD")
    flags = "-O0", "-k", "scale_vjp", "--arch", "cpu", "--launches", recording, "-o", tmp_path
    assert (
        "only the backward pass that `#[differentiable(..)]` asks for"
        in succeed("compile", SOURCE, *flags).err
    )
    said = teenyc.explain(import_package(tmp_path / "gradients").scale_vjp, *arguments())
    assert "made for a recorded launch" in said


def first_admitted(plans, grid, scalars, extents):
    leaves = {expr.grid(axis): size for axis, size in enumerate((*grid, 1, 1)[:3])} | {expr.SM_COUNT: 132}
    leaves |= {expr.arg(name): value for name, value in scalars.items()}
    for place, (name, extent) in enumerate(extents.items(), 1):
        leaves |= {expr.address(name): place << 36, expr.extent(name): extent, expr.before(name): 0}
    return next(plan for plan in plans if plan.admits(leaves))


def ladder_of(function, **options):
    job = Job(function, **options)
    return [job.plan(judge).variant.plan for judge in job.ladder()]


def test_ordinary_launches_get_formulas():
    module = parse_module(RAISED["a product"].source(["y"]))
    derived = derived_signature(module.signature("k"), ["a", "w"], ["y"], overwrite=False)
    plans = ladder_of(module.derive(derived, {}))
    assert len(plans) < 20
    for m, n, depth, left_out in [
        (4096, 4096, 4096, ""),
        (8192, 768, 768, "grad_a"),
        (1000, 512, 784, "grad_w"),
    ]:
        sizes = {"a": m * depth, "w": n * depth, "bias": n, "y": m * n}
        sizes |= {f"grad_{name}": size * (f"grad_{name}" != left_out) for name, size in sizes.items()}
        plan = first_admitted(plans, (-(-m // 16), -(-n // 16)), {"m": m, "n": n, "depth": depth}, sizes)
        assert not any(" atomic " in step.ir or left_out in step.arguments for step in plan.steps)


def test_a_ladder_for_tiles_expects_many_programs():
    """With one program, the weights' gradient would need no atomics."""
    options = Options(disabled=frozenset(["schedule_formulas"]))
    plans = ladder_of(read_module(SOURCE).instantiate("scale_vjp", {}), options=options)
    sizes = {"x": 8000, "weight": 8, "y": 0, "grad_y": 8000, "grad_x": 8000, "grad_weight": 8}
    plan = first_admitted(plans, (1000,), {"rows": 1000, "n": 8, "pitch": 8}, sizes)
    assert sum(step.ir.count(" atomic ") for step in plan.steps) == 1
