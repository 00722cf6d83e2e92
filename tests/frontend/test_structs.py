"""Each case is Rust too, so where there is a `rustc`, it is asked for the same values."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import teenyc
from teenyc.frontend.module import parse_module
from teenyc.ir.codes import Code
from tests.frontend.helpers import assert_rustc_agrees, errors_of, in_kernel, map_scalars
from tests.tools.command import write

ITEMS = """
#[derive(Clone, Copy)] struct P { x: i32, y: i32 }
#[derive(Clone, Copy)] struct Line { from: P, to: P }
#[derive(Clone, Copy)] struct Two<A, B = i32>(A, B);
#[derive(Clone, Copy)] struct Same<D> { a: D, b: D }
struct Outer<D> { inner: Same<D>, extra: Option<D> }
struct Stride<const N: i32> { start: i32 }
struct Row<const N: usize> { cells: [i32; N] }
struct Unit;
struct Tensor<'a> { parts: &'a [i32], #[cfg(test)] gone: i32, r#type: (i32, i32) }
struct Tagged<X> where X: Copy { n: i32, tag: core::marker::PhantomData<X> }
type Wide = Same<i64>;
type Strided<const N: i32> = Stride<N>;
const ORIGIN: P = P { x: 100, y: 200 };
mod shapes { pub struct P(pub i32, pub(crate) (i32, i32)); pub fn first(P(a, ..): P) -> i32 { a } }
fn swapped(P { x, y }: P) -> P { P { x: y, y: x } }
fn moved(mut p: P, by: i32) -> P { if by < 0 { return p; } p.x += by; p }
fn both<D: Copy>(a: D) -> Same<D> { Same { a, b: a } }
fn left<D>(same: Same<D>) -> D { same.a }
fn make<const N: i32>(start: i32) -> Stride<N> { Stride { start } }
fn next<const N: i32>(at: &Stride<N>) -> i32 { at.start + N }
fn length<const N: usize>(_: (i32, Option<Row<N>>)) -> i32 { N as i32 }
fn itself<X>(x: X) -> X { x }
fn apply(f: fn(i32, i32) -> Two<i32>, a: i32) -> Two<i32> { f(a, 5) }
"""
INPUTS = [-2, 0, 3]
CASES = {
    "shorthand": ("let y = 7; let p = P { y, x }; p.x * 10 + p.y", [-13, 7, 37]),
    "base": ("let p = P { y: x, ..ORIGIN }; p.x + p.y", [98, 100, 103]),
    "only a base": ("P { ..swapped(P { x, y: 1 }) }.y", [-2, 0, 3]),
    "order of evaluation": (
        "let mut n = x; let p = P { y: { n += 1; n }, ..{ n *= 2; P { x: n, y: 0 } } };"
        "let q = P { y: { n += 1; n }, x: { n *= 2; n } }; p.x * 1000 + p.y * 100 + q.x - q.y",
        [-2101, 2103, 8409],
    ),
    "a copy": ("let mut p = P { x, y: 1 }; let q = p; let r = p.clone(); p.x = 9; q.x + r.x + p.x", [5, 9, 15]),
    "nested": (
        "let mut l = Line { from: ORIGIN, to: P { x, y: 1 } }; l.to.x *= 3; l.from = l.to; l.from.x",
        [-6, 0, 9],
    ),
    "in an array": (
        "let mut ps = [ORIGIN; 2]; ps[1].y = x; let mut t = 0; for P { y, .. } in ps { t += y; } t",
        [198, 200, 203],
    ),
    "tuple struct": ("let mut t = Two(Two(1, x), 2); t.0.0 += t.1; let Two(Two(a, b), _) = t; a * b", [-6, 0, 9]),
    "numbered fields": ("let Two { 1: b, .. } = Two { 1: x, 0: false }; b", [-2, 0, 3]),
    "constructor by name": ("let t = apply(Two, x); t.0 * t.1", [-10, 0, 15]),
    "unit": ("let u: Unit = Unit; match u { self::Unit => x }", [-2, 0, 3]),
    "helpers": ("moved(swapped(P { x: 1, y: 10 }), x).x", [10, 10, 13]),
    "branch": ("let p = if x > 0 { P { x, y: 1 } } else { ORIGIN }; p.x + p.y", [300, 300, 4]),
    "field in a branch": (
        "let mut p = ORIGIN; if x < 0 { p.y = x; } else if x > 0 { p.x = x; } p.x + p.y",
        [98, 300, 203],
    ),
    "for": ("let mut p = P { x: 0, y: 1 }; for _ in 0..x + 2 { p = P { x: p.y, y: p.x + p.y }; } p.y", [1, 2, 8]),
    "while": ("let mut p = P { x, y: 0 }; while p.x < p.y + 2 { p.x += 3; p.y += 1; } p.y", [2, 1, 0]),
    "fields that start equal": ("let mut p = both(x); for _ in 0..3 { p.a += p.b; } p.a - p.b", [-6, 0, 9]),
    "an element's field": ("let mut t = Two([ORIGIN], 1); for _ in 0..x { t.0[0].y += 1; } t.0[0].y", [200, 200, 203]),
    "inferred from a field left alone": (
        "let mut t = Two(0_i64, 1 << 33); for i in 0..x { if i > 0 { t.0 += t.1; } } (t.0 >> 32) as i32",
        [0, 0, 4],
    ),
    "break": ("let mut n = x; let p = loop { n += 2; if n > 3 { break P { x: n, y: x }; } }; p.x - p.y", [6, 4, 2]),
    "return in a field": ("P { x: if x > 0 { return 50; } else { x }, y: 1 }.x", [-2, 0, 50]),
    "given later": ("let p: P; if x > 0 { p = ORIGIN; } else { p = P { x, y: 0 }; } p.x", [-2, 0, 100]),
    "match": (
        "match (P { x, y: 4 }) { P { x: 0, y } => y, P { x: n @ 1.., .. } if n > 2 => n * 10,"
        "P { mut x, y: _ } => { x -= 1; x } }",
        [-3, 4, 30],
    ),
    "exhaustive": (
        "match Two(x > 0, x < 0) { Two(true, _) => 1, Two(_, true) => 2, Two::<bool, bool>(false, false) => 3 }",
        [2, 3, 1],
    ),
    "if let": ("if let P { x: 0, y } = swapped(P { x: 8, y: x }) { y } else { -1 }", [-1, 8, -1]),
    "a block after a name": (
        "let (y, go) = (1, x > 0); if go { x } else if x == y { y } else { match y { y => y } }",
        [1, 1, 3],
    ),
    "destructuring assignment": ("let (a, b); P { y: a, .. } = ORIGIN; Two(_, b) = Two(1, x); a + b", [198, 200, 203]),
    "field types": ("let w = Wide { a: 1 << 40, b: x as i64 }; ((w.a >> 38) + w.b) as i32", [2, 4, 7]),
    "inferred later": ("let s = Same { a: 200, b: 100 }; (!s.a / s.b + (x + 2) as u8) as i32", [0, 2, 5]),
    "inferred by a helper's result": ("let s = both(1 << 40); let n: i64 = left(s); (n >> 39) as i32 + x", [0, 2, 5]),
    "inferred through nesting": (
        "let mut o = Outer { inner: both(1), extra: None }; o.extra = Some(x as i64); (o.inner.a << 33 >> 32) as i32",
        [2, 2, 2],
    ),
    "inferred in a loop": ("let mut s = both(0.5); for i in 0..x { s.a += i as f32; } (s.a / s.b) as i32", [1, 1, 7]),
    "passed as any type": ("let s = itself(Same { a: 1, b: 2 }); (s.b + x as i64) as i32", [0, 2, 5]),
    "const generic": ("next(&make::<16>(x)) + next(&Stride::<{ 2 + 2 }> { start: 0 })", [18, 20, 23]),
    "const from the place": (
        "let s: Strided<8> = Stride { start: x }; next(&Stride { start: s.start + 1, ..s })",
        [7, 9, 12],
    ),
    "const from an array": ("length((0, Some(Row { cells: [x, x, x] })))", [3, 3, 3]),
    "a built-in's name": (
        "let t = Tensor { parts: &[1, x], r#type: (2, 3), #[cfg(test)] gone: 0 }; t.parts[1] * t.r#type.1",
        [-6, 0, 9],
    ),
    "phantom": ("let t: Tagged<u8> = Tagged { n: x, tag: core::marker::PhantomData }; t.n", [-2, 0, 3]),
    "another module's": (
        "use shapes::P as Q; let q = Q(x, (1, 2)); q.1.1 + shapes::first(q) + ORIGIN.x",
        [100, 102, 105],
    ),
    "declared in a block": ("struct P { z: i32 } let p = P { z: x }; p.z + ORIGIN.y", [198, 200, 203]),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("error")
def test_values(launch, name):
    body, expected = CASES[name]
    assert map_scalars(launch, body, INPUTS, items=ITEMS) == expected


@pytest.mark.skipif(not shutil.which("rustc"), reason="needs rustc")
def test_rustc_gives_the_same_values(tmp_path):
    assert_rustc_agrees(tmp_path, ITEMS, CASES, INPUTS)


STATE = """
pub struct Rows<T: Triton, D: Float> { pub base: T::Pointer<D>, pub pitch: i32 }
pub struct State<T: Triton, D: Float> { pub most: T::Tensor<D>, pub total: T::Tensor<D> }

pub fn step<T: Triton, D: Float>(state: State<T, D>, row: Tile<T, D>) -> State<T, D> {
    let Tile { tensor, .. } = row;
    State { most: T::maximum(state.most, tensor), total: state.total + tensor }
}
"""
COLUMNS = """
mod state;
use state::{step, Rows, State};

#[kernel]
fn columns<T: Triton, D: Float>(x: T::Pointer<D>, y: T::Pointer<D>, m: i32, n: i32) {
    let (at, mut rows) = (T::arange(0, 8), Rows::<T, D> { base: x, pitch: n });
    let mut state = State { most: T::zeros(&[8]), total: T::zeros(&[8]) };
    for row in 0..m {
        let mask = Some(at < n);
        if row != 1 {
            state = step(state, Tile { tensor: T::load(rows.base + at, mask), mask });
        }
        rows.base = rows.base + rows.pitch;
    }
    let out = Tile::<T, T::Pointer<D>> { tensor: y + at, mask: Some(at < n) };
    T::store(out.tensor, state.total - state.most, out.mask);
}
"""


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.filterwarnings("error")
def test_tensors_and_pointers_in_structs_of_a_module_file(launch, tmp_path, dtype):
    write(tmp_path / "state.rs", STATE)
    x, y = np.random.default_rng(0).integers(1, 9, (4, 5)).astype(dtype), np.zeros(5, dtype)
    launch(teenyc.load(write(tmp_path / "k.rs", COLUMNS)).columns, 1, x, y, 4, 5)
    assert_array_equal(y, x[[0, 2, 3]].sum(0) - x[[0, 2, 3]].max(0))


def test_a_field_that_a_loop_leaves_alone_stays_a_constant(launch):
    module = teenyc.loads("""
        struct Strip { block: i32, start: i32 }
        struct Walk { strip: Strip, done: (i32, i32) }
        const FIRST: Strip = Strip { block: 4, start: 0 };
        #[kernel] #[launch(grid = [FIRST.block / 4])] fn k<T: Triton>(y: T::Pointer<i32>, n: i32) {
            let mut walk = Walk { strip: FIRST, done: (0, 0) };
            while walk.strip.start < n {
                if walk.done.0 != 1 { walk.done.1 += 5; }
                T::store(y + walk.strip.start + T::arange(0, walk.strip.block), walk.done.1);
                walk.strip.start += walk.strip.block;
                walk.done.0 += 1;
            }
        }
    """)
    y = np.zeros(12, np.int32)
    launch(module.k, 1, y, 12)
    assert y.tolist() == [5] * 8 + [10] * 4


def test_a_descriptor_may_be_a_field(launch):
    module = teenyc.loads("""
        struct Cursor<T: Triton> { view: T::Pointer<f32>, row: i32 }
        #[kernel] fn k<T: Triton>(x: T::Pointer<f32>, y: T::Pointer<f32>, m: i32) {
            let mut cursor = Cursor::<T> { view: T::make_tensor_descriptor(x, &[m, 4], &[4, 1], &[1, 4]), row: 0 };
            while cursor.row < m - 1 { cursor.row += 1; }
            T::store(y + T::arange(0, 4), T::sum(T::load_tensor_descriptor(cursor.view, &[cursor.row, 0]), Some(0)));
        }
    """)
    y = np.zeros(4, np.float32)
    launch(module.k, 1, np.arange(12, dtype=np.float32), y, 3)
    assert y.tolist() == [8, 9, 10, 11]


def test_a_struct_of_one_s_own_may_be_called_tile(launch):
    assert map_scalars(launch, "Tile { rows: x }.rows", [4], items="struct Tile { rows: i32 }") == [4]


def test_two_structs_of_one_name_are_two_types():
    items = "struct P(i32); mod m { pub struct P(pub i32); }"
    (found,) = errors_of(in_kernel("let p: P = m::P(n);", items))
    assert found.code is Code.TYPE_MISMATCH and "two structs of one name" in found.help


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("let a = m::made().hidden;", Code.RUST_REFUSES),
        ("let a = m::P { shown: 1, hidden: 2 };", Code.RUST_REFUSES),
        ("let m::P { hidden, .. } = m::made();", Code.RUST_REFUSES),
        ("let a = m::Q(1);", Code.RUST_REFUSES),
        ("if false { let a = m::P { shwn: 1, ..m::made() }; }", Code.NOT_COMPILED),
        ("if false { let m::Z { a } = m::made(); }", Code.NOT_COMPILED),
    ],
)
def test_warnings(body, code):
    items = """mod m {
        pub struct P { pub shown: i32, hidden: i32 }
        pub struct Q(i32);
        pub fn made() -> P { let p = P { shown: 1, hidden: 2 }; P { hidden: p.hidden, ..p } }
    }"""
    module = parse_module(in_kernel(body, items))
    assert [each.code for each in module.instance_warnings(module.instantiate("k", {}))] == [code]
