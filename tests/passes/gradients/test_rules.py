"""The table of derivatives is complete, and each elementwise row is torch's, at ties and kinks too."""

import itertools

import numpy as np
import pytest
import torch

from teenyc.ir.opcodes import FLOAT_FUNCTIONS, Opcode
from teenyc.passes.gradients.rules import _FADING, _STEEP, DERIVATIVES, Row
from teenyc.passes.gradients.tiles.tensors import TENSOR_RULES
from tests.devices import launch_on_cpu
from tests.executor.test_arithmetic import computed
from tests.passes.gradients.harness import Case, check

SIGNED, POSITIVE = [-2.5, -1.0, 0.0, 0.5, 2.0], [0.25, 1.0, 3.0]
ROWS = {
    Opcode.ADD: ("a + b", torch.add, SIGNED, SIGNED),
    Opcode.SUB: ("a - b", torch.sub, SIGNED, SIGNED),
    Opcode.MUL: ("a * b + a * a", lambda a, b: a * b + a * a, SIGNED, SIGNED),
    Opcode.FMA: ("T::fma(a, b, a)", lambda a, b: a * b + a, SIGNED, SIGNED),
    Opcode.DIV: ("a / b", torch.div, SIGNED, POSITIVE),
    Opcode.DIV_RN: ("T::div_rn(a, b)", torch.div, SIGNED, POSITIVE),
    Opcode.REM: ("a % b", torch.fmod, SIGNED, POSITIVE),
    Opcode.POW: ("a.powf(b)", torch.pow, [0.0, 0.5, 2.0], [0.0, 1.0, 2.5]),
    Opcode.MAX: ("T::maximum(a, b)", torch.maximum, SIGNED, SIGNED),
    Opcode.MIN: ("T::minimum(a, b)", torch.minimum, SIGNED, SIGNED),
    Opcode.SELECT: ("T::where_(a < b, a, b * b)", lambda a, b: torch.where(a < b, a, b * b), SIGNED, SIGNED),
    Opcode.CAST: ("(a as f64) as D + (a as i32) as D", lambda a: a + a.trunc(), SIGNED),
    Opcode.NEG: ("-a", torch.neg, SIGNED),
    Opcode.SQRT_RN: ("T::sqrt_rn(a)", torch.sqrt, POSITIVE),
    **{
        Opcode(name): (f"T::{name}(a)", getattr(torch, name), POSITIVE if is_partial else SIGNED)
        for is_partial, names in (
            (True, "log log2 sqrt rsqrt"),
            (False, "abs exp exp2 sin cos atan tanh erf"),
        )
        for name in names.split()
    },
}


def test_every_op_has_a_row():
    assert set(DERIVATIVES) == set(Opcode)
    assert set(TENSOR_RULES) == {code for code, row in DERIVATIVES.items() if row is Row.TENSOR}
    assert set(ROWS) == {code for code, row in DERIVATIVES.items() if callable(row)} - {Opcode.DERIVE_AS}


def test_the_fading_functions_are_those_that_are_finite_at_an_infinity():
    infinities = np.array([-np.inf, np.inf])
    fading = {code for code in FLOAT_FUNCTIONS if np.isfinite(computed(code, infinities)).any()}
    assert fading == {code for code, _ in _FADING} & FLOAT_FUNCTIONS


def test_the_steep_functions_are_those_that_rise_from_zero_with_no_finite_slope():
    smooth = [code for code in FLOAT_FUNCTIONS if callable(DERIVATIVES[code])]
    near_zero = {code: computed(code, np.array([0, 1e-300])) for code in smooth}
    steep = {code for code, (at, beside) in near_zero.items() if 1e-200 < abs(beside - at) < np.inf}
    assert steep == FLOAT_FUNCTIONS.intersection(_STEEP)


@pytest.mark.parametrize("code", ROWS)
@pytest.mark.parametrize("on_tiles", [True, False])
def test_a_row_is_torchs(code, on_tiles):
    text, reference, *domains = ROWS[code]
    points = dict(zip("ab", np.array(list(itertools.product(*domains))).T, strict=False))
    loads = "".join(f"let {name} = T::load({name} + i);" for name in points)
    body = f"let i = T::arange(0, {len(points['a'])}); {loads} T::store(y + i, {text});"
    check(
        Case(body, {name: list(values) for name, values in points.items()}, reference),
        launch_on_cpu,
        sanitize=on_tiles,
    )


def test_an_overflow_on_the_way_gives_no_nan(launch):
    body = "let i = T::arange(0, 4); let v = T::load(x + i); T::store(y + i, v * T::sigmoid(v));"
    check(Case(body, {"x": [-200.0, -95, 0, 200]}, torch.nn.functional.silu), launch, np.float32)
