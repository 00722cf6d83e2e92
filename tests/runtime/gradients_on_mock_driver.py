"""Zeroing a view with gaps, on a GPU and on the CPU. test_mock_driver.py runs this file."""

import random
import types

import numpy as np
import pytest

from teenyc.runtime import gradients
from teenyc.runtime.arguments import Call, Config
from teenyc.runtime.arrays import describe
from tests.runtime.mock_launches import current_context  # noqa: F401 (a fixture)

SLICES = [slice(None), slice(None), slice(1, 3), slice(None, None, 2), slice(None, None, -1), slice(2, 3)]


@pytest.mark.parametrize("is_on_gpu", [True, False])
def test_just_the_elements_of_a_view_are_zeroed(is_on_gpu):
    rng = random.Random(0)
    for _ in range(200):
        whole, expected = np.ones((2, 3, 4, 5), np.float32)
        cut = tuple(rng.choices(SLICES, k=3))
        view, expected[cut] = whole[cut].transpose(rng.sample(range(3), 3)), 0
        given = (
            types.SimpleNamespace(__cuda_array_interface__=view.__array_interface__) if is_on_gpu else view
        )
        array = describe("grad", given)
        gradients.zero(["grad"], Call(Config(()), (1, 1, 1), {"grad": array}, {}, {}, array.device, None))
        np.testing.assert_array_equal(whole, expected)
        assert gradients.has_gaps(array) == (array.before + array.extent > view.size)
