"""What it means for results to agree."""

import numpy as np

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "tf32": 3e-3, "bfloat16": 2e-2}


def assert_agrees(actual, expected, precision=None):
    """The largest error, over the largest reference value, is within the dtype's tolerance.

    Integers must be equal, and so must infinities and the places of NaN.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if actual.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = TOLERANCES[precision or actual.dtype.name]
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)
