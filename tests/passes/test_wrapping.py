"""Whole launches whose scalars wrap or divide by zero: every plan does what the kernel as written does."""

import random
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import teenyc
from teenyc.driver import Job
from teenyc.executor.buffers import Buffer
from teenyc.executor.run import run
from teenyc.ir.dtypes import DType
from teenyc.passes.shared.facts import assume_nothing
from tests.ir.analysis.integer_programs import wrapped
from tests.passes.harness import OWN_TILES, fired, function_of, ir_of, kernel, source

PARAMETERS = "x: *i32, y: *i32, a: i32, b: i32, w: i64"
SIZE = 2048
START = "let p = T::program_id(Axis::X); let lane = T::arange(0, 128);"
# Each `{}` is an i32 that the host can work out. A descriptor's last element is loaded, so that the kernel as
# written faults wherever the contract is right to refuse.
VIEW = """let n = {}; let view = T::make_tensor_descriptor(x, &[n], &[1], &[128]);
    T::store(y + (p * 128 + lane), T::load_tensor_descriptor(view, &[(n.max(1) - 1) / 4 * 4]));"""
BODIES = [
    "T::store(y + (p * 128 + lane), ({} + lane) / 7 + ({} + lane) % 5);",
    """for r in 0..9 { let q = y + (p * 512 + r * 8 + lane); let m = Some(lane < {});
    T::store(q, T::load(q, m) * 3 + r, m); }""",
    "for r in 0..9 { let q = y + (p * 512 + r * ({} % 40) + lane); T::store(q, T::load(q) * 3 + r); }",
    """let n = {}; for t in 0..n % 4 { let i = t * 128 + lane;
    T::store(y + (p * 512 + i), T::load(x + i), Some(i < {})); }""",
    """let s = {}; let mut v = 0;
    for t in s..s + 3 { v += T::sum(T::load(x + ((t - s) * 128 + lane)) * t); } T::store(y + p, v);""",
    "let mut i = {}; let n = i + 20; let mut k = 0; while i < n && k < 9 { i += 7; k += 1; } T::store(y + p, i);",
    """let n = {}.max(i32::MIN + 20); let mut i = n - 20;
    while i < n - 7 { T::atomic_add(y + p, i); i += 7; } T::store(y + (p + 9), i);""",
    """let mut i = {}; let (c, n) = ({}, i + 30); let mut k = 0;
    loop { if k >= 9 || i * 3 + c > n * 3 + c { break; } i += 7; k += 1; } T::store(y + p, i);""",
    """let mut i = {} as u32; let n = i + {} as u32 % 32; let mut k = 0u32;
    while i + 4 <= n && k < 9 { i += 4; k += 1; } T::store(y + p, i as i32);""",
    """let s = {} as usize; let mut v = 0;
    for t in (s..s + 300).step_by(128) { v += T::sum(T::load(x + (t - s) as i32 + lane)); } T::store(y + p, v);""",
    """let (mut at, mut q, mut v) = ({} + lane, x + lane, 0); let step = {};
    for _ in 0..5 { v += T::sum(T::load(q) ^ at); at -= step; q = q + (step & 63); } T::store(y + p, v);""",
    """let s = {}; for t in s..s + 3 { let i = t as i64 * 128 + lane as i64;
    T::store(y + p * 512 + (i - s as i64 * 128), (i >> 7) as i32, Some(i < {} as i64 * 128)); }""",
    "let s = {}; for i in (s..s + 30).step_by(8) { T::atomic_add(y + (i & 63), 1); }",
    "for i in 0..{} % 3 { for j in 0..{} % 4 + 1 { T::atomic_add(y + (i * 8 + j), 1); } }",
    "if p / ({} % 3 + 1) == 0 { T::store(y + (p * 128 + lane), T::load(x + lane * ({} % 3))); }",
    "T::store(y + (p * 256 + lane), 1); T::store(y + (p * 256 + lane + {} % 129), 2);",
    "if b != 0 { " + VIEW + " }",
    "if {} < 3 { return; } " + VIEW,
    "if p >= {} { return; } " + VIEW,
    "for _ in 0..{} % 2 { " + VIEW + " }",
    "if T::load(x + (a & 1)) > 0 { " + VIEW + " }",
]
FORMS = ["({} + {})", "({} - {})", "({} * {})"] * 2 + ["({} / {})", "({} % {})", "{}.min({})", "{}.max({})"]


def random_scalar(rng, depth, wide=False):
    if depth == 0:
        names = (
            ["w", "(a as i64)", "(T::num_programs(Axis::X) as i64 * 6364136223846793005)"]
            if wide
            else ["a", "b"]
        )
        return rng.choice(names)
    kind = rng.random()
    if kind < 0.2 and not wide:
        return f"(({random_scalar(rng, depth - 1, True)}{rng.choice(['', ' % 1000'])}) as i32)"
    if kind < 0.3:
        form = rng.choice(
            ["(-{})", "{}.abs()", "({} << 1)", "({} >> 1)", "({} as u8 as T)", "({} as u32 as T)"]
        )
        return form.replace("T", "i64" if wide else "i32").format(random_scalar(rng, depth - 1, wide))
    return rng.choice(FORMS).format(*(random_scalar(rng, rng.randrange(depth), wide) for _ in range(2)))


def near_a_wrap(rng, bits):
    centre = rng.choice([0, 0, 2 ** (bits - 1), 2 ** (bits - 1), 2 ** (bits // 2)])
    return wrapped(centre + rng.choice([0, 0, 1, -1, 2, 3, -4, 8, 50, -50]), bits)


def as_written(function, x, scalars):
    y = np.arange(SIZE, dtype=np.int32)
    buffers = [Buffer(name, array.ctypes.data, DType.I32, 0, SIZE) for name, array in (("x", x), ("y", y))]
    try:
        run(function, (3, 1, 1), [*buffers, *scalars])
    except teenyc.KernelFault:
        return None
    return y


def check_kernel(seed, counts):
    rng, body = random.Random(seed), BODIES[seed % len(BODIES)]
    while "{}" in body:
        body = body.replace("{}", random_scalar(rng, 2), 1)
    text, x = source(PARAMETERS, START + body), np.arange(SIZE, dtype=np.int32) % 11
    function, optimised = function_of(text), kernel(text, flatten_loops="always")
    for _ in range(10):
        scalars = near_a_wrap(rng, 32), near_a_wrap(rng, 32), near_a_wrap(rng, 64)
        if (expected := as_written(function, x, scalars)) is not None:
            optimised[3](x, y := np.arange(SIZE, dtype=np.int32), *scalars)
            assert_array_equal(y, expected, f"{text}{scalars}")
            counts.update(["launches", *fired(optimised)])


def test_scalars_near_the_wrap_points():
    counts = Counter()
    for seed in range(3 * len(BODIES)):
        check_kernel(seed, counts)
    wanted = {
        "split_loops",
        "resize_strips",
        "lift_breaks",
        "count_loops",
        "unsigned_division",
        "flatten_loops",
        "choose_tma",
    }
    assert counts["launches"] > 300
    assert wanted <= counts.keys()


@pytest.mark.parametrize("optimize", [True, False])
def test_an_i64_that_wraps_is_not_taken_to_be_positive(launch, optimize):
    body = """let h = (T::num_programs(Axis::X) as i64 * 6364136223846793005 % 1000) as i32;
    T::store(y + (p * 128 + lane), (h + lane) / 7);"""
    launch(kernel(source("y: *i32", START + body), optimize=optimize), 2, y := np.zeros((2, 128), np.int32))
    assert_array_equal(y[1], np.trunc((np.arange(128) - 606) / 7))


def test_rows_overlap_under_a_mask_whose_bound_wraps(launch):
    body = """for r in 0..64 { let q = y + (r * 8 + lane); let m = Some(lane < a + b);
    T::store(q, T::load(q, m) * 3 + r, m); }"""
    y, expected = np.arange(999, dtype=np.int32), np.arange(999, dtype=np.int32)
    for r in range(64):
        expected[8 * r : 8 * r + 100] = expected[8 * r : 8 * r + 100] * 3 + r
    launch(kernel(source("y: *i32, a: i32, b: i32", START + body)), 1, y, 50 - 2**31, 50 - 2**31)
    assert_array_equal(y, expected)


@pytest.mark.parametrize(("bound", "a", "b"), [("(a / b).max(2)", 5, 0), ("a % b + 2", -(2**31), -1)])
def test_flattening_does_not_divide_ahead_of_a_loop_that_never_runs(bound, a, b):
    body = f"for i in 0..n {{ for j in 0..({bound}).min(9) {{ T::atomic_add(y + i, j); }} }}"
    nest, y = (
        kernel(source("y: *i32, n: i32, a: i32, b: i32", body), flatten_loops="always"),
        np.zeros(1, np.int32),
    )
    nest[1](y, 0, a, b)
    nest[1](y, 1, 2, 1)
    assert y[0] == 1


def test_two_offsets_that_wrap_apart_are_not_regrouped():
    body = """for t in 0..4 {
        let live = Some(t * 128 + lane < 256);
        T::store(y + (t * 128 + lane), T::load((x + (a - t * 128)) + (b - lane) + w, live), live);
    }"""
    reverse = kernel(source(PARAMETERS, START + body), disabled=OWN_TILES)
    x, y = np.arange(256, dtype=np.int32), np.zeros(256, np.int32)
    for b, is_resized in ((0, True), (130 - 2**31, False)):
        reverse[1](x, y, 0, b, 255 - b)
        assert_array_equal(y, x[::-1])
        assert ("resize_strips" in fired(reverse)) == is_resized


LOAD = """let view = T::make_tensor_descriptor(x, &[n / g], &[1], &[16]);
T::store(y + T::arange(0, 16), T::load_tensor_descriptor(view, &[0]));"""
# Ways to make the descriptor only if `g` is positive. `flag` holds `g` too.
KNOWN_TO_THE_HOST = {
    "if": f"if g > 0 {{ {LOAD} }}",
    "else": f"if g <= 0 {{ T::store(y, 0.0); }} else {{ {LOAD} }}",
    "nested": f"if g > 0 {{ if n / g > 1 {{ {LOAD} }} }}",
    "and": f"if g != 0 && n / g > 1 {{ {LOAD} }}",
    "for": f"for _ in 0..g {{ {LOAD} }}",
    "step_by": f"if g > 0 {{ for _ in (0..3).step_by(g as usize) {{ {LOAD} }} }}",
    "while": f"let mut i = g; while i > 0 {{ {LOAD} i /= 2; }}",
    "return": f"if g == 0 {{ return; }} {LOAD}",
    "inner return": f"if n > 0 {{ if g == 0 {{ return; }} T::store(y, 0.0); }} {LOAD}",
    "first programs": f"if T::program_id(Axis::X) >= g {{ return; }} {LOAD}",
    "last programs": f"if T::program_id(Axis::X) > 3 - g {{ {LOAD} }}",
}
KNOWN_TO_THE_KERNEL = {
    "loaded": f"if T::load(flag) > 0 {{ {LOAD} }}",
    "one program": f"if T::program_id(Axis::X) * g == 2 {{ {LOAD} }}",
    "later iteration": f"for i in 0..3 {{ if i * g == 2 {{ {LOAD} }} }}",
}
CONDITIONAL = "x: *f32, y: *f32, flag: *i32, n: i32, g: i32"


def launch_with(conditional, n, g):
    y = np.zeros(16, np.float32)
    conditional[4](np.ones(64, np.float32), y, np.array([g], np.int32), n, g)
    return y


@pytest.mark.parametrize("descriptors", ["auto", "strict"])
@pytest.mark.parametrize("form", KNOWN_TO_THE_HOST)
def test_a_descriptor_is_refused_only_in_a_launch_that_makes_it(form, descriptors):
    conditional = kernel(source(CONDITIONAL, KNOWN_TO_THE_HOST[form]), descriptors=descriptors)
    assert_array_equal(launch_with(conditional, 1000, 0), 0)
    assert_array_equal(launch_with(conditional, 128, 2), 1)
    assert "choose_tma" in fired(conditional)
    assert "assert" not in ir_of(conditional)
    with pytest.raises(teenyc.LaunchError, match="reaches past `x`"):
        launch_with(conditional, 130, 2)


@pytest.mark.parametrize("form", KNOWN_TO_THE_KERNEL)
def test_the_kernel_tests_a_descriptor_that_the_host_cannot_judge(form):
    conditional = kernel(source(CONDITIONAL, KNOWN_TO_THE_KERNEL[form]))
    assert_array_equal(launch_with(conditional, 1000, 0), 0)
    assert_array_equal(launch_with(conditional, 1000, -1), 0)
    assert_array_equal(launch_with(conditional, 128, 2), 1)
    assert "assert" not in ir_of(conditional)
    with pytest.raises(teenyc.KernelFault, match="reaches past `x`"):
        launch_with(conditional, 130, 2)


def test_a_descriptor_too_large_for_its_tensor_may_go_unmade(launch):
    conditional, y = kernel(source(CONDITIONAL, KNOWN_TO_THE_KERNEL["loaded"])), np.zeros(16, np.float32)
    launch(conditional, 1, np.ones(64, np.float32), y, np.zeros(1, np.int32), 1000, 1)
    assert "check_descriptors" in fired(conditional)
    assert_array_equal(y, 0)


@pytest.mark.parametrize(
    ("start", "a"), [("a + a + 8", -(2**31)), ("(a as i64 * (1 << 62) * 4 + 8) as i32", 3)]
)
def test_a_descriptor_starts_where_its_wrapped_offset_puts_it(start, a):
    body = f"""let view = T::make_tensor_descriptor(x + ({start}), &[n], &[1], &[16]);
    T::store(y + T::arange(0, 16), T::load_tensor_descriptor(view, &[0]));"""
    copy, x = kernel(source("x: *f32, y: *f32, a: i32, n: i32", body)), np.arange(32, dtype=np.float32)
    copy[1](x, y := np.zeros(16, np.float32), a, 24)
    assert_array_equal(y, x[8:24])
    with pytest.raises((teenyc.LaunchError, teenyc.KernelFault), match="reaches past `x`"):
        copy[1](x, y, a, 25)


@pytest.mark.parametrize(
    "body",
    [
        "if g != 0 { if n / g > 0 { T::store(y, 1); } }",
        "T::store(y + T::arange(0, 4), 1, Some((T::program_id(Axis::X) + 5) / 2 + T::arange(0, 4) < n));",
    ],
)
def test_none_is_not_refused_where_nothing_accesses_it(body):
    writer = kernel(source("y: *i32, n: i32, g: i32", body))
    writer[1](None, 1, 0)
    with pytest.raises(teenyc.LaunchError, match="`y` is None or empty"):
        writer[1](None, 9, 1)


def test_the_kernel_s_own_test_compiles():
    compiled = Job(function_of(source(CONDITIONAL, KNOWN_TO_THE_KERNEL["loaded"])), traced=True).compile(
        assume_nothing
    )
    assert "__assertfail" in next(trace.text for trace in compiled.trace if trace.phase == "ptx")


@pytest.mark.parametrize("dtype", ["u8", "i16", "u32", "i64", "u64"])
def test_a_descriptor_is_held_to_its_tensor_whatever_the_type_of_its_size(dtype):
    body = "let n = (size * 2 >> 1) as i32; let g = 1; if size > 0 { " + LOAD + " }"
    copy, x = kernel(source(f"x: *f32, y: *f32, size: {dtype}", body)), np.ones(64, np.float32)
    copy[1](x, y := np.zeros(16, np.float32), 64)
    assert_array_equal(y, 1)
    assert "assert" not in ir_of(copy)
    # No expression can ask whether a u64 is within the host's reach, so that one is left to the kernel.
    with pytest.raises(
        teenyc.KernelFault if dtype == "u64" else teenyc.LaunchError, match="reaches past `x`"
    ):
        copy[1](x, y, 65)
