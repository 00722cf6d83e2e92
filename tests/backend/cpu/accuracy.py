"""How far the elementary functions are from the truth, in units of the last place."""

import math

import mpmath
import numpy as np

from teenyc.executor.values import NUMPY_DTYPES, bits_of
from teenyc.ir.dtypes import FLOAT_FORMATS, DType
from teenyc.ir.opcodes import Opcode
from tests.backend.cpu.lanewise import Case


def _erf(x):
    if x.dtype == np.float64:
        return np.array([math.erf(each) for each in x.tolist()])
    return np.array([np.longdouble(str(_long_erf(float(each)))) for each in x])


def _long_erf(x):
    with mpmath.workprec(70):
        return mpmath.nstr(mpmath.erf(x), 22) if x and abs(x) < 7 else math.erf(x)


TRUTHS = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "tanh": np.tanh,
    "erf": _erf,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
"""They get f64 for narrower floats, and C's `long double` for f64."""
BOUNDS = dict.fromkeys(TRUTHS, 2.0) | {"exp": 1.1, "exp2": 1.1, "pow": 1.0, "atan": 2.7, "tanh": 2.7}


def case_of(name, dtype):
    return Case.of(Opcode(name), dtype, 2 if name == "pow" else 1)


def errors(name, dtype, got, operands, truth=None):
    """For each lane. A wrong NaN or sign of zero is infinitely wrong, and infinity lies just past the largest float."""
    digits, lowest, highest = FLOAT_FORMATS[dtype]
    wide = np.longdouble if dtype is DType.F64 else np.float64
    with np.errstate(all="ignore"):
        got, wanted = got.astype(wide), (truth or TRUTHS[name])(*(each.astype(wide) for each in operands))
        top = wide(2) ** (highest + 1)
        got, wanted = np.clip(got, -top, top), np.clip(wanted, -top, top)
        exponents = np.frexp(np.maximum(abs(wanted), wide(2) ** lowest))[1]
        found = np.ldexp(abs(got - wanted), digits - np.minimum(exponents, highest + 1))
        found[np.isnan(found) | (np.signbit(got) != np.signbit(wanted))] = np.inf
        found[np.isnan(got) & np.isnan(wanted)] = 0
        return found


def arguments(name, dtype, count, seed=0):
    """Four times the count: any bits, moderate numbers twice over, and those that the function finds hardest."""
    rng, kind = np.random.default_rng(seed), NUMPY_DTYPES[dtype]
    digits, lowest, highest = FLOAT_FORMATS[dtype]

    def anything():
        return np.frombuffer(rng.bytes(count * dtype.bytes), kind)

    def spread(least, most):
        return rng.choice([-1, 1], count) * 2 ** rng.uniform(least, most, count)

    with np.errstate(all="ignore"):
        exponents = rng.uniform(lowest - digits - 2, highest + 2, count)
        if name in ("sin", "cos"):
            hard = np.round(spread(0, 60)).astype(np.longdouble) * np.arccos(np.longdouble(0))
        elif name in ("exp", "exp2"):
            hard = exponents * (math.log(2) if name == "exp" else 1)
        else:
            hard = 1 + spread(-digits, -1)
        parts = [anything(), rng.uniform(-2, 2, count), spread(-8, 8), hard]
        x = np.concatenate([part.astype(kind) for part in parts])
        if name != "pow":
            return [x]
        x[count : 2 * count] = abs(x[count : 2 * count])
        y = np.tile(exponents, 4) / np.log2(abs(x.astype(np.float64)))  # Results of every size.
        return [x, np.where(x < 0, np.round(y), y).astype(kind)]


def special_arguments(name, dtype):
    """For `pow`, every pair."""
    digits, lowest, highest = FLOAT_FORMATS[dtype]
    sizes = [
        0,
        2.0 ** (lowest - digits + 1),
        2.0**lowest,
        0.5,
        1,
        2,
        3,
        2.0**digits - 1,
        2.0**highest,
        np.inf,
        np.nan,
    ]
    values = np.array(sizes, NUMPY_DTYPES[dtype])
    neighbours = bits_of(values)[[2, 4, 4, 9, 5]].astype(np.int64) + np.array([-1, -1, 1, -1, 1])
    values = np.concatenate([values, neighbours.astype(bits_of(values).dtype).view(values.dtype)])
    values = np.concatenate([values, -values])
    return [np.repeat(values, 32), np.tile(values, 32)] if name == "pow" else [values]


def check_function(name, dtype, run):
    bound = 0.501 if dtype.is_half else BOUNDS[name]
    count = 256 if (name, dtype) == ("erf", DType.F64) else 4096
    for operands in (special_arguments(name, dtype), arguments(name, dtype, count)):
        got = run(case_of(name, dtype), *operands)
        found = errors(name, dtype, got, operands)
        worst = found.argmax()
        assert found[worst] <= bound, (name, dtype, [each[worst] for each in (*operands, got, found)])
