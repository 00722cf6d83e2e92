"""`impl` blocks and `&mut`. Each case is Rust too, so where there is a `rustc`, it is asked for the same values."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import teenyc
from tests.frontend.helpers import assert_rustc_agrees, map_scalars
from tests.tools.command import write

ITEMS = """
#[derive(Clone, Copy)] struct Count { n: i32, step: i32 }
impl Count {
    const FIRST: i32 = 10;
    const START: Self = Self { n: Self::FIRST, step: 1 };
    fn new(step: i32) -> Self { Self { n: 0, step } }
    fn get(&self) -> i32 { self.n }
    fn max(self, other: Self) -> Self { if self.n > other.n { self } else { other } }
    fn with(mut self, n: i32) -> Self { self.n = n; self }
    fn next(&mut self) -> i32 { self.n += self.step; self.n }
    fn add(&mut self, by: i32) { if by < 0 { self.step = 0; return; } self.n += by; }
    fn run_to(&mut self, end: i32) { while self.next() < end {} }
    fn reset(&mut self) { *self = Self::START; }
    fn idle(&mut self) {}
    fn doubled(&mut self) { double(self); }
    fn scaled<const BY: i32>(&self) -> i32 { let Self { n, .. } = *self; n * BY }
    fn through(&self) -> i32 { let f = |y| y + self.n; f(1) }
    #[cfg(test)] fn get(&self) -> i32 { 0 }
}
impl Count { fn clone(&self) -> Self { Self::START } }
struct Both(Count, Count);
impl Both {
    fn next(&mut self) -> i32 { let mut t = 0; for _ in 0..2 { t += self.0.next(); } t + self.1.next() }
    fn of(a: i32) -> Self { Self(Count::new(a), Count::new(1)) }
}
struct Sum<D, const N: i32> { total: D }
impl<D, const N: i32> Sum<D, N> where D: Copy + core::ops::Add<Output = D> {
    const TWICE: i32 = N * 2;
    fn new(total: D) -> Self { Self { total } }
    fn push(&mut self, x: D) { self.total = self.total + x; }
    fn again(&mut self) { self.push(self.total); }
    fn size(&self) -> i32 { Self::TWICE + N }
}
struct Tag<D>(D);
impl Tag<i32> { fn bits(&self) -> i32 { 32 } }
impl Tag<u8> { fn bits(&self) -> i32 { 8 } }
mod inner { pub struct Count; impl Count { pub fn get(&self) -> i32 { -7 } } }
mod more { impl super::Both { pub fn first(&self) -> i32 { self.0.n } } }
fn double(count: &mut Count) { count.n *= 2; }
fn exchange(a: &mut i32, b: &mut i32) { (*a, *b) = (*b, *a); }
fn repeat(count: &mut Count, times: i32) { for _ in 0..times { double(count); } }
fn apply(f: fn(Count, i32) -> Count, n: i32) -> Count { f(Count::START, n) }
struct Host<'a> { names: Vec<&'a str> }
impl<'a> Host<'a> { fn next(&mut self) -> Option<String> { Some(format!("{}", self.names.pop()?)) } }
impl Default for Count { fn default() -> Self { todo!() } }
"""
INPUTS = [-2, 0, 3]
CASES = {
    "by value and by reference": ("Count::new(1).with(x).max(Count::new(2)).get()", [0, 0, 3]),
    "consts": ("Count::START.n + Count::FIRST + x", [18, 20, 23]),
    "&mut self": ("let mut c = Count::new(x); c.next(); c.next() + c.get()", [-8, 0, 12]),
    "an early return": ("let mut c = Count::START; c.add(x); c.next()", [10, 11, 14]),
    "in a branch": ("let mut c = Count::START; if x > 0 { c.next(); } c.n", [10, 10, 11]),
    "in a loop": ("let mut c = Count::START; for i in 0..x { c.add(i); c.idle(); } c.n", [10, 10, 13]),
    "only an idle one in a loop": ("let mut c = Count::new(x); for _ in 0..x { c.idle(); } c.step", [-2, 0, 3]),
    "in a loop's head": ("let mut c = Count::new(2); c.run_to(x); c.n", [2, 2, 4]),
    "after a jump": ("let mut c = Count::START; for i in 0..5 { if i > x { break; } c.next(); } c.n", [10, 11, 14]),
    "all of self": ("let mut c = Count::new(5); for _ in 0..x { c.reset(); } c.next()", [5, 5, 11]),
    "its own field as an argument": ("let mut c = Count::START.with(x); c.add(c.n); c.n", [-2, 0, 6]),
    "a temporary": ("Count::new(x).next() + Count::START.next() + Count::START.n", [19, 21, 24]),
    "a field's, of the same name": (
        "let mut b = Both::of(x); for _ in 0..2 { b.next(); } b.first() + b.1.n", [-6, 2, 14]
    ),
    "an element's": ("let mut cs = [Count::START; 2]; for _ in 0..x { cs[1].next(); } cs[1].n - cs[0].n", [0, 0, 3]),
    "by its path": (
        "let mut c = Count::new(x); Count::next(&mut c); Count::get(&c) + apply(Count::with, 5).n", [3, 5, 8]
    ),
    "its own generics": ("Count::START.with(x).scaled::<3>()", [-6, 0, 9]),
    "self in a closure": ("Count::START.with(x).through()", [-1, 1, 4]),
    "ahead of a derived one": ("Count::new(x).clone().n", [10, 10, 10]),
    "generic": ("let mut s = Sum::<i32, 4>::new(x); s.again(); s.total + s.size() + Sum::<u8, 1>::TWICE", [10, 14, 20]),
    "inferred later": (
        "let mut s = Sum::<_, 1>::new(1 << 40); s.again(); s.push(x as i64); (s.total >> 39) as i32", [3, 4, 4]
    ),
    "one for each type": ("Tag(x).bits() * 10 + Tag(1_u8).bits()", [328, 328, 328]),
    "another struct of that name": ("inner::Count.get() + Count::START.get()", [3, 3, 3]),
    "declared in a block": ("struct L(i32); impl L { fn get(self) -> i32 { -self.0 } } L(x).get()", [2, 0, -3]),
    "&mut scalars": ("let mut c = Count::new(x); for _ in 0..3 { exchange(&mut c.n, &mut c.step); } c.n", [-2, 0, 3]),
    "handed on": ("let mut c = Count::START; repeat(&mut c, x); for _ in 0..x { c.doubled(); } c.n", [10, 10, 640]),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("error")
def test_values(launch, name):
    body, expected = CASES[name]
    assert map_scalars(launch, body, INPUTS, items=ITEMS) == expected


@pytest.mark.skipif(not shutil.which("rustc"), reason="needs rustc")
def test_rustc_gives_the_same_values(tmp_path):
    assert_rustc_agrees(tmp_path, ITEMS, CASES, INPUTS)


ONLINE = """
pub struct Online<T: Triton, D: Float> { most: T::Tensor<D>, total: T::Tensor<D>, width: i32, next: T::Pointer<D> }

impl<T: Triton, D: Float> Online<T, D> {
    pub fn over(next: T::Pointer<D>, width: i32) -> Self {
        Self { most: D::NEG_INFINITY, total: D::ZERO, width, next }
    }
    pub fn take(&mut self, left: i32) {
        let at = T::arange(0, self.width);
        let x = T::load(self.next + at, Some(at < left), Some(D::NEG_INFINITY));
        let most = T::maximum(self.most, T::max(x));
        self.total = self.total * T::exp(self.most - most) + T::sum(T::exp(x - most));
        self.most = most;
        advance::<T, D>(&mut self.next, self.width);
    }
    pub fn log_sum(&self) -> T::Tensor<D> { self.most + T::log(self.total) }
}

fn advance<T: Triton, D: Float>(p: &mut T::Pointer<D>, by: i32) { *p = *p + by; }
"""
LOG_SUM = """
mod online;

#[kernel]
fn log_sum<T: Triton, D: Float>(x: T::Pointer<D>, y: T::Pointer<D>, n: i32) {
    let row = T::program_id(Axis::X);
    let mut state = online::Online::over(x + row * n, 16);
    for start in (0..n).step_by(16) {
        state.take(n - start);
    }
    T::store(y + row, state.log_sum());
}
"""


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.filterwarnings("error")
def test_an_online_softmax_whose_constant_field_gives_a_shape(launch, tmp_path, dtype):
    write(tmp_path / "online.rs", ONLINE)
    x, y = np.random.default_rng(0).normal(size=(3, 41)).astype(dtype), np.zeros(3, dtype)
    launch(teenyc.load(write(tmp_path / "k.rs", LOG_SUM)).log_sum, 3, x, y, 41)
    assert_allclose(y, np.log(np.exp(x.astype(np.float64)).sum(1)), rtol=1e-5)
