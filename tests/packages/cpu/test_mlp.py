"""The C MLP of `examples/`."""

import ctypes
from unittest import mock

import numpy as np
import pytest

from teenyc.driver import Job
from teenyc.passes.ladder import Rung
from teenyc.passes.shared.facts import Fact
from tests.agreement import assert_agrees
from tests.buffers import Guarded
from tests.packages.cpu.building import EXAMPLE, aarch64_program, on_x86, program
from tests.tools.command import run_program, succeed

pytestmark = on_x86
SOURCES = [EXAMPLE / name for name in ("main.c", "mlp_kernels.c", "pool.c")]


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    """To save time the ladders are short. `narrowest` has two steps, and is what one token gets."""
    folder, likely = tmp_path_factory.mktemp("mlp"), frozenset(Fact) - {Fact.INCIDENTAL}
    narrowest, any_size, last = Rung(likely), Rung(likely - {Fact.TILING, Fact.PROFIT}), Rung(frozenset())

    def ladder(job, **_):
        return [any_size] if job.processor.name == "aarch64" else [narrowest, any_size, last]

    with mock.patch.object(Job, "ladder", ladder):
        succeed("compile", EXAMPLE / "mlp.rs", "--arch", "cpu,aarch64", "--c-api", "-o", folder)
    return folder / "mlp"


def check_program(command, *sizes):
    for size in sizes:
        lines = run_program(*command, *size).splitlines()
        assert [" agrees " in line for line in lines[1:]] == [True] * 12, lines


def test_the_program_and_its_functions(mlp, tmp_path):
    check_program(
        program(tmp_path / "mlp", f"-I{mlp}", *SOURCES, mlp / "mlp_cpu.a"), (), (1, 300, 2), (0, 5, 3)
    )
    on_arm = aarch64_program(tmp_path / "arm", f"-I{mlp}", *SOURCES, mlp / "mlp_cpu_aarch64.a")
    check_program(on_arm, (37, 50, 3))

    (path,) = program(tmp_path / "mlp.so", "-shared", "-fPIC", f"-I{mlp}", SOURCES[1], mlp / "mlp_cpu.a")
    library = ctypes.CDLL(path)
    for tokens, dim in (1, 64), (3, 7), (130, 97):
        for name in ("mlp_token_parallel", "mlp_token_parallel_exact"):
            check_forward(getattr(library, name), tokens, dim)
        check_backward(library.fc1_backward_kernel, tokens, dim, 4 * dim)
        check_backward(library.fc2_backward_kernel, tokens, 4 * dim, dim)


def call(function, arrays, *sizes):
    function(*(ctypes.c_void_p(array.ctypes.data) for array in arrays), *sizes, 2)


def check_forward(function, tokens, dim):
    memory, width = Guarded(), 4 * dim
    shapes = (tokens, dim), (width, dim), (width,), (dim, width), (dim,)
    given = [memory.random(*shape, skew=1) for shape in shapes]
    hidden, y = memory.output(tokens, width), memory.output(tokens, dim, skew=3)
    call(function, [*given, hidden, y], tokens, dim)
    x, w1, b1, w2, b2 = (each.astype(np.float64) for each in given)
    z = x @ w1.T + b1
    gelu = z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))
    assert_agrees(hidden, gelu)
    assert_agrees(y, gelu @ w2.T + b2)
    memory.check()


def check_backward(function, tokens, inputs, outputs):
    memory = Guarded()
    of_x, of_w = (tokens, inputs), (outputs, inputs)
    arrays = [memory.random(*shape) for shape in ((tokens, outputs), of_x, of_w, of_x, of_w, (outputs,))]
    dy, x, w, _, _, earlier = (each.astype(np.float64) for each in arrays)
    call(function, arrays, tokens, inputs, outputs)
    for actual, expected in zip(arrays[3:], (dy @ w, dy.T @ x, earlier + dy.sum(0)), strict=True):
        assert_agrees(actual, expected)
    memory.check()
