"""A package whose kernel takes lists, from Python, C and Rust."""

import ctypes
import json
from pathlib import Path

import numpy as np
import pytest

from teenyc.ir import expr
from teenyc.ir.packages import only
from teenyc.ir.processors import PROCESSORS
from teenyc.runtime.package import Manifest
from tests.devices import launch_on_gpu
from tests.ops.test_lists import SOURCE, ramps
from tests.packages.mock_driver import STRICT, compiler
from tests.packages.opening import import_package
from tests.packages.rust_programs import program_in
from tests.runtime.samples import run_python
from tests.tools.command import run_program, succeed, write

SCRATCH = 2**30
CALLER = """
#include "lists_cpu.h"
#include <stdio.h>
#include <stdlib.h>

int main(void) {
  float memory[] = {1, 2, 3, 10, 20, 30}, scales[] = {2, 3};
  const float *xs[] = {memory, memory + 2};
  float *ys[] = {memory + 3, memory + 5};
  size_t lengths[] = {2, 1};
  int32_t sizes[] = {2, 1};
  teenyc_cpu cpu = {0};
  cpu.workspace = malloc(cpu.workspace_size = lists_cpu_axpy_workspace_size(1, 2, 2, 2, 2, 1));
  for (int turn = 0; turn < 4; turn++) {
    if (turn == 2) sizes[0] = 3;
    if (turn == 3) xs[1] = NULL;
    int status = lists_cpu_axpy(&cpu, xs, lengths, 2, ys, lengths, 2, sizes, 2, scales, 2 - (turn == 1), 1);
    if (status) printf("%d %.32s\\n", status, cpu.error);
    else printf("%g %g %g\\n", memory[3], memory[4], memory[5]);
  }
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("lists")
    succeed("compile", SOURCE, "-k", "axpy", "--arch", "sm_90,cpu", "--c-api", "-o", out)
    return out / "lists"


@pytest.mark.parametrize(
    "launch", [lambda k, g, *a: k(*a), pytest.param(launch_on_gpu, marks=pytest.mark.gpu)]
)
def test_from_python(folder, launch):
    xs, ys = ramps([8, 5]), ramps([8, 5])
    launch(import_package(folder).axpy, None, xs, ys, [8, 5], [1.0, 2.0], 1)
    np.testing.assert_array_equal(np.concatenate(ys), np.concatenate([2 * xs[0], 3 * xs[1]]))


def test_a_recorded_launch_with_lists_is_built(tmp_path):
    script = "import sys, numpy as np, teenyc; x, y = np.ones((2, 1, 7), 'f4'); "
    script += "teenyc.load(sys.argv[1]).axpy([*x], [*y], [7], [2.0], 1)"
    run_python(script, SOURCE, TEENYC_RECORD=tmp_path / "launches.jsonl")
    succeed(
        "compile",
        SOURCE,
        "-k",
        "axpy",
        "--launches",
        tmp_path / "launches.jsonl",
        "--arch",
        "cpu",
        "-o",
        tmp_path,
    )
    (instance,) = json.loads((tmp_path / "lists/manifest.json").read_text())["kernels"][0]["instances"]
    assert any(variant.get("recorded") for ladder in instance["targets"].values() for variant in ladder)


def test_from_c_on_the_cpu(folder, tmp_path):
    sources = write(tmp_path / "main.c", CALLER), folder / "lists_cpu.a"
    run_program(compiler(), *STRICT, f"-I{folder}", *sources, "-o", tmp_path / "main")
    assert run_program(tmp_path / "main").splitlines() == [
        "12 24 39",
        "-6 an index is out of range for `sc",
        "-6 out-of-bounds load of `ys`, in `",
        "-1 a member of `xs` is NULL with a ",
    ]


def c_arguments(xs, ys, sizes):
    def array(kind, values):
        return (kind * len(values))(*values)

    count, lengths = ctypes.c_size_t(len(sizes)), array(ctypes.c_size_t, sizes)
    pointers = [each for own in (xs, ys) for each in (array(ctypes.c_uint64, own), lengths, count)]
    return *pointers, array(ctypes.c_int32, sizes), count, array(ctypes.c_float, range(len(sizes))), count, 1


@pytest.mark.parametrize("language", ["C", "Rust"])
def test_a_gpu_gets_the_tables_and_the_variant_that_all_members_allow(folder, tmp_path, language):
    package = only(Manifest(folder).read_all(), lambda target: target not in PROCESSORS)
    program, count = program_in(language, "lists", package, tmp_path).start(), 301
    variants = {each.plan.steps[0].ir: each.plan for each in package.kernels[0].instances[0].targets["sm_90"]}
    xs, ys = ([start + 256 * (11 * place % count) for place in range(count)] for start in (2**20, 2**20 + 64))

    def guard_for(xs, ys, sizes):
        assert program.call("lists_axpy", 0, *c_arguments(xs, ys, sizes), SCRATCH, 2**20) == 0
        launch = program.launches[-1]
        starts = dict(zip(launch.step.arguments, launch.arguments, strict=False))
        scales = np.arange(count, dtype=np.float32)
        for name, items in {"xs": xs, "ys": ys, "sizes": np.int32(sizes), "scales": scales}.items():
            wanted = np.asarray(items).tobytes()
            words = [program.uploaded[starts[name] + at] for at in range(0, len(wanted), 8)]
            assert np.array(words, np.uint64).tobytes()[: len(wanted)] == wanted
        assert launch.grid == (count, 1, 1)
        return expr.show(expr.all_of(*variants[launch.step.ir].guard))

    assert all(fact in guard_for(xs, ys, [16] * count) for fact in ("address(xs)", "sizes % 4", "shared"))
    assert "address(xs)" not in guard_for([*xs[:-1], xs[-1] + 128 + 4], ys, [16] * count)
    assert "sizes" not in guard_for(xs, ys, [16] * (count - 1) + [15])
    assert "shared" not in guard_for(xs, [*ys[:-1], xs[5] + 48], [16] * count)
    assert program.call("lists_axpy", 0, *c_arguments(xs, ys, [16] * count), SCRATCH, 7000) == -3
    assert program.call("lists_axpy", 0, *c_arguments([0, 16], [32, 48], [1, 1]), SCRATCH, 2**20) == -1
    assert "NULL with a length" in program.text("lists_last_error")


@pytest.mark.gpu
def test_from_c_on_the_gpu(folder, tmp_path):
    import torch

    xs, ys = torch.ones(2, 301, 16, device="cuda")
    driver = next(word for word in Path("/proc/self/maps").read_text().split() if "/libcuda.so" in word)
    run_program(compiler(), "-shared", "-fPIC", folder / "lists.c", driver, "-o", tmp_path / "lists.so")
    scratch = torch.empty(2**14, dtype=torch.uint8, device="cuda")
    arguments = c_arguments(*([each.data_ptr() for each in own] for own in (xs, ys)), [16] * 301)
    place = ctypes.c_void_p(scratch.data_ptr()), ctypes.c_size_t(len(scratch))
    assert ctypes.CDLL(tmp_path / "lists.so").lists_axpy(None, *arguments, *place) == 0
    assert (ys.cpu() == 1 + torch.arange(301)[:, None]).all()
