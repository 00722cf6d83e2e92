import math
import random
from fractions import Fraction

import numpy as np
import pytest

from teenyc.executor.meanings import MEANINGS
from teenyc.ir.dtypes import DType
from teenyc.ir.errors import KernelFault
from teenyc.ir.opcodes import DERIVATIVE_MARKS, ELEMENTWISE, Opcode
from teenyc.ir.rules import IllTyped
from teenyc.ir.scalars import convert, fold
from teenyc.ir.types import Type
from tests.edges import DTYPES, FLOATS, as_python, edge_pairs, edge_values
from tests.executor.harness import execute

pytestmark = pytest.mark.filterwarnings("error")


def computed(code, *arrays, into=None, **attrs):
    """The op's result on each lane of the arrays, one program a lane."""
    out = np.zeros(len(arrays[0]), DTYPES[into] if into else arrays[0].dtype)

    def kernel(b, out, **inputs):
        operands = [b.load(pointer, b.pid()) for pointer in inputs.values()]
        b.store(out, b.pid(), b.one(code, operands, Type(out.dtype), **attrs))

    execute(kernel, len(out), out=out, **{f"x{i}": array for i, array in enumerate(arrays)})
    return as_python(out)


def test_every_op_but_inline_assembly_has_a_meaning():
    assert set(Opcode) - set(MEANINGS) == {Opcode.INLINE_ASM, *DERIVATIVE_MARKS}


@pytest.mark.parametrize("name", DTYPES)
def test_the_executor_agrees_with_constant_folding(name):
    compared = 0
    for code in sorted(ELEMENTWISE - DERIVATIVE_MARKS):
        arrays = edge_pairs(name)[: 1 if code in (Opcode.NEG, Opcode.NOT, Opcode.ABS) else 2]
        folded = [fold(code, DType(name), operands) for operands in zip(*map(as_python, arrays), strict=True)]
        expected = [value for value in folded if value is not None]
        if not expected:
            continue
        defined = np.array([value is not None for value in folded])
        into = "bool" if isinstance(expected[0], bool) else name
        try:
            actual = computed(code, *(array[defined] for array in arrays), into=into)
        except IllTyped:
            continue
        assert repr(actual) == repr(expected), code
        compared += 1
    assert compared >= 10


def near_ties(name):
    """Values just off the midpoint of two narrower floats, where rounding twice gives the wrong one."""
    if name in ("f64", "f32"):
        nudge = 2.0 ** (-40 if name == "f64" else -22)
        ties = [(1 + odd * 2.0**-digits) for digits in (8, 11, 24) for odd in (1, 3)] + [2.0**-25, 65520.0]
        values = [sign * tie * (1 + side * nudge) for tie in ties for side in (-1, 0, 1) for sign in (1, -1)]
        return values + [sign * 2.0**bits for bits in (7, 8, 31, 32, 63, 64) for sign in (1, -1)]
    if name[1:] not in ("32", "64"):
        return []
    top = int(name[1:]) - 2
    ties = [2**top + odd * 2 ** (top - digits) for digits in (8, 24, 53) if digits < top for odd in (1, 3)]
    return [
        sign * (tie + side) for tie in ties for side in (-1, 0, 1) for sign in (1, -1)[: 1 + (name[0] == "i")]
    ]


@pytest.mark.parametrize("source", DTYPES)
def test_casts_agree_with_constant_folding(source):
    values = np.concatenate([edge_values(source), np.array(near_ties(source), DTYPES[source])])
    for target in DTYPES:
        expected = [convert(value, DType(target)) for value in as_python(values)]
        assert repr(computed(Opcode.CAST, values, into=target)) == repr(expected), target


@pytest.mark.parametrize(
    ("source", "target", "digits", "largest"),
    [
        ("f64", "f32", 24, 3.4028234663852886e38),
        ("f32", "f16", 11, 65504),
        ("f64", "bf16", 8, 3.3895313892515355e38),
    ],
)
def test_casts_toward_zero(source, target, digits, largest):
    ulp = 2.0 ** (1 - digits)
    values = [1 + 0.99 * ulp, -1 - 1.75 * ulp, 1 + ulp, 3 * largest, -math.inf, math.nan]
    actual = computed(Opcode.CAST, np.array(values, DTYPES[source]), into=target, toward_zero=True)
    np.testing.assert_array_equal(actual, [1, -1 - ulp, 1 + ulp, largest, -math.inf, math.nan])


@pytest.mark.parametrize("code", [Opcode.DIV, Opcode.REM, Opcode.CDIV])
@pytest.mark.parametrize(("divisor", "message"), [(0, "of -128 by zero"), (-1, "of -128 by -1 overflows")])
def test_integer_division_faults(code, divisor, message):
    with pytest.raises(KernelFault, match=rf"{message}, in program \(1, 0, 0\)"):
        computed(code, np.array([5, -128], np.int8), np.array([-1, divisor], np.int8))


@pytest.mark.parametrize("name", ["u32", "u64"])
def test_multiply_high(name):
    a, b = edge_pairs(name)
    assert computed(Opcode.MULHI, a, b) == [
        x * y >> int(name[1:]) for x, y in zip(a.tolist(), b.tolist(), strict=True)
    ]


@pytest.mark.parametrize("name", FLOATS)
def test_extremes_propagate_nan_and_order_the_zeros(name):
    a, b = (np.array(values, FLOATS[name]) for values in ([np.nan, 1, 0.0, -0.0], [1, np.nan, -0.0, 0.0]))
    assert repr(computed(Opcode.MAX, a, b)) == "[nan, nan, 0.0, 0.0]"
    assert repr(computed(Opcode.MIN, a, b)) == "[nan, nan, -0.0, -0.0]"


def test_f64_fma_rounds_once():
    rng = random.Random(0)
    rows = [
        (a, b, -a * b * rng.choice([1, 0.3])) for a, b in ((rng.random(), rng.random()) for _ in range(200))
    ]
    expected = [float(Fraction(a) * Fraction(b) + Fraction(c)) for a, b, c in rows]
    assert computed(Opcode.FMA, *np.array(rows).T.copy()) == expected


def test_erf_is_accurate_in_f64():
    def series(x):
        terms = (
            Fraction((-1) ** n) * x ** (2 * n + 1) / (math.factorial(n) * (2 * n + 1)) for n in range(80)
        )
        return float(sum(terms)) * 2 / math.sqrt(math.pi)

    points = [Fraction(k, 8) for k in range(-24, 25)]
    np.testing.assert_allclose(
        computed(Opcode.ERF, np.array(points, float)), list(map(series, points)), rtol=1e-15
    )
