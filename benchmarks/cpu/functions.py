"""The error and the speed of the CPU's elementary functions: `python -m benchmarks.cpu.functions`.

The truth is NumPy's or torch's f64 for f32, and `long double` or mpmath for f64. Speed is on one thread and in
cache, against torch's op with `out=`, less the time of a call on a few elements.
"""

import argparse

import numpy as np
import torch

from benchmarks.command_line import only_matcher
from benchmarks.cpu.timing import interleaved, machine
from benchmarks.timing import markdown_table
from teenyc.executor.values import NUMPY_DTYPES
from teenyc.ir.dtypes import DType
from tests.backend.cpu.accuracy import TRUTHS, arguments, case_of, errors, special_arguments
from tests.backend.cpu.lanewise import Loaded

_BLOCK = 2**14
_TIMED = 2**14


def _every_f32(name):
    """Blocks of all those whose size is between 2^-12 and 2^8, or for sin and cos 2^21."""
    first, end = np.float32([2**-12, 2**21 if name in ("sin", "cos") else 2**8]).view(np.uint32).tolist()
    signs = [0, 1 << 31] if name in ("exp", "exp2") else [0]  # The others have a symmetry, or no value there.
    for sign in signs:
        for start in range(sign + first, sign + end, _BLOCK):
            yield [np.arange(start, start + _BLOCK, dtype=np.uint32).view(np.float32)]


def _blocks(name, dtype, thorough):
    yield special_arguments(name, dtype)
    by_mpmath = (name, dtype) == ("erf", DType.F64)
    for seed in range((256 if thorough else 16) // (16 if by_mpmath else 1)):
        yield arguments(name, dtype, _BLOCK // 4, seed)
    if thorough and dtype is DType.F32 and name != "pow":
        yield from _every_f32(name)


def _worst_error(loaded, name, dtype, thorough):
    quick_erf = (name, dtype) == ("erf", DType.F32) and (lambda x: torch.from_numpy(x).erf().numpy())
    return max(
        errors(name, dtype, loaded.run(*loaded.cases, *block), block, quick_erf).max()
        for block in _blocks(name, dtype, thorough)
    )


def _nanoseconds(loaded, name, dtype):
    """For each element: ours, and torch's."""
    (case,), rng = loaded.cases, np.random.default_rng(0)
    low = 0.01 if name in ("log", "log2", "pow", "rsqrt") else -4
    launches = {}
    for count in (_TIMED, loaded.lanes):
        arrays = [rng.uniform(low, 4, count).astype(NUMPY_DTYPES[dtype]) for _ in range(case.operands + 1)]
        out, *operands = map(torch.from_numpy, arrays)
        launches["ours", count] = loaded.bound(case, *arrays)
        launches["torch", count] = lambda out=out, operands=operands: getattr(torch, name)(*operands, out=out)
    times = interleaved(launches)
    return [1000 * (times[who, _TIMED] - times[who, loaded.lanes]) / _TIMED for who in ("ours", "torch")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the functions' names")
    parser.add_argument("--thorough", action="store_true", help="more arguments, and every moderate f32")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for name in filter(only_matcher(parser, options.only), TRUTHS):
        rows.append([f"`{name}`"])
        for dtype in (DType.F32, DType.F64):
            loaded = Loaded([case_of(name, dtype)])
            error = _worst_error(loaded, name, dtype, options.thorough)
            ours, torchs = _nanoseconds(loaded, name, dtype)
            rows[-1] += [f"{error:.2f}", f"{ours:.2f}", f"{torchs / ours:.1f}x"]
    header = [f"{dtype}: {column}" for dtype in ("f32", "f64") for column in ("ulp", "ns", "against torch")]
    print(machine(), markdown_table(["Function", *header], rows), sep="\n\n")


if __name__ == "__main__":
    main()
