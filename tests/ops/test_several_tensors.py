"""Reductions and scans of tuples."""

import numpy as np
import pytest

import teenyc
from tests.ops.harness import Case, check, small_numbers
from tests.passes.harness import source

FUNCTIONS = """
fn online((m, s): (f32, f32), (n, t): (f32, f32)) -> (f32, f32) {
    let top = m.max(n);
    (top, s * (m - top).exp() + t * (n - top).exp())
}
fn then(a: (i32, i64), b: (i32, i64)) -> (i32, i64) { (a.0 * b.0, a.1 * b.0 as i64 + b.1) }
fn segments(a: (bool, i32), b: (bool, i32)) -> (bool, i32) { if b.0 { b } else { (a.0, a.1 + b.1) } }
"""


@pytest.mark.parametrize("shape", [(4, 64), (3, 40)])
def test_an_online_softmax_is_one_reduction(launch, shape):
    x = np.random.default_rng(0).normal(0, 30, shape).astype(np.float32)
    top = x.astype(float).max(1, keepdims=True)
    cases = [
        Case("T::reduce((x, 1.0), 1, online).0", top[:, 0], "f32"),
        Case("T::reduce((x, 1.0), -1, online, true).1", np.exp(x - top).sum(1, keepdims=True), "f32", 64),
    ]
    check(launch, cases, FUNCTIONS, x=x)


@pytest.mark.parametrize("length", [32, 11])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_linear_recurrence_and_a_segmented_sum_are_scans(launch, length, reverse):
    factors, terms = small_numbers("i32", (2, length), 1, -1, 3), small_numbers("i64", (2, length), 2)
    states, sums, state, total = np.zeros_like(terms), np.zeros_like(factors), 0, 0
    for t in range(length)[:: -1 if reverse else 1]:
        states[:, t] = state = state * factors[:, t] + terms[:, t]
        sums[:, t] = total = np.where(terms[:, t] > 2, 0, total) + factors[:, t]
    flag = str(reverse).lower()
    cases = [
        Case(f"T::associative_scan((factors, terms), 1, then, {flag}).1", states, "i64"),
        Case(f"T::associative_scan((terms > 2, factors), 1, segments, {flag}).1", sums, "i32"),
    ]
    check(launch, cases, FUNCTIONS, factors=factors, terms=terms)


@pytest.mark.parametrize(
    "call, message",
    [
        ("T::reduce((), 0, then)", "a tensor, or a tuple of tensors"),
        ("T::reduce((i, Some(i)), 0, then)", "a tensor, or a tuple of tensors"),
        ("T::reduce((i, T::arange(0, 8)), 0, then)", "do not broadcast"),
        ("T::associative_scan((i, i), 0, then)", r"expected `\(i32, i64\)`"),
        ("T::associative_scan((i, p + i), 0, then)", "takes numbers, not pointers"),
    ],
)
def test_errors(call, message):
    with pytest.raises(teenyc.CompileError, match=message):
        text = FUNCTIONS + source("p: *f32", f"let i = T::arange(0, 4); let _ = {call};")
        teenyc.loads(text).k[(1,)](np.zeros(4, np.float32))
