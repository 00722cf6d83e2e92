"""Small ops and forms that only teenyc has."""

import numpy as np
import pytest

import teenyc
from teenyc.driver import Job
from teenyc.passes.shared.facts import assume_nothing
from tests.buffers import Guarded
from tests.devices import launch_on_gpu
from tests.edges import DTYPES, FLOATS, edge_values
from tests.ops.harness import Case, check, exact, small_numbers
from tests.ops.test_random import philox
from tests.passes.harness import function_of, source


@pytest.mark.parametrize("name, shape, axis", [("f32", (2, 64), 1), ("i8", (40, 3), 0)])
def test_topk(launch, name, shape, axis):
    x = small_numbers(name, shape, low=-128, high=100)
    falling = np.flip(np.sort(x, axis), axis)
    cases = [Case(f"T::topk(x, {k}, Some({axis}))", falling.take(range(k), axis), name) for k in (1, 3, 8)]
    check(launch, cases, x=x)


@pytest.mark.parametrize("name", FLOATS)
def test_ln_1p_and_exp_m1_are_accurate_near_zero(launch, name):
    sizes = np.geomspace(1e-20, 8, 120)
    x = np.concatenate([edge_values(name)[:16], *(each.astype(DTYPES[name]) for each in (sizes, -sizes / 8))])
    with np.errstate(all="ignore"):
        cases = [
            Case("x.ln_1p()", np.log1p(exact(x)), name, 3),
            Case("x.exp_m1()", np.expm1(exact(x)), name, 8),
        ]
    check(launch, cases, x=x)


def test_random_bits_take_64_bit_seeds_and_offsets(launch):
    seed, offsets = 0x123456789ABCDEF0, np.array([0, 5, 2**32 + 5, -1])
    words = [divmod(offset % 2**64, 2**32)[::-1] for offset in offsets.tolist()]
    bits = [philox([*pair, 0, 0], divmod(seed, 2**32)[::-1], 10)[0] for pair in words]
    cases = [Case(f"T::randint({each}, offsets, 10)", bits, "i32") for each in ("seed", seed)]
    check(launch, cases, seed=np.uint64(seed), offsets=offsets)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_pointers_move_back_by_offsets_of_any_type(launch, dtype):
    move = source(
        f"x: *i32, back: *{np.dtype(dtype).kind}{np.iinfo(dtype).bits}, y: *i32",
        """let i = T::arange(0, 4);
        let mut p = x + 301 - 1;
        T::store(y + i, T::load(p - T::load(back + i)));
        for _ in 0..3 { p -= T::load(back + 1); }
        T::store(y + 7 - i, T::load(p - i));""",
    )
    last = -128 if np.iinfo(dtype).min else 255
    x, y = np.arange(500, dtype=np.int32), np.zeros(8, np.int32)
    launch(teenyc.loads(move).k, 1, x, np.array([0, 2, 127, last], dtype), y)
    assert y.tolist() == [300, 298, 173, 300 - last, 291, 292, 293, 294]


def test_a_dot_with_no_precision_keeps_every_bit_of_f32(launch):
    a = (1 + np.arange(256).reshape(16, 16) * 2.0**-20).astype(np.float32)
    check(launch, [Case("T::dot(a, b)", 2 * exact(a), "f32")], a=a, b=2 * np.eye(16, dtype=np.float32))


@pytest.mark.parametrize("rows", [1, 20])
def test_descriptors_take_i64_strides_and_add(launch, rows):
    add = source(
        "x: *f32, y: *f32, rows: i32, pitch: i64",
        """let xs = T::make_tensor_descriptor(x, &[rows, 24], &[pitch, 1], &[16, 32]);
        let ys = T::make_tensor_descriptor(y, &[5, 24], &[28, 1], &[16, 32]);
        let block = T::load_tensor_descriptor(xs, &[T::program_id(Axis::X) * 16, 0]);
        T::atomic_add_tensor_descriptor(ys, &[0, 0], block);""",
    )
    guarded, x = Guarded(), small_numbers("f32", (rows, 24))
    y = guarded.output(5, 24, padding=4)
    y[:] = 1
    launch(teenyc.loads(add).k, (2,), x, y, rows, 24 if rows > 1 else 2**33)
    np.testing.assert_array_equal(y, 1 + np.pad(x, [(0, 32 - rows), (0, 0)]).reshape(2, 16, 24).sum(0)[:5])
    guarded.check()


@pytest.mark.parametrize("width", [1, 4, 100])
def test_16_bit_atomics_that_contend(launch, width):
    contend = source(
        "sums: *i16, tops: *f16, n: i32",
        f"""let i = T::program_id(Axis::X) * {width} + T::arange(0, {width});
        let live = i < n;
        T::atomic_add(sums + T::where_(live, i % 3, 1 << 30), i.cast::<i16>(), Some(live));
        T::atomic_max(tops + i % 2, (i % n).cast::<f16>());
        T::atomic_or(sums + 3, 1i16 << T::program_id(Axis::X));""",
    )
    n, sums, tops = max(2, 3 * width - 2), np.zeros(4, np.int16), np.full(2, -1, np.float16)
    launch(teenyc.loads(contend).k, (4,), sums, tops, n)
    i = np.arange(4 * width)
    assert sums.tolist() == [*(i[:n][first::3].sum() for first in range(3)), 15]
    assert tops.tolist() == [(i % n)[first::2].max() for first in range(2)]


SPLIT = """let i = T::arange(0, 128);
let (whole, rest) = T::inline_asm_elementwise::<(i32, f32)>(
    "{ .reg .f32 t; cvt.rzi.f32.f32 t, $2; sub.f32 $1, $2, t; cvt.rzi.s32.f32 $0, t; }",
    "=r,=f,f", true, 1, T::load(x + i));
T::store(wholes + i, whole);
T::store(x + i, rest);"""


@pytest.mark.gpu
def test_inline_assembly_with_several_results():
    x, wholes = np.arange(128, dtype=np.float32) / 8, np.zeros(128, np.int32)
    launch_on_gpu(teenyc.loads(source("x: *f32, wholes: *i32", SPLIT)).k, (1,), x, wholes)
    np.testing.assert_array_equal([wholes, x * 8], np.divmod(np.arange(128), 8))


def test_inline_assembly_with_several_results_compiles():
    job = Job(function_of(source("x: *f32, wholes: *i32", SPLIT)), as_ptx=True)
    assert b"cvt.rzi.s32.f32" in job.compile(assume_nothing).variant.binaries[0].image
    with pytest.raises(teenyc.CompileError, match="must name 2 output and 1 input"):
        function_of(source("x: *f32, wholes: *i32", SPLIT.replace("=r,=f", "=r")))


def test_stop_gradient_keeps_its_value(launch):
    body = "let i = T::arange(0, 4); T::store(x + i, T::stop_gradient(T::load(x + i)) * 2.0);"
    launch(teenyc.loads(source("x: *f32", body)).k, 1, x := np.arange(4, dtype=np.float32))
    assert x.tolist() == [0, 2, 4, 6]
