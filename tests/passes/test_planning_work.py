"""Planning walks a kernel as the graph that it is. As a tree, none of these would ever finish."""

import cProfile
import json
import pstats

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from teenyc.driver import Job
from teenyc.ir.options import Options
from teenyc.ir.plans import Plan, to_json
from teenyc.passes.race_warning import race_warnings
from teenyc.passes.shared.dealing_costs import deal_for
from teenyc.passes.shared.facts import judge_by_launch
from teenyc.passes.shared.reach import reaches_of_tiles
from tests.passes.harness import fired, function_of, kernel, leaves_for, source

PARAMETERS = "x: *i32, y: *i32, n: i32, m: i32"
START = "let p = T::program_id(Axis::X); let lane = T::arange(0, 256);"
# Each use of an integer `a` that some analysis or pass looks into.
USES = """
let i = p * 256 + lane;
if a > -5 {
    let view = T::make_tensor_descriptor(x, &[a], &[1], &[256]);
    T::store(y.add_offsets(i), T::load_tensor_descriptor(view, &[0]) + (lane + a) / 3, Some(i < a));
}
for t in 0..a % 3 { T::store(y.add_offsets(t * 256 + lane + a), T::load(x.add_offsets(lane * a)), Some(lane < a)); }
"""
MASKED = "for t in 0..n { T::store(y.add_offsets(t * 256 + lane), 1, Some(a)); }"
SQUARE = "let r = T::expand_dims(T::arange(0, 16), 1); let c = T::expand_dims(T::arange(0, 16), 0);"

# What comes first, the line that is repeated, and what comes last.
SHAPES = {
    "conditions": (
        "let mut a = p < n; let mut b = p > 3;",
        "let c = a & b; b = a; a = c;",
        "if a { T::store(y.add_offsets(p), 1); }",
    ),
    "masks": ("let mut a = lane.ne(n); let mut b = lane.ne(m);", "let c = a & b; b = a; a = c;", MASKED),
    "transposed masks": (
        SQUARE + "let mut a = (r + c).ne(n);",
        "a = a & T::trans(a);",
        "T::store(y.add_offsets(r * 16 + c), 1, Some(a));",
    ),
    "host sums": ("let mut a = n; let mut b = m;", "let c = a + b; b = a; a = c;", USES),
    "host squares": ("let mut a = n + m;", "a = a * a + 1;", USES),
    "hidden constants": ("let mut a = n + 3 - n;", "a = a * a + 2;", USES),
    "wide products": ("let mut w = n as i64;", "w = w * (m as i64) + 1;", "let a = w as i32;" + USES),
    "host chain": ("let mut a = n;", "a = a / m + 1;", USES),
    "bounds": ("let mut a = p + n;", "a = (a % (a + m)).max(a / (a + n));", USES),
    "selects": ("let mut a = p + n;", "a = if a > m { a + 1 } else { a - n };", USES),
    "multiples": (
        "let mut a = p;",
        "a = (a * n + a * m + a * n * m + a * n * n + a * m * m).min(p);",
        "T::store(y.add_offsets(a + lane), 1);",
    ),
    "returns": (
        "let mut a = n;",
        "if a > m { if a == 7 { return; } T::store(x.add_offsets(a), 0); } a += 1;",
        USES,
    ),
    "pointers": (
        "let mut q = x + lane; let mut a = lane;",
        "q = q + n; a += T::load(q);",
        "T::store(y + lane, a);",
    ),
    "carried values": (
        "let mut a = p; for t in 0..n { let mut b = t;",
        "b = b * 3 ^ m;",
        "for u in 0..m { T::store(y.add_offsets(b + u), a); } a += b; }",
    ),
}


def function_with(shape, lines):
    first, line, last = SHAPES[shape]
    return function_of(source(PARAMETERS, START + first + (line + "\n") * lines + last))


def plan_everything(function):
    job = Job(function, Options(eager=True, flatten_loops="always"))
    plan = job.plan(judge_by_launch(leaves_for(function, (4,), n=1, m=1))).variant.plan
    granted = job.plan(lambda kind, condition: True).variant.plan
    race_warnings(function)
    reaches_of_tiles(job.canonical.indices, 1)
    deal_for(job.canonical.indices, eager=False)
    assert Plan.from_json(json.loads(json.dumps(to_json(plan)))) == plan
    return len(granted.describe_guard()) + len(json.dumps(to_json(job.contract())))


def calls_to_plan(function):
    with cProfile.Profile() as profile:
        assert plan_everything(function) < 10**6
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("shape", SHAPES)
def test_twice_the_lines_take_about_twice_the_work(shape):
    short, long = (calls_to_plan(function_with(shape, lines)) for lines in (20, 40))
    assert long < 2.5 * short


@pytest.mark.parametrize("lines", [20, 1100])
def test_a_long_chain_does_not_run_out_of_stack(lines):
    body = "let mut a = n;" + "a = a - m;" * lines + "for t in 0..a { T::store(y.add_offsets(t), a); }"
    y = np.zeros(4, np.int32)
    kernel(source("y: *i32, n: i32, m: i32", body))[1](y, 2 * lines + 3, 2)
    assert_array_equal(y, [3, 3, 3, 0])


def test_loops_in_the_conditions_of_loops_are_not_written_out_twice_each():
    condition = "p > 0"
    for _ in range(14):
        condition = f"{{ let mut k = 0; while k < 1 + ({condition}) as i32 {{ k += 1 + k; }} k > 1 }}"
    function = function_of(source(PARAMETERS, f"{START} T::store(y.add_offsets(p), ({condition}) as i32);"))
    (planned,) = Job(function, Options(eager=True)).plan(lambda kind, condition: True).variant.functions
    assert len(list(planned.walk())) < 3 * len(list(function.walk()))


def test_a_combining_function_does_not_differ_among_programs_because_its_tile_does():
    body = "T::store(y + p, T::argmax(T::load(x + (p * 256 + lane)), 0, true));"
    largest, x = kernel(source("x: *i32, y: *i32", START + body)), np.eye(256, dtype=np.int32)[5:13].copy()
    largest[8](x, y := np.zeros(8, np.int32))
    assert_array_equal(y, range(5, 13))
    assert "merge_programs" in fired(largest)
