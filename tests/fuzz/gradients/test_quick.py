from unittest import mock

import pytest

from teenyc.ir.opcodes import Opcode
from teenyc.passes.gradients.rules import DERIVATIVES
from tests.devices import launch_on_cpu
from tests.fuzz.gradients.compare import check


@pytest.mark.parametrize("seed", range(14))
def test_generated_kernels_have_the_right_gradients(seed, launch):
    if launch is not launch_on_cpu and seed not in (0, 3, 5, 7):
        pytest.skip("a few are enough where kernels are compiled")
    outcome = check(seed, launch)
    assert not outcome.failure and not outcome.notices, outcome.failure


def test_a_slightly_wrong_derivative_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(tmp_path))
    with mock.patch.dict(DERIVATIVES, {Opcode.ADD: lambda y, a, b: [1.0001, 1.0001]}):
        assert check(7, launch_on_cpu).kind == "a wrong gradient"
