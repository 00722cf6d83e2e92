import numpy as np
import pytest
from numpy.testing import assert_array_equal

import teenyc
from tests.buffers import CANARY, Guarded
from tests.passes.harness import OWN_TILES, fired, integers, ir_of, kernel, source

pytestmark = pytest.mark.gpu_plans

PARAMETERS = "x: *f32, y: *f32, rows: i32, columns: i32, pitch: i32, step: i32, top: i32, left: i32"
LOAD = """
let view = T::make_tensor_descriptor(x, &[rows, columns], &[pitch, step], &[8, 8]);
let at = T::expand_dims(T::arange(0, 8), 1) * 8 + T::expand_dims(T::arange(0, 8), 0);
T::store(y.add_offsets(at), T::load_tensor_descriptor(view, &[top, left]));"""
STORE = """
let view = T::make_tensor_descriptor(x, &[rows, columns], &[pitch, step], &[8, 8]);
T::store_tensor_descriptor(view, &[top, left], T::full::<f32>(&[8, 8], 5.0));"""
LEGAL = {"start": 0, "rows": 10, "columns": 12, "pitch": 24, "step": 1, "top": 4, "left": 8}
# What is changed from a legal view, and the rule that it breaks for loads and for stores.
VIEWS = [
    ({}, None, None),
    ({"start": 1}, "base", "base"),
    ({"step": 2}, "last stride", "last stride"),
    ({"pitch": 13}, "row pitch", "row pitch"),
    ({"pitch": 0, "rows": 1, "top": 0}, "strides must be positive", "strides must be positive"),
    ({"rows": 0}, "empty", "empty"),
    ({"left": 6}, "last offset", "last offset"),
    ({"columns": 10}, None, "past their end"),
    ({"top": -3, "left": -4}, None, "negative"),
]


def inside(view):
    """For each lane of the block that lies within the shape, its place in the block and in memory."""
    lanes = [(r, c) for r in range(8) for c in range(8)]
    lanes = [
        (r, c)
        for r, c in lanes
        if 0 <= view["top"] + r < view["rows"] and 0 <= view["left"] + c < view["columns"]
    ]
    return {(r, c): (view["top"] + r) * view["pitch"] + (view["left"] + c) * view["step"] for r, c in lanes}


@pytest.mark.parametrize(("change", "load_rule", "store_rule"), VIEWS)
def test_tma_is_used_where_legal_and_the_result_is_right_either_way(launch, change, load_rule, store_rule):
    view, memory = LEGAL | change, Guarded()
    start = view.pop("start")
    x, y = memory.random(256, skew=start), memory.output(8, 8)
    loader, storer = (kernel(source(PARAMETERS, body), optimize=False) for body in (LOAD, STORE))

    launch(loader, 1, x, y, *view.values())
    expected = np.zeros((8, 8), np.float32)
    for lane, element in inside(view).items():
        expected[lane] = x[element]
    assert_array_equal(y, expected)
    assert ("choose_tma" in fired(loader)) == (load_rule is None)

    x[:] = CANARY
    launch(storer, 1, x, y, *view.values())
    assert_array_equal(x, [5 if element in inside(view).values() else CANARY for element in range(256)])
    assert ("choose_tma" in fired(storer)) == (store_rule is None)
    memory.check()


@pytest.mark.parametrize(("change", "load_rule", "store_rule"), VIEWS)
def test_strict_names_the_argument_and_the_rule(change, load_rule, store_rule):
    view = LEGAL | change
    x, y = Guarded().output(256, skew=view.pop("start")), integers(64)
    for body, rule in ((LOAD, load_rule), (STORE, store_rule)):
        strict = kernel(source(PARAMETERS, body), descriptors="strict")
        if rule is None:
            strict[1](x.copy(), y, *view.values())
            assert "lower_descriptors" not in fired(strict)
        else:
            with pytest.raises(teenyc.LaunchError, match=f"`x` cannot use TMA: .*{rule}"):
                strict[1](x, y, *view.values())
    assert_array_equal(x, CANARY)


@pytest.mark.parametrize(
    ("shape", "strides", "block", "rule"),
    [
        ("8, 8", "1, 8", "8, 8", "last stride"),
        ("8, 8", "1, n", "8, 8", "last stride"),
        ("8, 8", "8, 1", "8, 2", "at least 16 bytes"),
        ("8, 6", "6, 1", "8, 8", "row pitch"),
        ("1, 1, 1, 1, 1, 8", "8, 8, 8, 8, 8, 1", "1, 1, 1, 1, 1, 8", "rank"),
    ],
)
def test_strict_refuses_when_compiling_what_no_launch_could_meet(shape, strides, block, rule):
    zeros = ", ".join("0" for _ in block.split(","))
    body = f"""let view = T::make_tensor_descriptor(x, &[{shape}], &[{strides}], &[{block}]);
    T::store_tensor_descriptor(view, &[{zeros}], T::zeros::<f32>(&[{block}]));"""
    with pytest.raises(teenyc.CompileError, match=f"`x` cannot use TMA: .*{rule}"):
        kernel(source("x: *f32, n: i32", body), descriptors="strict")[1](integers(64), 8)


def test_each_descriptor_is_judged_by_itself(launch):
    body = """
    let from = T::make_tensor_descriptor(x, &[8, 8], &[pitch, 1], &[8, 8]);
    let to = T::make_tensor_descriptor(y, &[8, 8], &[8, 1], &[8, 8]);
    T::store_tensor_descriptor(to, &[0, 0], T::load_tensor_descriptor(from, &[0, 0]));"""
    text, x, y = source("x: *f32, y: *f32, pitch: i32", body), integers(8, 9), integers(8, 8)
    launch(copy := kernel(text, disabled=OWN_TILES), 1, x, y, 9)
    assert_array_equal(y, x[:, :8])
    assert "descriptor_store" in ir_of(copy)
    assert "descriptor_load" not in ir_of(copy)
    launch(copy := kernel(text, descriptors="pointers"), 1, x, y, 8)
    assert "descriptor" not in ir_of(copy)


def test_a_descriptor_past_its_tensor_is_refused_for_any_program_of_a_batch():
    body = """
    let view = T::make_tensor_descriptor(x.add_offsets(T::program_id(Axis::X) * 64), &[8, 8], &[8, 1], &[8, 8]);
    T::store_tensor_descriptor(view, &[0, 0], T::zeros::<f32>(&[8, 8]));"""
    clear, x = kernel(source("x: *f32", body)), np.ones(128, np.float32)
    with pytest.raises(teenyc.LaunchError, match="reaches past `x`"):
        clear[3](x)
    assert x.all()
    clear[2](x)
    assert not x.any()


@pytest.mark.parametrize(("offset", "is_refused"), [("row * 1024", True), ("row as i64 * 1024", False)])
def test_a_huge_tensor_needs_i64_offsets_in_every_access(offset, is_refused):
    body = f"""let row = T::program_id(Axis::X);
    T::store(x.add_offsets({offset}), T::load(x.add_offsets(row as i64 + 1)) + 1);"""
    mark, x = kernel(source("x: *i8", body)), np.zeros(2**31 + 1, np.int8)
    if is_refused:
        with pytest.raises(teenyc.LaunchError, match="i32 offsets would overflow"):
            mark[2](x)
    else:
        mark[2](x)
    assert x[1024] == (not is_refused)
