"""What Triton or ptxas would get wrong without a word. Each has its cause checked here, and its values on a GPU."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from teenyc.backend.triton.mend_ptx import without_ors_of_flags
from teenyc.driver import Options
from tests.backend.triton.harness import on_triton, phases, sass_of
from tests.devices import launch_on_gpu
from tests.edges import FP8
from tests.passes.harness import OWN_TILES, integers, kernel, source


def rows_of_length(lengths):
    body = f"""let r = T::arange(0, 16);
    let columns = T::expand_dims(T::arange(0, 64), 0);
    let lengths = T::expand_dims({lengths}, 1);
    T::store(y.add_offsets(T::expand_dims(r, 1) * 64 + columns), 1, Some(columns < lengths));"""
    return source("y: *u8, n: i32", body)


ROW = np.arange(16)
BROKEN_RUNS = {
    "r * 2 + r + 2": 3 * ROW + 2,
    "r + r": 2 * ROW,
    "64 - r": 64 - ROW,
    "((r as u32) % 8 % 4) as i32": ROW % 4,
    "if n > 0 { T::store(y.add_offsets(0), 0); r } else { r * 16 }": ROW,
    "{ let mut v = r * 16; for _ in 0..n { v = r; } v }": ROW,
}


@pytest.mark.parametrize("lengths", BROKEN_RUNS)
def test_a_mask_that_cuts_vectors_is_not_taken_to_fit_them(launch, lengths):
    launch(kernel(rows_of_length(lengths), eager=False), 1, y := np.zeros((16, 64), np.uint8), 2)
    assert_array_equal(y, np.arange(64) < BROKEN_RUNS[lengths][:, None])


@pytest.mark.parametrize(("lengths", "store"), [*((each, "b8") for each in BROKEN_RUNS), ("r * 4", "b32")])
def test_a_store_is_as_wide_as_its_mask_allows(lengths, store):
    assert set(re.findall(r"st\.global\.(\S+)", phases(rows_of_length(lengths), n=2)["ptx"])) == {store}


@pytest.mark.parametrize(
    "body",
    [
        "T::store(y.add_offsets(i / 8 * n + i % 8), 1.0);",
        "T::store(y.add_offsets(i / n * 2 * n + i % n), 1.0);",
        "let mut p = y.add_offsets(i); for _ in 0..n { T::store(p, 1.0); p = p.add_offsets(1024); }",
    ],
)
def test_runs_that_survive_still_move_as_vectors(body):
    assert (
        "st.global.v4" in phases(source("y: *f32, n: i32", "let i = T::arange(0, 1024);" + body), n=16)["ptx"]
    )


@pytest.mark.parametrize(
    "work",
    [
        "total += 1;",
        "total = total * 31 + T::load(y.add_offsets(1));",
        "if i > 0 { total = total * 7 % 1001 + i; }",
    ],
)
def test_a_loop_whose_counter_may_wrap_is_not_unrolled(work):
    body = f"let mut total = 1; let mut i = a; while i < b {{ {work} i += 1500000000; }}"
    body += "T::store(y.add_offsets(0), total);"
    sass = sass_of(source("y: *i32, a: i32, b: i32", body), a=0, b=1900000000)
    assert sass.count(f"{1500000000:#x}") == 1
    assert f"{3000000000:#x}" not in sass


def test_masked_lanes_with_one_address_keep_their_own_fills(launch):
    body = """let i = T::arange(0, 1024);
    let v = T::load(x.add_offsets(i / 8), Some(i / 8 < n), Some(i.cast::<f32>()));
    T::store(y.add_offsets(i), v * v);"""
    x, y, lanes = np.arange(128, dtype=np.float32), np.zeros(1024, np.float32), np.arange(1024)
    launch(kernel(source("x: *f32, y: *f32, n: i32", body), eager=False), 1, x, y, 5)
    assert_array_equal(y, np.where(lanes < 40, lanes // 8, lanes) ** 2)


def test_a_mask_made_from_such_fills_is_not_taken_to_be_uniform():
    body = """let i = T::arange(0, 1024);
    let same = T::zeros::<i32>(&[1024]) + n;
    let v = T::load(x.add_offsets(same), Some(same < 3), Some(i));
    T::store(y.add_offsets(i), 1, Some(v < 5));"""
    ptx = phases(source("x: *i32, y: *i32, n: i32", body), n=5)["ptx"]
    assert set(re.findall(r"st\.global\.(\S+)", ptx)) == {"b32"}


IDLE_LOOPS = {
    "a remainder in the loop": "for _ in 0..n { total = total * 3 + 9 % n; }",
    "an unsigned one": "for _ in 0..n { total = total * 3 + (9 % n as u32) as i32; }",
    "one of a tile": "for _ in 0..n { total = total * 3 + T::sum(T::arange(0, 4) % n); }",
    "one in a `while`": "let mut i = 0; while i * i < n { total = total * 3 + 9 % n; i += 1; }",
    "one by the program's id": "let id = T::program_id(Axis::X); for _ in 0..id { total = total * 3 + 9 % id; }",
    "a quotient before it": "T::store(y.add_offsets(1), 9 / n); for _ in 0..n as u32 { total = total * 3 + n; }",
}


def idle_loop(name):
    return source(
        "y: *i32, n: i32", f"let mut total = 7; {IDLE_LOOPS[name]} T::store(y.add_offsets(0), total);"
    )


@pytest.mark.parametrize("name", IDLE_LOOPS)
def test_no_divisor_tells_llvm_that_a_loop_runs(name):
    before_any_test, _ = phases(idle_loop(name), n=0)["llir"].split("  br i1 ", 1)
    for divisor in re.findall(r"= [su](?:div|rem) \w+ [^,]+, (%\w+)", before_any_test):
        magnitude = re.search(rf"{divisor} = .*@llvm\.abs\.i32\(i32 (%\w+)", before_any_test)
        assert f"{magnitude[1] if magnitude else divisor} = select" in before_any_test


@pytest.mark.parametrize("name", [*IDLE_LOOPS][:-1])
def test_a_loop_that_would_divide_by_zero_may_not_run(launch, name):
    launch(kernel(idle_loop(name), eager=False), 1, y := np.zeros(2, np.int32), 0)
    assert y[0] == 7


@pytest.mark.gpu
def test_a_division_by_zero_changes_nothing_but_its_result():
    launch_on_gpu(kernel(idle_loop("a quotient before it"), eager=False), 1, y := np.zeros(2, np.int32), 0)
    assert y[0] == 7


@pytest.mark.parametrize(("dtype", "fill"), [(np.int8, -2), (np.uint8, 200), (np.int16, -300), (np.int8, 5)])
def test_each_masked_byte_gets_its_fill(launch, dtype, fill):
    name = f"{np.dtype(dtype).kind}{8 * np.dtype(dtype).itemsize}"
    body = f"let i = T::arange(0, 2048); T::store(y + i, T::load(x + i, Some(i < n), Some({fill})));"
    x, y = integers(2048, dtype=dtype), np.zeros(2048, dtype)
    launch(kernel(source(f"x: *{name}, y: *{name}, n: i32", body), eager=False), 1, x, y, 1008)
    assert_array_equal(y, np.where(np.arange(2048) < 1008, x, fill))


def test_a_negative_fill_is_not_packed_into_words():
    body = "let i = T::arange(0, 2048); T::store(y + i, T::load(x + i, Some(i < n), Some(-2)));"
    ptx = phases(source("x: *i8, y: *i8, n: i32", body), n=1008)["ptx"]
    assert set(re.findall(r"mov\.u32 %r\d+, (\S+);\s+(?:mov.*\s+)*@%p\d+ ld\.global", ptx)) == {"0x0"}


SUM_IN_A_BRANCH = source(
    "x: *i32, y: *i32, n: i32",
    """let rows = T::arange(0, 4);
    let mut total = T::zeros::<i32>(&[4]);
    for step in 0..n {
        let tile = T::load(x + step * 512 + T::expand_dims(rows, 1) * 128 + T::arange(0, 128));
        if step % 3 != 1 { total = T::maximum(-total, T::sum(tile, Some(1))); T::debug_barrier(); }
    }
    T::store(y + rows, total);""",
)


def test_a_sum_in_a_branch_has_all_its_lanes(launch):
    x, y = integers(3, 4, 128, dtype=np.int32), np.zeros(4, np.int32)
    launch(kernel(SUM_IN_A_BRANCH, eager=False), 1, x, y, 3)
    assert_array_equal(y, np.maximum(-np.maximum(0, x[0].sum(1)), x[2].sum(1)))


def test_ptxas_gets_no_redux_that_it_could_predicate():
    assert "REDUX" in sass_of(SUM_IN_A_BRANCH, without=["conditional_redux"], n=3)
    assert "REDUX" not in sass_of(SUM_IN_A_BRANCH, n=3)


@on_triton(8)
def test_ptxas_gets_no_packed_additions():
    body = """let at = T::reshape(T::arange(0, 256), &[1, 32, 8]);
    let is_odd = T::reshape(T::arange(0, 32) & 1, &[1, 32, 1]) != 0;
    T::store(y + at, T::where_(is_odd, (at * 9 + 1) % 1000, at), Some(at % 2 == 0));"""
    assert "VIADD.16x2" in sass_of(source("y: *i32", body), warps=1, without=["packed_additions"])
    assert "VIADD.16x2" not in sass_of(source("y: *i32", body), warps=1)


ONE_WARP = "#[launch(num_warps = 1)]\n"
FIRST_ROW_THAT_IS_NOT_POSITIVE = ONE_WARP + source(
    "x: *f64, y: *i32, n: i32",
    """let table = T::program_id(Axis::X);
    let mut i = 0;
    while (T::sum(T::load(x + (table * 4 + i) * 64 + T::arange(0, 64))) > 0.0) & (i < n) { i += 1; }
    T::store(y + table, i);""",
)


def test_merged_searches_end_when_the_last_one_does(launch):
    x, y = integers(32, 4, 64, dtype=np.float64), np.zeros(32, np.int32)
    launch(kernel(FIRST_ROW_THAT_IS_NOT_POSITIVE), 32, x, y, 3)
    assert_array_equal(y, (x.sum(2)[:, :3] > 0).cumprod(1).sum(1))


@on_triton(6)
@pytest.mark.parametrize(("without", "is_wrong"), [([], False), (["ors_of_flags"], True)])
def test_ptxas_drops_no_negations_from_an_or_of_flags(without, is_wrong):
    sass = sass_of(FIRST_ROW_THAT_IS_NOT_POSITIVE, warps=1, options=Options(eager=True), without=without, n=3)
    # That truth table is `a | !b | !c`, and the kernel negates nothing.
    assert bool(re.search(r"PLOP3.*0xf7", sass)) == is_wrong


def test_only_what_is_always_a_flag_is_taken_for_one():
    flags = (
        "selp.b32 %r1, 1, 0, %p1; selp.b32 %r2, 0, -1, %p2; selp.b32 %r3, 2, 0, %p3; selp.b32 %r4, 1, 0, %p4;"
    )
    ors = "or.b32 %r5, %r1, %r2; or.b32 %r6, %r5, %r1; or.b32 %r7, %r1, %r3; or.b32 %r8, %r1, %r4;"
    mended = without_ors_of_flags(f"{flags} {ors} ld.global.v2.b32 {{%r4, %r9}}, [%rd1];")
    assert re.findall(r"max\.u32 (%r\d)", mended) == ["%r5", "%r6"]


ONE_BUFFER_FOR_TWO_PRODUCTS = source(
    "a: *f16, b: *f16, c: *f16, y: *f32",
    """let tall = T::expand_dims(T::arange(0, 64), 1) * 32 + T::arange(0, 32);
    let wide = T::expand_dims(T::arange(0, 32), 1) * 128 + T::arange(0, 128);
    let taller = T::expand_dims(T::arange(0, 128), 1) * 32 + T::arange(0, 32);
    let scores = T::dot::<f16, f32>(T::load(a + tall), T::load(b + wide), None, InputPrecision::IEEE);
    T::store(y + tall, T::dot::<f16, f32>(scores as f16, T::load(c + taller), None, InputPrecision::IEEE));""",
)


def test_two_products_can_read_one_buffer_in_turn(launch):
    a, b, c = (integers(*shape, dtype=np.float16) for shape in [(64, 32), (32, 128), (128, 32)])
    launch(kernel(ONE_BUFFER_FOR_TWO_PRODUCTS, eager=False), 1, a, b, c, y := np.zeros((64, 32), np.float32))
    assert_array_equal(y, a.astype(float) @ b.astype(float) @ c.astype(float))


@on_triton(6, 7)
@pytest.mark.parametrize(("without", "is_shared"), [([], False), (["descriptor_sums"], True)])
def test_no_wide_address_is_added_to_for_two_groups_of_products(without, is_shared):
    ptx = phases(ONE_BUFFER_FOR_TWO_PRODUCTS, without=without)["ptx"]
    sums = re.findall(r"(?:or|add)\.[bs]64\s+%rd\d+, (%rd\d+), (-?\d{15,});", ptx)
    swizzles = {(address, int(constant) >> 32) for address, constant in sums}
    assert (len(swizzles) > len(dict(swizzles))) == is_shared


QUERIES_IN_REGISTERS = source(
    "q: *u8, k: *f16, v: *f16, y: *f32, n: i32",
    """let tall = T::arange(0, 64)[(.., None)] * 32 + T::arange(0, 32);
    let square = T::arange(0, 32)[(.., None)] * 32 + T::arange(0, 32);
    let qs = T::make_tensor_descriptor(q, &[64, 32], &[32, 1], &[64, 32]);
    let queries = T::load_tensor_descriptor(qs, &[0, 0]).cast::<f16>();
    let mut best = T::zeros::<f32>(&[64, 32]);
    for i in 0..n {
        let scores = T::dot(queries, T::load(k + i * 1024 + square));
        let weights = scores - T::max(scores, Some(1), true);
        best = T::maximum(best, T::dot(weights.cast::<f16>(), T::load(v + i * 1024 + square)));
    }
    T::store(y + tall, best);""",
)


def test_an_operand_in_registers_outlasts_the_turns_of_its_loop(launch):
    q, (k, v) = abs(integers(64, 32)).astype(np.uint8), integers(2, 3, 32, 32, dtype=np.float16)
    launch(kernel(QUERIES_IN_REGISTERS, eager=False), 1, q, k, v, y := np.zeros((64, 32), np.float32), 3)
    scores = q @ k.astype(float)
    assert_array_equal(y, np.maximum((scores - scores.max(2, keepdims=True)) @ v, 0).max(0))


@pytest.mark.parametrize(("without", "touches"), [([], 2), (["invariant_operands"], 0)])
def test_a_loop_writes_each_operand_that_it_keeps_in_registers(without, touches):
    assert (
        len(re.findall(r"xor\.b32 (%r\d+), \1, zero", phases(QUERIES_IN_REGISTERS, without=without)["ptx"]))
        == touches
    )


SPREAD_FP8 = source(
    "x: *f32, y: *f8e4m3",
    """let narrow = T::load(x + T::arange(0, 1024)).cast::<f8e4m3>();
    T::store(y + T::arange(0, 2048), T::interleave(narrow, T::zeros_like(narrow)));""",
)


def test_fp8_can_be_spread_out_as_it_is_cast(launch):
    x, y = integers(1024), np.ones(2048, FP8["f8e4m3"])
    launch(kernel(SPREAD_FP8, eager=False, disabled=OWN_TILES), 1, x, y)
    assert_array_equal(y.astype(float).reshape(-1, 2).T, [x, 0 * x])


@on_triton(6)
@pytest.mark.parametrize(("without", "reads_the_stack_pointer"), [([], False), (["fp8_pairs"], True)])
def test_a_pair_of_fp8_is_read_after_its_cast(without, reads_the_stack_pointer):
    """ptxas puts R1 for a value that nothing has made."""
    assert bool(re.search(r", R1\b", sass_of(SPREAD_FP8, without=without))) == reads_the_stack_pointer


def test_a_short_product_of_fp8_keeps_the_tensor_cores():
    text = source(
        "a: *f8e4m3, y: *f32",
        """let at = T::arange(0, 16)[(.., None)] * 16 + T::arange(0, 16);
        T::store(y + at, T::dot(T::load(a + at), T::load(a + 256 + at)));""",
    )
    assert "mma.sync" in phases(text)["ptx"]


def batch_of_columns(dtype, total):
    return ONE_WARP + source(
        f"a: *{dtype}, b: *{dtype}, y: *{total}",
        f"""let a = T::load(a + T::reshape(T::arange(0, 2048), &[4, 16, 32]));
        let b = T::load(b + T::reshape(T::arange(0, 128), &[4, 32, 1]));
        let at = T::reshape(T::arange(0, 64), &[4, 16, 1]);
        T::store(y + at, T::dot::<{dtype}, {total}>(a, b, Some(T::load(y + at)), InputPrecision::IEEE));""",
    )


@pytest.mark.parametrize(
    ("names", "dtype", "total"),
    [("f16 f32", np.float16, np.float32), ("i8 i32", np.int8, np.int32), ("f64 f64", np.float64, np.float64)],
)
def test_each_product_in_a_batch_keeps_its_one_column(launch, names, dtype, total):
    a, b, y = (
        integers(4, 16, 32, dtype=dtype),
        integers(4, 32, 1, dtype=dtype),
        integers(4, 16, 1, dtype=total),
    )
    expected = y + a.astype(float) @ b.astype(float)
    launch(kernel(batch_of_columns(*names.split()), eager=False), 1, a, b, y)
    assert_array_equal(y, expected)


@pytest.mark.parametrize(("without", "columns"), [([], "2"), (["double_columns"], "1")])
def test_the_tensor_cores_get_no_batch_of_single_columns(without, columns):
    ttgir = phases(batch_of_columns("f16", "f32"), warps=1, without=without)["ttgir"]
    assert re.findall(r"tt\.dot .*-> tensor<4x16x(\d+)xf32, #mma", ttgir) == [columns]
