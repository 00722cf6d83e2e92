"""`forward_stores` and `drop_dead_stores`."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from teenyc.driver import Job
from teenyc.ir.options import Options
from teenyc.ir.processors import PROCESSORS
from teenyc.passes.shared.facts import assume_nothing, judge_by_launch
from tests.passes.harness import (
    OWN_TILES,
    count_ops,
    fired,
    function_of,
    integers,
    kernel,
    leaves_for,
    plan_for,
    source,
)

START = "let i = T::arange(0, 16) + T::program_id(Axis::X) * 16; let m = Some(i < n);"


def chain(body):
    return source("a: *f32, b: *f32, c: *f32, d: *f32, n: i32", START + body)


FORWARD = chain("""
    T::store(b + i, T::load(a + i, m) * 2.0, m);
    let j = 16 * T::program_id(Axis::X) + T::arange(0, 16);
    T::store(c + j, T::load(b + j, Some(n > j), Some(7.0)) + 1.0, m);
    T::store(d + i, T::load(c + i, m) * 3.0, m);
""")
BACKWARD = chain("""
    T::store(d + i, T::load(a + i, m) * T::load(b + i, m), m);
    T::store(d + i, T::load(d + i, m) + T::load(c + i, m), m);
""")


def accesses(compiled):
    return count_ops(compiled, "load"), count_ops(compiled, "store")


@pytest.mark.parametrize(("text", "expected"), [(FORWARD, (1, 3)), (BACKWARD, (3, 1))])
def test_a_chain_loads_each_input_and_stores_each_output_once_and_is_raised(text, expected):
    own = Options(disabled=OWN_TILES | {"peel_edges", "skip_masks"})
    assert accesses(plan_for(text, (1,), own, n=16)) == expected
    assert "schedule_formulas" in plan_for(text, (2**20,), n=2**24).variant.plan.passes
    function = function_of(text)
    for processor in PROCESSORS.values():
        planned = Job(function, own, processor=processor).plan(
            judge_by_launch(leaves_for(function, (1,), n=16))
        )
        assert accesses(planned) == expected


def test_forwarding_down_a_chain_needs_no_fact_but_dropping_a_store_does():
    assert accesses(Job(function_of(FORWARD)).plan(assume_nothing)) == (1, 3)
    assert accesses(Job(function_of(BACKWARD)).plan(assume_nothing)) == (3, 2)


@pytest.mark.parametrize("buffers", ["abcd", "dbcd", "adcd", "abdd", "dddd"])
def test_a_backward_chain_may_be_given_one_buffer_twice(launch, buffers):
    given = {name: integers(40) + at for at, name in enumerate("abcd")}
    expected = {name: array.copy() for name, array in given.items()}
    a, b, c, d = (expected[name][:37] for name in buffers)
    d[:] = a * b
    d[:] = d + c
    launch(launched := kernel(BACKWARD), 3, *(given[name] for name in buffers), 37)
    assert_array_equal(list(given.values()), list(expected.values()))
    assert ("drop_dead_stores" in fired(launched)) == (buffers[2] == "c")


@pytest.mark.parametrize(
    "body",
    [
        "T::store(a + i, 1.0, m); T::store(b + i, T::load(a + i));",
        "T::store(a + i / 2, i as f32); T::store(b + i, T::load(a + i / 2));",
        "T::store(a + i, 1.0); T::store(b + i, T::load(a + (15 - i)));",
        "T::store(a + i, 1.0); T::store(a + 3, 2.0); T::store(b + i, T::load(a + i));",
        "T::store(a + i, 1.0); T::atomic_add(a + i, 2.0); T::store(b + i, T::load(a + i));",
        "if n > 3 { T::store(a + i, 1.0); } T::store(b + i, T::load(a + i));",
        "T::store(a + i, 1.0); for _ in 0..n { T::store(a + i, T::load(a + i) + 1.0); }",
        "T::store(a + i, 1.0); T::store(b + i, T::load(a + i, None, None, &[], None, None, None, true));",
        "T::store(a + i, 1.0); while T::load(b) == 0.0 { T::store(c, 1.0); } T::store(a + i, 2.0);",
        "T::store(a + i, 1.0); T::store(a + i, 2.0, m);",
        "T::store(a + i, 1.0); if n > 3 { T::store(a + i, 2.0); }",
        "T::store(a + i, i as f32); T::store(a + i, T::load(a + (15 - i)));",
        "T::store(a + n + n, 1.0); T::store(b, T::load(a + (n + n)));",
    ],
)
def test_both_decline(body):
    assert {"forward_stores", "drop_dead_stores"}.isdisjoint(
        plan_for(chain(body), (1,), n=9).variant.plan.passes
    )


LANES = np.arange(16)
OFFSETS = {"i": LANES, "(i + 16)": LANES + 16, "(i + 3)": LANES + 3, "(15 - i)": 15 - LANES}
MASKS = {"i >= 0": LANES >= 0, "i < n": LANES < 11, "(i < n) & (i > 2)": (LANES < 11) & (LANES > 2)}


@pytest.mark.sweep(20)
@pytest.mark.parametrize("seed", range(30))
def test_random_loads_and_stores_agree_with_numpy(launch, seed):
    choose = random.Random(seed)
    starts = {"a": 0, "b": choose.choice([0, 2, 40, 40]), "c": 80, "d": 120}
    memory = integers(160)
    expected, value, body = memory.copy(), LANES.astype(np.float32), ["let mut v = i as f32;"]
    for _ in range(10):
        name, offset = choose.choice("aab"), choose.choices(list(OFFSETS), [6, 1, 1, 1])[0]
        mask, condition = choose.choice(list(MASKS)), choose.choice(["true", "true", "n > 5", "n < 5"])
        at, on, runs = starts[name] + OFFSETS[offset], MASKS[mask], condition != "n < 5"
        if choose.random() < 0.55:
            body.append(f"if {condition} {{ T::store({name} + {offset}, v, Some({mask})); v += 1.0; }}")
            expected[at[on & runs]], value = value[on & runs], value + runs
        else:
            body.append(f"if {condition} {{ v += T::load({name} + {offset}, Some({mask}), Some(-7.0)); }}")
            value = value + runs * np.where(on, expected[at], -7).astype(np.float32)
    expected[80:96] = value
    text = chain("\n".join([*body, "T::store(c + i, v);"]))
    launch(kernel(text), 1, *(memory[start : start + 40] for start in starts.values()), 11)
    assert_array_equal(memory, expected, text)
