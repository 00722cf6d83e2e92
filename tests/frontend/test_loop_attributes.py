import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import teenyc
from teenyc.driver import Job
from teenyc.frontend.module import parse_module
from teenyc.ir.opcodes import Opcode
from teenyc.ir.processors import PROCESSORS
from teenyc.ir.text import print_function
from teenyc.passes.shared.facts import judge_by_launch
from tests.backend.triton.harness import phases
from tests.frontend.helpers import in_kernel, lower, map_scalars, ops_of
from tests.ir.samples import parsed
from tests.passes.harness import count_ops, function_of, integers, leaves_for, plan_for, remarks, source


def test_an_unrolled_index_is_a_constant(launch):
    body = """let (at, weights) = (T::arange(0, 16), [1.0, 10.0, 100.0, 1000.0]);
    let (tile, mut total) = (T::load(x + at), T::zeros::<f32>(&[4]));
    #[cfg_attr(teenyc, unroll)]
    for i in (0..4).rev() { total += tile[4 * i..4 * i + 4] * weights[i as usize]; }
    T::store(y + T::arange(0, 4), total);"""
    text = source("x: *f32, y: *f32", body)
    assert not ops_of(lower(text), Opcode.FOR)
    launch(teenyc.loads(text).k, 1, x := integers(4, 4), y := np.zeros(4, np.float32))
    assert_array_equal(y, np.array([1, 10, 100, 1000]) @ x)


def test_an_unrolled_while_may_change_a_shape(launch):
    body = """let (mut tile, mut half) = (T::load(x + T::arange(0, 32)), 16);
    #[unroll]
    while half >= 2 { tile = tile[..half] + tile[half..]; half /= 2; }
    T::store(y + T::arange(0, 2), tile);"""
    launch(
        teenyc.loads(source("x: *f32, y: *f32", body)).k,
        1,
        x := integers(16, 2),
        y := np.zeros(2, np.float32),
    )
    assert_array_equal(y, x.sum(0))


@pytest.mark.parametrize("attribute", ["unroll", "unroll(3)", "stages(2)", "warp_specialize"])
def test_jumps_leave_a_marked_loop(launch, attribute):
    body = f"""let mut total = 0;
    #[{attribute}]
    'outer: for i in (1..=9).step_by(2) {{
        if i == x {{ continue; }}
        #[{attribute}]
        for j in 0..3 {{
            if i + j == x + 5 {{ break 'outer; }}
            if j > x {{ return -total; }}
            total = 3 * total + i + j;
        }}
    }}
    total"""

    def expected(x, total=0):
        for i, j in ((i, j) for i in range(1, 10, 2) if i != x for j in range(3)):
            if i + j == x + 5:
                break
            if j > x:
                return -total
            total = 3 * total + i + j
        return total

    assert map_scalars(launch, body, range(9)) == [*map(expected, range(9))]


LOOPS = {
    "for i in x..end { total = total * 3 + i; }": range,
    "for i in (x as i64..end as i64).step_by(2).rev() { total = total * 3 + i as i32; }": lambda a, b: range(
        a, b, 2
    )[::-1],
    "while i < end { total = total * 3 + i; i += 1; }": range,
    "loop { if i >= end { break; } total = total * 3 + i; i += 1; }": range,
}


@pytest.mark.parametrize("loop", LOOPS, ids=range(len(LOOPS)))
def test_a_count_need_not_divide_the_turns(launch, loop):
    body = f"let (mut total, mut i, end) = (0, x, 6); #[unroll(COUNT)] {loop} total"
    starts = [*range(-4, 9), 2**31 - 1]
    expected = [sum(i * 3**power for power, i in enumerate(LOOPS[loop](x, 6)[::-1])) for x in starts]
    assert map_scalars(launch, body, starts, items="const COUNT: usize = 4;") == expected


def summing(attributes, loop="for i in 0..n"):
    body = f"""let at = T::program_id(Axis::X) * 512 + T::arange(0, 512);
    let (mut total, mut i) = (T::zeros::<f32>(&[512]), 0);
    {attributes}
    {loop} {{ total += T::load(x + i * 65536 + at); {"i += 1;" * loop.startswith("while")} }}
    T::store(y + at, total);"""
    return source("x: *f32, y: *f32, n: i32", body)


@pytest.mark.parametrize("loop", ["for i in 0..n", "while i < n", "for i in (0..n).step_by(1)"])
def test_attributes_reach_the_plan(loop):
    planned = plan_for(summing("#[unroll(4)] #[stages(3)]", loop), (128,), n=1000)
    whole, rest = ops_of(planned.variant.functions[0], Opcode.FOR)
    assert [sum(op.code is Opcode.LOAD for op in each.walk()) for each in (whole, rest)] == [4, 1]
    assert whole.attrs["stages"] == 3


def test_ir_text_keeps_them():
    text = print_function(function_of(summing("#[unroll(4)] #[warp_specialize]", "while i < n")))
    assert ops_of(*parsed(text), Opcode.WHILE)[0].attrs == {"unroll": 4, "warp_specialize": True}


def test_a_cpu_keeps_its_schedule_and_says_so():
    function = function_of(summing("#[stages(3)]"))
    judge = judge_by_launch(leaves_for(function, (128,), n=1000))
    planned = Job(function, processor=next(iter(PROCESSORS.values()))).plan(judge)
    assert "schedule_formulas" in planned.variant.plan.passes
    assert "`#[stages]` does nothing" in remarks(planned)


def test_a_nest_of_counts_does_not_grow_without_limit():
    nest = "#[unroll(64)] for i in 0..n { #[unroll(64)] for j in 0..n { T::atomic_add(out + i, j); } }"
    planned = plan_for(in_kernel(nest), (1,), n=100)
    assert count_ops(planned, "atomic") < 200 and "more than 4096 ops" in remarks(planned)


@pytest.mark.parametrize("arch", [80, 90])
def test_stages_pipeline_the_loads_of_a_loop_with_no_dot(arch):
    assert re.search(
        r"local_alloc.*memdesc<3x512xf32", phases(summing("#[stages(4)]"), arch=arch, n=9)["ttgir"]
    )


def test_ptxas_unrolls_no_further():
    sass = phases(summing("#[unroll(2)]"), with_sass=True, warps=4, n=9)["sass"]
    assert sass.count("LDG") == 3


@pytest.mark.parametrize("attribute", ["#[stages(3)]", "#[unroll(2)] #[stages(3)]"])
def test_a_pipeline_does_not_pass_a_store(launch, attribute):
    body = f"""let at = T::arange(0, 256);
    {attribute}
    for i in 0..n {{ T::store(x + (i + 1) * 256 + at, T::load(x + i * 256 + (255 - at)) + 1.0); }}"""
    x = integers(8, 256)
    expected = [x[0, :: (-1) ** row] + row for row in range(8)]
    launch(teenyc.loads(source("x: *f32, n: i32", body)).k, 1, x, 7)
    assert_array_equal(x, expected)


@pytest.mark.parametrize(
    "loops",
    [
        "#[unroll] for i in 0..8",
        "#[unroll(3)] for i in 0..8",
        "for _ in 0..n { #[unroll] for i in 0..4",
        "#[unroll] for _ in 0..2 { for i in 0..2 * n",
    ],
)
def test_a_half_sum_is_still_rounded_once(launch, loops):
    """Alone, each 1 that is added to 2048 would be rounded away."""
    nest = f"{loops} {{ total += T::load(x + 1); }}" + "}" * loops.count("{")
    body = f"let mut total = T::load(x); {nest} T::store(x, total);"
    launch(teenyc.loads(source("x: *f16, n: i32", body)).k, 1, x := np.array([2048, 1], np.float16), 2)
    assert x[0] == 2056


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("#[unroll] for i in 0..n { T::store(out + i, i); }", "bounds are not known"),
        ("let mut i = 0; #[unroll] while i < n { i += 1; } T::store(out, i);", "condition is not known"),
        ("#[unroll] loop { break; }", "has no bounds"),
        ("#[stages(2)] T::store(out, n);", "`#[stages]` does nothing here"),
        ("#[warp_specialise] for _ in 0..n {}", "did you mean `warp_specialize`?"),
    ],
)
def test_an_attribute_that_does_nothing_gets_a_warning(body, message):
    module = parse_module(in_kernel(body))
    (said,) = module.instance_warnings(module.instantiate("k", {}))
    assert message in f"{said.message} {said.help}"


SPILLING = source(
    "x: *f32, y: *f32", "let at = T::arange(0, 8192); T::store(y + at, T::cumsum(T::load(x + at), 0));"
).replace("#[kernel]", "#[kernel] #[launch(max_registers = 32, num_warps = 4)]")


def test_a_kernel_with_few_registers_is_right(launch):
    launch(teenyc.loads(SPILLING).k, 1, x := integers(8192), y := np.zeros(8192, np.float32))
    assert_array_equal(y, x.cumsum())


def test_max_registers_limits_a_package_s_code(tmp_path):
    from tests.tools.command import succeed

    (tmp_path / "k.rs").write_text(SPILLING)
    succeed("compile", tmp_path / "k.rs", "--arch", "sm_90", "-o", tmp_path / "out")
    used = re.findall(
        r'"registers": (\d+)', "".join(each.read_text() for each in (tmp_path / "out").rglob("*.json"))
    )
    assert set(used) == {"32", "0"}  # Those of the PTX are unknown.
