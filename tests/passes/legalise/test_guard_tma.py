"""TMA where a descriptor's numbers are loaded or counted. The executor faults on any rule that is broken."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import teenyc
from tests.buffers import Guarded
from tests.passes.harness import OWN_TILES, count_ops, integers, ir_of, kernel, plan_for, source

pytestmark = pytest.mark.gpu_plans

PARAMETERS = "x: *f32, y: *f32, given: *i32, n: i32"
NUMBERS = ("start", "rows", "columns", "pitch", "top", "left")
LEGAL = dict(zip(NUMBERS, (4, 10, 12, 24, 4, 8), strict=True))
LOADED = "".join(f"let {name} = T::load(given + {place});" for place, name in enumerate(NUMBERS))
VIEW = "let view = T::make_tensor_descriptor(x + start, &[rows, columns], &[pitch, 1], &[8, 8]);"
TILE = "T::expand_dims(T::arange(0, 8), 1) * 8 + T::arange(0, 8)"
LOADS = (
    f"for t in 0..n {{ T::store(y + t * 64 + {TILE}, T::load_tensor_descriptor(view, &[top + t, left])); }}"
)
STORES = f"""for t in 0..n {{
    T::store_tensor_descriptor(view, &[top + t, left - 2 * t], T::load(y + t * 64 + {TILE}));
}}"""


def lanes_inside(view, top, left):
    for row, column in np.ndindex(8, 8):
        if 0 <= top + row < view["rows"] and 0 <= left + column < view["columns"]:
            yield (row, column), view["start"] + (top + row) * view["pitch"] + left + column


def views():
    changes = [
        {},
        {"start": 1},
        {"pitch": 13},
        {"pitch": 0, "rows": 1, "top": 0},
        {"pitch": -12, "start": 200},
    ]
    changes += [
        {"rows": 0},
        {"rows": -3},
        {"columns": 0},
        {"columns": 10},
        {"left": 6},
        {"top": -2},
        {"left": -4},
    ]
    rng = random.Random(0)
    return [LEGAL | each for each in changes] + [
        LEGAL | a | b for a, b in (rng.sample(changes[5:], 2) for _ in range(8))
    ]


def test_loaded_numbers_get_tma_and_each_that_breaks_a_rule_gets_pointers(launch):
    loader, storer = (
        kernel(source(PARAMETERS, LOADED + VIEW + body), eager=False, disabled=OWN_TILES)
        for body in (LOADS, STORES)
    )
    for view in views():
        memory, given = Guarded(), np.array(list(view.values()), np.int32)
        x, y = memory.random(320), memory.output(3, 8, 8)
        launch(loader, 1, x, y, given, 3)
        expected = np.zeros((3, 8, 8), np.float32)
        for t in range(3):
            for lane, element in lanes_inside(view, view["top"] + t, view["left"]):
                expected[t][lane] = x[element]
        assert_array_equal(y, expected, str(view))

        # The stores overlap, and go by TMA and by pointers in turn.
        y[:], expected = integers(3, 8, 8), x.copy()
        launch(storer, 1, x, y, given, 3)
        for t in range(3):
            for lane, element in lanes_inside(view, view["top"] + t, view["left"] - 2 * t):
                expected[element] = y[t][lane]
        assert_array_equal(x, expected, str(view))
        memory.check()
    assert "descriptor_load" in ir_of(loader)
    assert "descriptor_store" in ir_of(storer)
    assert "barrier copies=true" in ir_of(storer)


def storing(promises, pitch="24", top="0", left="0"):
    body = f"""{LOADED} {promises}
    let view = T::make_tensor_descriptor(x, &[rows, 16], &[{pitch}, 1], &[8, 8]);
    T::store_tensor_descriptor(view, &[{top}, {left}], T::zeros::<f32>(&[8, 8]));"""
    return source(PARAMETERS, body)


@pytest.mark.parametrize(
    ("text", "is_settled"),
    [
        (storing(""), True),  # A shape that may be empty needs no pointers.
        (storing("", top="top"), False),
        (storing("", top="top.max(0)"), True),
        (storing("", top="top.max(-1)"), False),
        (storing("", top="top.min(0)"), False),
        (storing("T::assume(top >= 0);", top="top"), True),
        (storing("T::assume(top > -1 && rows > 0);", top="top"), True),
        (storing("T::assume(top >= 0 || rows > 0);", top="top"), False),
        (storing("T::assume(top >= 0);", top="top + 1"), False),  # It may wrap.
        (storing("if n > 0 { T::assume(top >= 0); }", top="top"), False),
        (storing("if top < 0 { return; }", top="top"), True),
        (storing("if top >= 0 { return; }", top="top"), False),
        (storing("let pitch = T::multiple_of(pitch, &[4]);", pitch="pitch.max(4)"), True),
        (storing("let pitch = T::multiple_of(pitch, &[2]);", pitch="pitch.max(4)"), False),
        (storing("let pitch = T::multiple_of(pitch, &[4]);", pitch="pitch.max(1)"), False),
        (storing("T::assume(left % 2 == 0);", left="(left * 2).max(0)"), True),
        (storing("T::assume(left % 6 == 0);", left="left.max(0)"), False),
        (storing("T::assume(left & 3 == 0);", left="left.max(0)"), True),
        (storing("T::assume(left & 5 == 0);", left="left.max(0)"), False),
        (storing("let mut at = 0; while at < left { at += 4 * top; }", left="at.max(0)"), True),
        (storing("let mut at = 0; while at < left { at += 2 * top; }", left="at.max(0)"), False),
    ],
    ids=lambda each: "" if isinstance(each, str) else None,
)
def test_what_the_kernel_promises_needs_no_test(text, is_settled):
    plan = plan_for(text, (1,), n=1)
    assert (count_ops(plan, "descriptor_store"), count_ops(plan, "store")) == (1, int(not is_settled))
    strict, given = kernel(text, descriptors="strict"), np.array([0, 8, 16, 24, 4, 0], np.int32)
    if is_settled:
        strict[1](integers(320), integers(1), given, 1)
    else:
        with pytest.raises(teenyc.CompileError, match="promise it with"):
            strict[1](integers(320), integers(1), given, 1)


@pytest.mark.parametrize(("offset", "loops", "by_tma"), [("left", 2, 1), ("T::load(given + t)", 1, 0)])
def test_no_test_stands_inside_a_pipeline(offset, loops, by_tma):
    body = f"""{LOADED} let view = T::make_tensor_descriptor(x, &[rows, 64], &[64, 1], &[16, 16]);
    let mut total = T::zeros::<f32>(&[16, 16]);
    for t in 0..n {{
        let tile = T::load_tensor_descriptor(view, &[t * 16, {offset}]);
        total = T::dot(tile, tile, Some(total), InputPrecision::TF32);
    }}
    T::store(y + T::arange(0, 16), T::max(total, Some(0)));"""
    plan = plan_for(source(PARAMETERS, body), (1,), n=4)
    assert (count_ops(plan, "for"), count_ops(plan, "descriptor_load")) == (loops, by_tma)
