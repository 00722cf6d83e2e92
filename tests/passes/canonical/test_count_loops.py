import operator
import random
from collections import Counter

import numpy as np
import pytest

from tests.ir.analysis.integer_programs import wrapped
from tests.passes.harness import fired, kernel, source
from tests.passes.scores import run, score_of, scored


@pytest.mark.parametrize(("a", "b"), [(3, 20), (20, 3), (5, 5), (-7, 2)])
@pytest.mark.parametrize(
    ("condition", "update", "indices"),
    [
        ("i < b", "i += 1", lambda a, b: range(a, b)),
        ("b > i", "i = 4 + i", lambda a, b: range(a, b, 4)),
        ("i <= b", "i += 3", lambda a, b: range(a, b + 1, 3)),
        ("i > b", "i -= 1", lambda a, b: range(a, b, -1)),
        ("i >= b", "i -= 2", lambda a, b: range(a, b - 1, -2)),
        ("i + 4 <= b", "i += 4", lambda a, b: range(a, b - 3, 4)),
        ("b - 2 * i > 0", "i += 1", lambda a, b: range(a, (b + 1) // 2)),
        ("i < b && i < a + 9", "i += 2", lambda a, b: range(a, min(b, a + 9), 2)),
        ("!(i <= b || i < 0)", "i -= 3", lambda a, b: range(a, max(b, -1), -3)),
    ],
)
def test_a_counted_while_becomes_a_for_and_leaves_its_counter(launch, condition, update, indices, a, b):
    counting, visited = (
        kernel(scored(f"let mut i = a; while {condition} {{ mark(i); {update}; }} mark(i);")),
        indices(a, b),
    )
    assert run(launch, counting, a, b) == score_of([*visited, a + len(visited) * visited.step])
    assert "count_loops" in fired(counting)


def test_a_counter_that_wraps_stays_a_while(launch):
    # It steps over the limit, and wraps, before it lands past it.
    wrapping = kernel(scored("let mut i = a; while i < b { mark(i >> 28); i += 1500000000; }"))
    visited = [0, 1500000000, 3000000000 - 2**32, 4500000000 - 2**32, 6000000000 - 2**32]
    visited += [value - 2**33 for value in (7500000000, 9000000000)]
    assert run(launch, wrapping, 0, 1900000000) == score_of(value >> 28 for value in visited)
    assert "count_loops" not in fired(wrapping)


_TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def check_loop(rng, dtype, counts):
    """It ends after 12 iterations, so a counter that wraps or goes the wrong way can run too."""
    bits, is_signed = int(dtype[1:]), dtype[0] == "i"
    test, sign, scale = rng.choice([*_TESTS]), rng.choice("+-"), rng.choice([1, 1, 3, -1])
    moving = rng.choice(["i", "(i + c)"]) if scale == 1 else "(c - i)" if scale < 0 else "(i * 3 + c)"
    looping = kernel(
        source(
            f"y: *{dtype}, a: {dtype}, b: {dtype}, c: {dtype}, step: {dtype}",
            f"""let (mut i, mut k): ({dtype}, {dtype}) = (a, 0);
            while {moving} {test} b && k < 12 {{ i {sign}= step; k += 1; }} T::store(y, i); T::store(y + 1, k);""",
        )
    )
    for _ in range(12):
        c, step = (
            wrapped(rng.choice([1, 1, 2, 7, 7, 0, -1, 2 ** (bits - 2)]), bits, is_signed) for _ in "cs"
        )
        shift, centre = c * (moving != "i"), rng.choice([0, 50, 50, 50, 2 ** (bits - 1)])
        i = a = wrapped(rng.choice([scale, 1]) * (centre + rng.randint(-20, 20)), bits, is_signed)
        b, k = wrapped(a * scale + shift + rng.randint(-20, 20), bits, is_signed), 0
        while _TESTS[test](wrapped(i * scale + shift, bits, is_signed), b) and k < 12:
            i, k = wrapped(i + step if sign == "+" else i - step, bits, is_signed), k + 1
        looping[1](y := np.zeros(2, f"{dtype[0]}{bits // 8}"), a, b, c, step)
        assert y.tolist() == [i, k], (moving, test, sign, a, b, c, step)
    counts.update("count_loops" in variant.plan.passes for variant in looping._variants())


@pytest.mark.parametrize("dtype", ["i32", "u32", "i64", "u64"])
def test_counters_of_each_type_near_where_they_wrap(dtype):
    rng, counts = random.Random(dtype), Counter()
    for _ in range(16):
        check_loop(rng, dtype, counts)
    assert min(counts[True], counts[False]) >= 3


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("i < limit", operator.lt),
        ("i <= limit", operator.le),
        ("i + 7 < limit", lambda i, n: wrapped(i + 7, 32) < n),
    ],
)
def test_a_dot_loop_to_a_loaded_limit_is_counted_inside_its_while(launch, condition, holds):
    body = f"""let (limit, mut i) = (T::load(given), T::load(given + 1));
    let (ones, mut total) = (T::full::<f32>(&[16, 16], 1.0), T::zeros::<f32>(&[16, 16]));
    while {condition} {{
        total = T::dot(ones * (i >> 28) as f32, ones, Some(total * 2.0), InputPrecision::IEEE);
        i += step;
    }}
    T::store(given, T::max(total) as i32); T::store(given + 1, i);"""
    counting = kernel(source("given: *i32, step: i32", body))
    # The last two step over the limit and wrap, and the one before has further to go than an i32 holds.
    for first, limit, step in [
        (5, 5, 4),
        (9, 2, 4),
        (0, 23, 4),
        (-2 * 10**9, 10**9, 10**9),
        (0, 19 * 10**8, 15 * 10**8),
        (2**31 - 20, 2**31 - 12, 2**30 + 3),
    ]:
        i, total, turns = first, 0, 0
        while holds(i, limit) and turns < 12:
            i, total, turns = wrapped(i + step, 32), 2 * total + 16 * (i >> 28), turns + 1
        if turns < 12:
            launch(counting, 1, given := np.array([limit, first], np.int32), step)
            assert given.tolist() == [total, i]
            assert "count_loops" in fired(counting)
