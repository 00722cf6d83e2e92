"""A C program, linked against the real driver."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.agreement import assert_agrees
from tests.packages.mock_driver import STRICT, compiler
from tests.packages.test_packages import MATMULS
from tests.tools.command import MATMUL, run_program, succeed

pytestmark = pytest.mark.gpu


def check_program(package, *flags, weights_are_transposed=False):
    program, sources = (
        package / "program",
        [Path(__file__).with_name("on_gpu.c"), package / f"{package.name}.c"],
    )
    # torch has loaded the driver, from wherever this machine keeps it.
    driver = next(word for word in Path("/proc/self/maps").read_text().split() if "/libcuda.so" in word)
    run_program(compiler(), *STRICT, *flags, "-O2", f"-I{package}", *sources, driver, "-o", program)
    rng = np.random.default_rng(0)
    for m, n, k, skew in [*MATMULS, (128, 128, 30, 0)]:
        a, b, bias = (rng.standard_normal(shape, np.float32) for shape in ((m, k), (k, n), (n,)))
        given = b"".join(array.tobytes() for array in (a, b.T if weights_are_transposed else b, bias))
        done = subprocess.run(
            [program, *map(str, (m, n, k, skew))], input=given, capture_output=True, timeout=60
        )
        assert done.returncode == 0, done.stderr
        assert_agrees(
            np.frombuffer(done.stdout, np.float32).reshape(m, n), a.astype(np.float64) @ b + bias, "tf32"
        )


@pytest.mark.parametrize("arch", [[], ["--arch", "sm_87"]], ids=["cubin", "ptx"])
def test_the_example(tmp_path, arch):
    succeed("compile", MATMUL, "--c-api", *arch, "-o", tmp_path)
    check_program(tmp_path / "matmul")


def test_linear_forward(shared, tmp_path):
    flags = "-k linear_forward -D USE_BIAS=true -D BLOCK*=64 -D BLOCK_K=32 -D GROUP_M=8 --c-api"
    succeed("compile", shared / "kernels" / "linear.rs", *flags.split(), "-o", tmp_path)
    check_program(tmp_path / "linear", "-DLINEAR", weights_are_transposed=True)
