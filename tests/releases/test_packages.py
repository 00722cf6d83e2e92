import json
import os
import sys

import numpy as np
import pytest

import teenyc
from tests.packages.mock_driver import build_mock
from tests.packages.opening import import_package
from tests.releases.cases import CASES, EARLY_PACKAGE, PACKAGE_OF
from tests.tools.command import ROOT, run_program, succeed

# What the release's own launcher ran on the mock driver.
CUBINS = {
    "two steps with TMA": ["matmul_bias.sm_90.1.step1.cubin", "matmul_bias.sm_90.1.step2.cubin"],
    "two steps with pointers": ["matmul_bias.sm_90.3.step1.cubin", "matmul_bias.sm_90.3.step2.cubin"],
    "one step with TMA": ["matmul_bias.sm_90.2.cubin"],
    "one step with pointers": ["matmul_bias.sm_90.4.cubin"],
    "f32": ["scale-1.sm_90.3.cubin"],
    "bf16": ["scale-2.sm_90.3.cubin"],
    "merged programs": ["scale-1.sm_90.1.cubin"],
    "a grid of the caller's": ["pick-1.sm_90.5.cubin"],
    "a unit stride": ["pick-2.sm_90.3.cubin"],
    "tuned, near the small key": ["add_up-1.sm_90.6.cubin"],
    "tuned, near the large key": ["add_up-1.sm_90.6.cubin"],
}


@pytest.mark.parametrize("case", CASES)
def test_a_launch_is_right(launch, packages, case):
    def launch_from_package(name, grid, *arguments):
        kernel = getattr(import_package(packages / PACKAGE_OF[name]), name)
        launch(kernel if grid else OwnGrid(kernel), grid, *arguments)

    CASES[case](launch_from_package)


class OwnGrid:
    """Lets `launch` call a kernel whose source has its grid."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getattr__(self, name):
        return getattr(self.kernel, name)

    def __getitem__(self, grid):
        return self.kernel


def test_the_driver_gets_the_same_cubins_as_from_the_release_and_the_values_are_right(packages, tmp_path):
    environment = os.environ | {"LD_LIBRARY_PATH": str(build_mock(tmp_path).parent)}
    command = [sys.executable, "-m", "tests.releases.on_mock_driver", packages]
    launched = json.loads(run_program(*command, cwd=ROOT, env=environment))
    assert launched == {case: [cubins] * 2 for case, cubins in CUBINS.items()}


@pytest.mark.parametrize(("n", "block"), [(90, 32), (5001, 64)])
def test_the_nearest_winner_is_taken(packages, n, block):
    x, total = np.ones(n, np.float32), np.zeros(1, np.float32)
    import_package(packages / "kernels").add_up[1](x, total, n)
    assert total[0] == block


def test_the_contract_is_kept(packages):
    short, whole = np.zeros(64 * 64 - 1, np.float32), np.zeros(64 * 64, np.float32)
    with pytest.raises(teenyc.LaunchError, match="reaches past `a`"):
        import_package(packages / "matmul").matmul_bias(short, whole, whole, whole.copy(), 64, 64, 64)


def test_inspect_reads_them_whole(packages):
    shown = succeed("inspect", packages).out
    for part in (
        "scratch: b_copy",
        "instance D=bf16",
        "tuned on Mock GPU at n=4096: BLOCK=256",
        "ptx variant 2",
    ):
        assert part in shown


@pytest.mark.parametrize("skew", [0, 1])
def test_an_earlier_package_still_opens(launch, skew):
    x, y = np.arange(301, dtype=np.float32)[skew:][:300], np.zeros(300, np.float32)
    launch(import_package(EARLY_PACKAGE).scale, 2, x, y, 300, 0.5)
    np.testing.assert_array_equal(y, x / 2)
