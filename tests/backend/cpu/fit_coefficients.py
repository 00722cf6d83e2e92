"""Prints backend/cpu/arithmetic/coefficients.py: `python -m tests.backend.cpu.fit_coefficients > THAT_FILE`.

Each polynomial is the one whose largest share in the function's relative error is least, by Remez's exchange.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from mpmath import (
    atan,
    atanh,
    cos,
    cospi,
    erf,
    erfc,
    expm1,
    log,
    lu_solve,
    matrix,
    mp,
    mpf,
    pi,
    sin,
    sqrt,
)

GRID = 600
PRECISIONS = {32: 24, 64: 53}


class Fit(NamedTuple):
    name: str
    meaning: str
    function: Callable
    weight: Callable
    """What an error of one in the polynomial does to the result, relative to the result."""
    low: mpf
    high: mpf
    terms: dict
    """How many coefficients f32 and f64 get."""


def _erf_weight(x):
    return x * max(erfc(x), mpf(10) ** -15) / erf(x)


def _erf_excess(x):
    return -log(erfc(x)) / x - 1


def fits():
    half_ln2, eighth_turn = log(2) / 2 * 1.001, pi / 4 * 1.06
    ratio = ((sqrt(2) - 1) / (sqrt(2) + 1)) ** 2 * 1.001

    def of_square(function):
        return lambda z: function(sqrt(z))

    # fmt: off
    return [
        Fit("EXP", "exp(r) = 1 + r + r^2 P(r)", lambda r: (expm1(r) - r) / r**2,
            lambda r: r**2 / abs(expm1(r)), -half_ln2, half_ln2, {32: 5, 64: 10}),
        Fit("EXP2", "2^r = 1 + r P(r)", lambda r: (2**r - 1) / r,
            lambda r: abs(r) / 2**r, -0.5, 0.5, {32: 6, 64: 11}),
        Fit("LOG", "2 atanh(s) = 2 s + s^3 P(s^2)", of_square(lambda s: 2 * (atanh(s) - s) / s**3),
            lambda z: z / 2, 0, ratio, {32: 3, 64: 7}),
        Fit("LONG_LOG", "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2)",
            of_square(lambda s: 2 * (atanh(s) - s - s**3 / 3) / s**5), lambda z: z**2 / 2, 0, ratio, {32: 3, 64: 7}),
        Fit("SIN", "sin(r) = r + r^3 P(r^2)", of_square(lambda r: (sin(r) - r) / r**3),
            of_square(lambda r: r**3 / sin(r)), 0, eighth_turn**2, {32: 3, 64: 6}),
        Fit("COS", "cos(r) = 1 + r^2 P(r^2)", of_square(lambda r: (cos(r) - 1) / r**2),
            of_square(lambda r: r**2 / cos(r)), 0, eighth_turn**2, {32: 4, 64: 7}),
        Fit("ATAN", "atan(t) = t + t^3 P(t^2)", of_square(lambda t: (atan(t) - t) / t**3),
            of_square(lambda t: t**3 / atan(t)), 0, 1, {32: 8, 64: 20}),
        Fit("ERF", "-log(1 - erf(x)) = x + x P(x)", _erf_excess, _erf_weight, 0, 4, {32: 9}),
        Fit("LONG_ERF", "-log(1 - erf(x)) = x + x^2 + x P(x / (x + 4))",
            lambda t: _erf_excess(4 * t / (1 - t)) - 4 * t / (1 - t), lambda t: _erf_weight(4 * t / (1 - t)),
            0, 0.6, {64: 17}),
    ]
    # fmt: on


def minimax(fit, terms):
    """The coefficients from the constant up, and the largest weighted error."""
    low, high = mpf(fit.low), mpf(fit.high)
    points = [low + (high - low) * (1 - cospi((k + mpf(0.5)) / GRID)) / 2 for k in range(GRID)]
    values, weights = list(map(fit.function, points)), list(map(fit.weight, points))
    chosen = [(2 * k + 1) * GRID // (2 * terms + 3) for k in range(terms + 1)]
    while True:
        rows = [
            [points[k] ** n for n in range(terms)] + [(-1) ** i / weights[k]] for i, k in enumerate(chosen)
        ]
        *coefficients, level = lu_solve(matrix(rows), matrix([values[k] for k in chosen]))
        errors = [
            (value - mp.polyval(coefficients[::-1], x)) * weight
            for x, value, weight in zip(points, values, weights, strict=True)
        ]
        if max(map(abs, errors)) < abs(level) * 1.001:
            return coefficients, abs(level)
        chosen = _alternating_peaks(errors, abs(level) * 0.999, terms + 1)


def _alternating_peaks(errors, least, count):
    peaks = []
    for k, error in enumerate(errors):
        if abs(error) < least:
            continue
        if not peaks or error * errors[peaks[-1]] < 0:
            peaks.append(k)
        elif abs(error) > abs(errors[peaks[-1]]):
            peaks[-1] = k
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def _pieces(number, *precisions):
    """Floats of so many bits each, whose sum is nearest to the number."""
    pieces = []
    for precision in precisions:
        rest = number - sum(pieces)
        with mp.workprec(precision):
            pieces.append(+rest)
    return pieces


def _print_table(name, meaning, rows):
    print(f"{name} = {{")
    for bits, (numbers, remark) in rows.items():
        print(f"    {bits}: ({remark}")
        for number in numbers:
            print(f"        {np.dtype(f'f{bits // 8}').type(float(number))!s},".replace("e+", "e"))
        print("    ),")
    print(f'}}\n"""{meaning}"""')


def main():
    mp.prec = 300
    print('"""Printed by `python -m tests.backend.cpu.fit_coefficients`, for floats of 32 and 64 bits.\n')
    print("Polynomials start at their constant term. Beside each is the relative error that it leaves.")
    print('"""\n')
    for fit in fits():
        results = {bits: minimax(fit, terms) for bits, terms in fit.terms.items()}
        rows = {bits: (numbers, f"  # {float(error):.1e}") for bits, (numbers, error) in results.items()}
        _print_table(fit.name, fit.meaning, rows)
    for name, meaning, number, shortenings in [
        (
            "LN2",
            "Their sum is log(2). The first is short, so that its product with an exponent is exact.",
            log(2),
            (11, 0),
        ),
        ("HALF_PI", "Their sum is pi / 2.", pi / 2, (0, 0, 0)),
        ("TWO_THIRDS", "Their sum is 2 / 3.", mpf(2) / 3, (0, 0)),
    ]:
        rows = {
            bits: (_pieces(number, *(digits - n for n in shortenings)), "")
            for bits, digits in PRECISIONS.items()
        }
        _print_table(name, meaning, rows)
    with mp.workprec(1300):
        digits = f"{int(2 / pi * 2**1158):x}"
    print("TWO_OVER_PI = int(")
    print("\n".join(f'    "{digits[start : start + 100]}"' for start in range(0, len(digits), 100)) + ",")
    print('    16,\n)\n"""2 / pi, times 2^1158"""')


if __name__ == "__main__":
    main()
