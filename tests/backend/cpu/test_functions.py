"""The elementary functions keep the bounds that docs/cpu.md gives."""

import functools
import math

import numpy as np
import pytest

from teenyc.executor.values import NUMPY_DTYPES, bits_of
from teenyc.ir.dtypes import DType
from teenyc.ir.opcodes import FLOAT_FUNCTIONS
from tests.backend.cpu.accuracy import BOUNDS, arguments, case_of, check_function
from tests.backend.cpu.lanewise import Loaded

WIDE = [DType.F32, DType.F64]


@functools.cache
def loaded(dtype, lanes=16):
    return Loaded([case_of(name, dtype) for name in BOUNDS], lanes)


def run(name, dtype, *operands):
    filled = [np.resize(np.array(each, float), -(-len(each) // 16) * 16) for each in operands]
    return loaded(dtype).run(case_of(name, dtype), *filled)[: len(operands[0])]


def test_every_function_that_is_not_exact_has_a_bound():
    assert FLOAT_FUNCTIONS - BOUNDS.keys() == {"sqrt", "sqrt_rn", "floor", "ceil"}


@pytest.mark.parametrize("dtype", [*WIDE, DType.F16, DType.BF16])
def test_errors_are_within_their_bounds(dtype):
    for name in BOUNDS:
        check_function(name, dtype, loaded(dtype).run)


@pytest.mark.parametrize("dtype", WIDE)
def test_a_scalar_gives_what_a_lane_gives(dtype):
    for name in BOUNDS:
        case, operands = case_of(name, dtype), arguments(name, dtype, 256)
        alone, together = loaded(dtype, 1).run(case, *operands), loaded(dtype).run(case, *operands)
        assert ((bits_of(alone) == bits_of(together)) | np.isnan(alone) & np.isnan(together)).all(), name


@pytest.mark.parametrize("dtype", WIDE)
def test_well_known_values_are_exact(dtype):
    kind = NUMPY_DTYPES[dtype]
    exponents = np.arange(np.finfo(kind).minexp - np.finfo(kind).nmant, np.finfo(kind).maxexp)
    powers = [(x, n, x**n) for x in range(-300, 300) for n in range(25) if abs(x**n) < 2**24]
    powers += [(x * x, 0.5, x) for x in range(4096)]
    for name, *operands, expected in [
        ("exp", [0, -math.inf], [1, 0]),
        ("exp2", exponents, 2.0**exponents),
        ("log2", 2.0**exponents, exponents),
        ("log", [1], [0]),
        ("cos", [0, math.pi], [1, -1]),
        ("sin", [math.pi / 2], [1]),
        ("atan", [1, math.inf], [math.pi / 4, math.pi / 2]),
        ("tanh", [20, -math.inf], [1, -1]),
        ("erf", [6, -math.inf], [1, -1]),
        ("pow", *zip(*powers, strict=True)),
    ]:
        np.testing.assert_array_equal(run(name, dtype, *operands), np.array(expected, kind), name)
