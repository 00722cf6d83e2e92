import pytest

from benchmarks.examples.__main__ import CASES, check_small


@pytest.mark.parametrize("name", CASES)
def test_the_small_launch_agrees_with_torch(name):
    check_small(name)
