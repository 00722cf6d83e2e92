"""The guards that native tests rely on do catch a stray access."""

import ctypes
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.guard_pages import guarded

_READ = """
import ctypes, resource, numpy
from tests.guard_pages import guarded
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with guarded([numpy.zeros(5, "u1")], {at_end}, 1) as (array,):
    print(ctypes.string_at(array.ctypes.data, 5), flush=True)
    ctypes.string_at(array.ctypes.data + {offset}, 1)
"""


@pytest.mark.parametrize(("at_end", "offset"), [(True, 5), (False, -1)])
def test_a_read_of_the_next_byte_ends_the_process(at_end, offset):
    command = [sys.executable, "-c", _READ.format(at_end=at_end, offset=offset)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, check=False)
    assert done.stdout and done.returncode == -signal.SIGSEGV


def test_a_write_on_the_other_side_is_noticed():
    with pytest.raises(AssertionError, match="outside the arguments"), guarded([np.zeros(4)]) as (array,):
        ctypes.memset(array.ctypes.data - 1, 0, 1)


def test_overlap_strides_and_alignment_are_kept():
    whole = np.arange(12, dtype=np.int16)
    with guarded([whole[1:6], 7, whole[9:2:-2]]) as (first, number, second):
        assert first.ctypes.data % 16 == whole[1:].ctypes.data % 16
        second += 100
        assert (first.tolist(), number) == ([1, 2, 103, 4, 105], 7)
    assert whole.tolist() == [0, 1, 2, 103, 4, 105, 6, 107, 8, 109, 10, 11]
