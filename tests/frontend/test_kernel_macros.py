"""Pointer markers, and `#[tiled_kernel]`."""

import numpy as np
import pytest

import teenyc
from teenyc.frontend.module import parse_module
from teenyc.ir.codes import Code
from teenyc.ir.text import print_function

ADD_UP = """
#[kernel]
fn k<T: Triton, D: Num>(x: {}T::Pointer<D>{end}, total: {}T::Pointer<D>{end}, old: {}T::Pointer<D>{end}) {{
    let at = T::arange(0, 4);
    T::store(old + at, T::load(total + at));
    T::store(total + at, T::load(total + at) + T::load(x + at));
}}
"""


def without_places(text):
    module = parse_module(text)
    function = module.instantiate("k", {})
    assert module.instance_warnings(function) == module.file_warnings == []
    return module.signature("k"), [line.partition("  @")[0] for line in print_function(function).splitlines()]


@pytest.mark.parametrize(
    "markers",
    [("InPtr<", "InOutPtr<", "OutPtr<"), ("In<", "InOut<", "Out<"), ("ptr::In<", "::a::b::InOut<", "Out<")],
)
def test_a_marker_changes_nothing(markers):
    assert without_places(ADD_UP.format(*markers, end=">")) == without_places(
        ADD_UP.format("", "", "", end="")
    )


def test_an_alias_of_one_s_own_may_have_a_marker_s_name():
    module = parse_module(
        "type In<T> = T::Pointer<f32>; #[kernel] fn k<T: Triton>(x: In<T>) { T::store(x, 1.0); }"
    )
    assert module.instance_warnings(module.instantiate("k", {})) == []


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("T::store(x + n, 1.0); T::store(x, 2.0);", "is written"),
        ("T::atomic_add(x, 1.0);", "is written"),
        ("clear::<T>(x);", "is written"),
        ("let d = T::make_tensor_descriptor(x, &[n], &[1], &[4]); T::store_tensor_descriptor(d, &[0], T::zeros(&[4]));",
         "is written"),
        ("T::store(if n > 0 { x } else { y }, 1.0);", "may be written"),
        ("T::store(y, T::load(x) + T::load(y));", ""),
        ("let x = y; T::store(x, 1.0);", ""),
        ("if false { clear::<T>(x); }", ""),
    ],
)  # fmt: skip
def test_writing_an_input_gives_a_warning(body, said):
    module = parse_module(f"""
        fn clear<T: Triton>(p: T::Pointer<f32>) {{ T::store(p, 0.0); }}
        #[kernel] fn k<T: Triton>(x: InPtr<T::Pointer<f32>>, y: OutPtr<T::Pointer<f32>>, n: i32) {{ {body} }}
    """)
    found = [(each.code, each.message) for each in module.instance_warnings(module.instantiate("k", {}))]
    assert found == [(Code.INPUT_WRITTEN, f"`x` is marked `InPtr`, but {said}")] * bool(said)


def test_an_input_that_is_written_is_written(launch):
    module = teenyc.loads(
        "#[kernel] fn k<T: Triton>(x: In<T::Pointer<i32>>) { T::store(x, T::load(x) + 1); }"
    )
    x = np.array([4], np.int32)
    with pytest.warns(UserWarning, match=r"(?s)W0011.*in kernel `k`.*mark it `InOut`"):
        launch(module.k, 1, x)
    assert x[0] == 5


TILED = """
#[teeny_macros::tiled_kernel(backward = Back)]
#[launch(grid = [cdiv(n_elements, BLOCK_SIZE)])]
fn k<const BLOCK_SIZE: i32, H: Triton, D: Num>(
    out: Out<Tile<H, D>>,
    n_elements: i32,
    x: In<Tile<H, D>>,
    picks: In<Tile<H, i32>>,
    table: In<H::Pointer<D>>,
    marks: InOut<Tile<H, i32>>,
) {
    fn doubled<T: Triton, E: Num>(tile: Tile<T, E>) -> Tile<T, E> {
        Tile { tensor: tile.tensor + tile.tensor, ..tile }
    }
    H::store(marks + offsets, pid * 100 + block_start, Some(in_bounds));
    let in_bounds = offsets.lt(0);
    let x = doubled(x);
    H::store(out.tensor, x.tensor + H::load(table + picks.tensor, x.mask), out.mask);
}
"""


@pytest.mark.filterwarnings("error")
def test_tile_parameters_are_pointers_at_launch_and_bring_their_locals(launch):
    out, marks = np.full(8, -1, np.float32), np.full(8, -1, np.int32)
    x, picks = np.arange(1, 7, dtype=np.float32), np.array([1, 0, 1, 1, 0, 0], np.int32)
    launch(teenyc.loads(TILED).k, 2, out, 6, x, picks, np.array([10, 20], np.float32), marks, BLOCK_SIZE=4)
    assert out.tolist() == [22, 14, 26, 28, 20, 22, -1, -1]
    assert marks.tolist() == [0, 0, 0, 0, 104, 104, -1, -1]


def test_an_input_tile_is_loaded_before_the_body_runs(launch):
    module = teenyc.loads("""#[tiled_kernel]
        fn k<T: Triton, const BLOCK_SIZE: i32>(y: Out<Tile<T, i32>>, x: In<Tile<T, i32>>, n_elements: i32) {
            T::store(y.tensor, 0, y.mask);
            T::store(y.tensor, x.tensor + 1, y.mask);
        }""")
    x = np.array([1, 2, 3], np.int32)
    launch(module.k, 1, x, x, 3, BLOCK_SIZE=4)
    assert x.tolist() == [2, 3, 4]


def test_with_no_tile_it_is_a_kernel_like_any_other():
    plain = ADD_UP.format("In<", "InOut<", "Out<", end=">")
    assert without_places(plain.replace("#[kernel]", "#[tiled_kernel]")) == without_places(plain)
