"""Each case is Rust too, so where there is a `rustc`, it is asked for the same values."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import teenyc
from tests.frontend.helpers import assert_rustc_agrees, map_scalars

ITEMS = """
struct Holder<F> { f: F, n: i32 }
fn twice(f: impl Fn(i32) -> i32, x: i32) -> i32 { f(f(x)) }
fn total<F>(n: i32, f: &F) -> i32 where F: Fn(i32) -> i32 { let mut t = 0; for i in 0..n { t += f(i); } t }
fn once<F: FnOnce() -> i32>(f: F) -> i32 { f() }
fn plain(f: fn(i32) -> i32) -> i32 { f(4) }
fn adder(n: i32) -> impl Fn(i32) -> i32 { let m = n * 2; move |x| x + m }
fn scaled<const N: i32>(x: i32) -> i32 { twice(|y| y * N, x) }
"""
INPUTS = [-2, 0, 3]
CASES = {
    "a capture": ("let n = x + 1; let f = |y| y * n; f(2) + f(x)", [0, 2, 20]),
    "no parameters": ("once(|| x * 2) + once(move || 1)", [-3, 1, 7]),
    "a copy": ("let mut n = x; let f = move || n; n += 10; f() * 100 + n", [-192, 10, 313]),
    "shadowed later": ("let n = x; let f = || n; let n = 7; f() + n", [5, 7, 10]),
    "patterns and types": (
        "let f = |(a, b): (i32, i32), mut c: i32, _| -> i32 { c += a; c * b }; f((x, 2), 1, 0)", [-2, 2, 8]
    ),
    "its own return": ("let f = |y| { if y < 0 { return 9; } y }; f(x) + 1", [10, 1, 4]),
    "its own loop": ("let f = |n| { let mut t = 0; for i in 0..9 { if i > n { break; } t += i; } t }; f(x)", [0, 0, 6]),
    "an operator after the bar": ("let f = |y: i32| y | 1 | x; f(8)", [-1, 9, 11]),
    "to a helper": ("twice(|y| y * 3 + x, 1)", [1, 9, 21]),
    "by reference": ("total(x + 2, &|i| i * x)", [0, 0, 30]),
    "as a function pointer": ("plain(|y| y * y) + x", [14, 16, 19]),
    "the same helper inside": ("twice(|y| twice(|z| z + x, y), 0)", [-8, 0, 12]),
    "a closure's closure": ("let f = |y| y + x; let g = |y| f(y) * f(1); g(2)", [0, 2, 20]),
    "curried": ("let add = |a: i32| move |b: i32| a - b; add(x)(1)", [-3, -1, 2]),
    "from a helper": ("adder(x)(1)", [-3, 1, 7]),
    "with the helper's generics": ("scaled::<2>(x) + scaled::<3>(1)", [1, 9, 21]),
    "in a field": ("let h = Holder { f: |y: i32| y - x, n: 5 }; (h.f)(h.n)", [7, 5, 2]),
    "out of a branch": (
        "let f = if x != 0 { let n = 12 / x; move |y: i32| y + n } else { return 50 }; f(1)", [-5, 50, 5]
    ),
    "one of its kind from each branch": ("let f = if x > 0 { adder(x) } else { adder(5) }; f(0)", [10, 10, 6]),
    "made in a loop": ("let mut t = 1; for i in 0..x { let f = move |y: i32| y * 2 + i; t = f(t); } t", [1, 1, 12]),
    "a literal typed by another call": (
        "let f = |y| y << 33 >> 32; let a = f(1); (a + f(x as i64)) as i32", [-2, 2, 8]
    ),
    "a captured literal typed by the body": (
        "let big = 1 << 40; let f = |y: i64| (y + big) >> 39; f(0) as i32 + x", [0, 2, 5]
    ),
    "as a statement and an arm": ("let f = match 0 { _ => |y: i32| -y }; { let _ = || 1; } f(x)", [2, 0, -3]),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("error")
def test_values(launch, name):
    body, expected = CASES[name]
    assert map_scalars(launch, body, INPUTS, items=ITEMS) == expected


@pytest.mark.skipif(not shutil.which("rustc"), reason="needs rustc")
def test_rustc_gives_the_same_values(tmp_path):
    assert_rustc_agrees(tmp_path, ITEMS, CASES, INPUTS)


def test_a_closure_takes_tensors_of_any_shape(launch):
    module = teenyc.loads("""
        #[kernel] fn k<T: Triton, D: Float>(x: T::Pointer<D>, y: T::Pointer<D>, n: i32) {
            let read = |at| T::load(x + at, Some(at < n));
            let halved = |v: T::Tensor<D>| v * 0.5;
            let (rows, columns) = (T::arange(0, 4), T::arange(0, 8));
            let all = halved(read(rows[(.., None)] * 8 + columns));
            T::store(y + columns, T::sum(all, Some(0)) + halved(read(columns)));
        }
    """)
    x, y = np.arange(29, dtype=np.float32), np.zeros(8, np.float32)
    launch(module.k, 1, x, y, 29)
    assert_array_equal(y, np.pad(x, (0, 3)).reshape(4, 8).sum(0) / 2 + x[:8] / 2)


@pytest.mark.parametrize("size", [32, 24])
def test_a_combining_closure_may_capture_scalars(launch, size):
    module = teenyc.loads("""
        #[kernel] fn k<T: Triton, const N: i32>(x: T::Pointer<f32>, y: T::Pointer<f32>, z: T::Pointer<f32>, step: f32) {
            let row = T::program_id(Axis::X);
            let (at, toll) = (row * N + T::arange(0, N), step * (row + 1) as f32);
            let v = T::load(x + at);
            T::store(y + at, T::associative_scan(v, 0, |a, b| a + b + toll));
            let (most, total) = T::reduce((v, v), 0, |(m, s), (n, t)| (m.max(n), s + t - toll));
            T::store(z + row, most * total);
        }
    """)
    x = np.random.default_rng(0).integers(1, 9, (5, size)).astype(np.float32)
    y, z, toll = np.zeros_like(x), np.zeros(5, np.float32), 0.5 * np.arange(1, 6)
    launch(module.k, 5, x, y, z, 0.5, N=size)
    assert_allclose(y, x.cumsum(1) + toll[:, None] * np.arange(size))
    assert_allclose(z, x.max(1) * (x.sum(1) - toll * (size - 1)))
