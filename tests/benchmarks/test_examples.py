import os
import time

import pytest

from benchmarks.examples.__main__ import CASES, check_small
from benchmarks.examples.turns import in_turns


@pytest.mark.parametrize("name", CASES)
def test_the_small_launch_agrees_with_torch(name):
    check_small(name)


def test_a_row_that_fails_does_not_stop_the_others():
    ends = {
        "dies": lambda: os._exit(1),
        "raises": lambda: 1 // 0,
        "hangs": lambda: time.sleep(60),
        "works": lambda: 7,
    }
    results = in_turns(ends.__getitem__, ["unknown", *ends], patience=3)
    assert [str(result).partition(":")[0] for _, result in results] == [
        *("KeyError", "its process died", "ZeroDivisionError", "it took too long", "7")
    ]
