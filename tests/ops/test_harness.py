import numpy as np
import pytest

import teenyc
from tests.devices import launch_on_cpu
from tests.ops.harness import Case, check


@pytest.mark.parametrize(
    ("expected", "ulps"),
    [
        ([1, -0.0, np.inf, np.nan], None),
        ([1 + 2**-21, 0, np.inf, np.nan], 2),
        ([1, 0, -np.inf, np.nan], 2),
        ([1, 0, np.inf, 0], 2),
    ],
)
def test_a_wrong_value_fails_and_names_the_op(expected, ulps):
    with pytest.raises(AssertionError, match=r"T::abs\(x\): 1 wrong"):
        check(launch_on_cpu, [Case("T::abs(x)", expected, "f32", ulps)], x=np.float32([1, 0, np.inf, np.nan]))


def test_a_wrong_shape_fails_even_if_it_would_broadcast():
    with pytest.raises(teenyc.CompileError, match="one shape"):
        check(launch_on_cpu, [Case("x", [[1, 2]], "i32")], x=np.int32([1, 2]))
