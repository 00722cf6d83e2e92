import itertools

import numpy as np
import pytest

from tests.edges import FLOATS, INTEGERS, NUMBERS, edge_values
from tests.ops.harness import Case, check, exact, narrowed, rust, small_numbers

AXES = {"Some(0)": 0, "Some(1)": 1, "None": None}


def edge_matrix(name):
    """Has ties, and for floats has rows and columns with and without NaN."""
    return np.random.default_rng(1).choice(edge_values(name), (8, 16))


def summable(name):
    if name in INTEGERS:
        return edge_matrix(name)
    values = small_numbers(name, (8, 16))
    values[0, 0], values[1, 1], values[1, 2], values[2, 3] = np.inf, np.inf, -np.inf, np.nan
    return values


@pytest.mark.parametrize("name", NUMBERS)
def test_reductions(launch, name):
    tensors = {"x": edge_matrix(name), "terms": summable(name), "tame": small_numbers(name, (8, 16))}
    x, terms, tame = map(exact, tensors.values())
    cases = [
        Case(f"T::{op}(tame, None, false)", getattr(np, op)(tame), name, 0) for op in ("sum", "max", "min")
    ]
    for (text, axis), keep in zip(AXES.items(), (False, True, True), strict=True):
        options = f"{text}, {rust(keep)}"
        cases += [
            Case(f"T::sum(terms, {options})", terms.sum(axis, keepdims=keep), name, 0),
            Case(f"T::max(x, {options})", x.max(axis, keepdims=keep), name, 0),
            Case(f"T::min(x, {options})", x.min(axis, keepdims=keep), name, 0),
        ]
        if name in INTEGERS:
            cases.append(
                Case(f"T::xor_sum(x, {options})", np.bitwise_xor.reduce(x, axis, keepdims=keep), name)
            )
    check(launch, cases, **tensors)


@pytest.mark.parametrize("name", NUMBERS)
def test_reductions_with_indices(launch, name):
    array, cases = edge_matrix(name), []
    x = exact(array)
    # NumPy also prefers NaN, and then the first of equals.
    ops = [
        ("T::argmax", "T::max_with_indices", np.argmax, np.max),
        ("T::argmin", "T::min_with_indices", np.argmin, np.min),
    ]
    settings = [(0, True, False), (1, False, True)]
    for (index_op, pair_op, find, extreme), (axis, tie_left, keep) in itertools.product(ops, settings):
        index = find(x, axis, keepdims=keep) if tie_left else 15 - find(x[:, ::-1], axis, keepdims=keep)
        options = f"x, {axis}, {rust(tie_left)}, {rust(keep)}"
        cases += [
            Case(f"{index_op}({options})", index, "i32"),
            Case(f"{pair_op}({options}).0", extreme(x, axis, keepdims=keep), name, 0),
            Case(f"{pair_op}({options}).1", index, "i32"),
        ]
    check(launch, cases, x=array)


COMBINERS = """
fn larger<T: Triton, E: Num>(a: T::Tensor<E>, b: T::Tensor<E>) -> T::Tensor<E> { T::maximum(a, b) }
fn plus<T: Triton, E: Num>(a: T::Tensor<E>, b: T::Tensor<E>) -> T::Tensor<E> { a + b }
fn fill_zeros<T: Triton, E: Num>(before: T::Tensor<E>, next: T::Tensor<E>) -> T::Tensor<E> {
    T::where_(T::eq(next, T::zeros_like(next)), before, next)
}
"""


def running(function, values, axis, reverse):
    order = np.flip(values, axis) if reverse else values
    result = np.frompyfunc(function, 2, 1).accumulate(order.astype(object), axis)
    return np.flip(result, axis) if reverse else result


@pytest.mark.parametrize("name", NUMBERS)
def test_scans_and_combining_functions(launch, name):
    factors = (
        edge_matrix(name) | 1 if name in INTEGERS else narrowed(np.resize([1, -2, 0.5, -1, 2], (8, 16)), name)
    )
    tensors = {"terms": summable(name), "factors": factors, "sparse": small_numbers(name, (8, 16), 0, -1, 2)}
    terms, factors, sparse = map(exact, tensors.values())
    cases = [
        Case(f"T::reduce::<{name}, {name}>(terms, 0, larger::<T, {name}>, false)", terms.max(0), name, 0),
        Case(
            f"T::reduce::<{name}, {name}>(terms, 1, plus::<T, {name}>, true)", terms.sum(1)[:, None], name, 0
        ),
    ]
    for axis, reverse in [(0, True), (1, False)]:
        options = f"{axis}, {rust(reverse)}"
        filled = running(lambda before, item: item or before, sparse, axis, reverse)
        cases += [
            Case(f"T::cumsum(terms, {options})", running(lambda a, b: a + b, terms, axis, reverse), name, 0),
            Case(
                f"T::cumprod(factors, {options})", running(lambda a, b: a * b, factors, axis, reverse), name
            ),
            Case(
                f"T::associative_scan(sparse, {axis}, fill_zeros::<T, {name}>, {rust(reverse)})",
                filled,
                name,
                0,
            ),
        ]
    check(launch, cases, COMBINERS, **tensors)


@pytest.mark.sweep
@pytest.mark.parametrize("name", NUMBERS)
def test_sort(launch, name):
    array = edge_matrix(name)
    cases = [
        Case("T::sort(x, None, false)", np.sort(exact(array), 1), name, 0),
        Case("T::sort(x, Some(0), true)", np.sort(exact(array), 0)[::-1], name, 0),
    ]
    check(launch, cases, x=array)


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_half_floats_are_summed_in_f32(launch, name):
    array = np.ones(1024, FLOATS[name])
    array[0] = 4096
    cases = [
        Case("T::sum(x, Some(0), false)", 4096 + 1023, name),
        Case("T::cumsum(x, 0, false)", 4096 + np.arange(1024), name),
    ]
    check(launch, cases, x=array)


@pytest.mark.parametrize("name", FLOATS)
def test_softmax(launch, name):
    values = np.random.default_rng(0).normal(size=(4, 8))
    values[0] += 1000  # Overflows unless the largest is subtracted first.
    values[1, :3], values[2, 7] = -np.inf, np.nan
    array = narrowed(values, name)

    def softmax(axis):
        powers = np.exp(exact(array) - exact(array).max(axis, keepdims=True))
        return powers / powers.sum(axis, keepdims=True)

    ulps = 1 if name.endswith("16") else 16
    cases = [
        Case("T::softmax(x, None, false, false)", softmax(1), name, ulps),
        Case("T::softmax(x, Some(0), true, true)", softmax(0), name, ulps),
    ]
    check(launch, cases, x=array)


def test_histogram(launch):
    x = np.concatenate([edge_values("i32"), np.random.default_rng(0).integers(-3, 70, 240, np.int32)])

    def counts(values, bins):
        return [np.sum(values == number) for number in range(bins)]

    cases = [
        Case("T::histogram(x, 64, None)", counts(x, 64), "i32"),
        Case("T::histogram(x, 4, None)", counts(x, 4), "i32"),
        Case("T::histogram(x, 32, Some(T::arange(0, 256).lt(100)))", counts(x[:100], 32), "i32"),
    ]
    check(launch, cases, x=x)
