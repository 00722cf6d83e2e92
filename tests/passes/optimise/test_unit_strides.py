"""A stride of 1 is found however the source gets to its pointers, and the nest's flattening does not hide it again."""

import re

import numpy as np
import pytest

from teenyc.ir.options import Options
from teenyc.ir.pass_names import disabling
from tests.backend.triton.harness import compiled
from tests.passes.harness import fired, integers, kernel, plan_for, remarks, source
from tests.passes.optimise.test_alignment import elements_in_each_access

pytestmark = pytest.mark.gpu_plans

LANES = "let lanes = T::arange(0, 1024);"
COPY = "T::store(y + i * 1024 + lanes, T::load(p));"
WALKS = {
    "a stepped pointer": f"let mut p = x + lanes * s; for i in 0..n {{ {COPY} p = p + 1024 * s; }}",
    "a stepped offset": f"let mut at = lanes * s; for i in 0..n {{ let p = x + at; {COPY} at += 1024 * s; }}",
    "a `while`": f"let (mut p, mut i) = (x + lanes * s, 0); while i * i < n * n {{ {COPY} p = p + 1024 * s; i += 1; }}",
    "a step in a branch": f"let mut p = x + lanes * s; for i in 0..n {{ if i > 0 {{ p = p + 1024 * s; }} {COPY} }}",
    "a widened product": f"for i in 0..n {{ let p = x + ((i * 1024 + lanes) * s) as i64; {COPY} }}",
    "a wrapped index": f"for i in 0..n {{ let p = x + (i * 1024 + lanes) % 4096 * s; {COPY} }}",
}


def walk(name):
    return source("x: *f32, y: *f32, n: i32, s: i32", LANES + WALKS[name])


@pytest.mark.parametrize("name", WALKS)
def test_vectors_move(name):
    assert elements_in_each_access(walk(name), n=3, s=1) == {4}


@pytest.mark.parametrize("name", WALKS)
def test_each_stride_gets_its_own_elements(launch, name):
    walker, x = kernel(walk(name)), integers(3 * 3072)
    for stride in (1, 3, 0):
        launch(walker, 1, x, y := np.zeros(3072, np.float32), 3, stride)
        assert np.array_equal(y, x[np.arange(3072) * stride])
        assert stride != 1 or "unit_strides" in fired(walker)


@pytest.mark.parametrize("dtype", ["u32", "usize"])
def test_a_stride_may_be_unsigned(launch, dtype):
    body = f"{LANES} T::store(y + lanes, T::load(x + lanes as {dtype} * s));"
    text, x = source(f"x: *f32, y: *f32, s: {dtype}", body), integers(3072)
    assert elements_in_each_access(text, s=1) == {4}
    copier = kernel(text)
    for stride in (1, 3, 0):
        launch(copier, 1, x, y := np.zeros(1024, np.float32), stride)
        assert np.array_equal(y, x[np.arange(1024) * stride])


def persistent_product(columns, is_stepped):
    body = f"""for tile in 0..tiles {{
        let rows = T::expand_dims((T::program_id(Axis::X) * tiles + tile) * 64 + T::arange(0, 64), 1);
        let (columns, inner) = ({columns}, T::arange(0, 32));
        let mut left = a + (rows * k + inner * s);
        let mut right = b + (T::expand_dims(inner, 1) * n + columns * s);
        let mut sum = T::zeros::<f32>(&[64, 64]);
        for step in 0..k / 32 {{
            let skipped = if {is_stepped} {{ 0 }} else {{ step * 32 }};
            sum = T::dot(T::load(left + skipped * s), T::load(right + skipped * n), Some(sum), InputPrecision::TF32);
            if {is_stepped} {{ (left, right) = (left + 32 * s, right + 32 * n); }}
        }}
        T::store(c + (rows * n + columns), sum);
    }}"""
    return source("a: *f16, b: *f16, c: *f32, tiles: i32, n: i32, k: i32, s: i32", body)


@pytest.mark.parametrize("is_stepped", ["true", "false"])
@pytest.mark.parametrize(
    "columns", ["tile / tiles * 64 + T::arange(0, 64)", "(tile * n + T::arange(0, 64)) % n"]
)
class TestAFlattenedProduct:
    def test_it_still_moves_vectors(self, columns, is_stepped):
        text, sizes = persistent_product(columns, is_stepped), {"tiles": 2, "n": 64, "k": 96, "s": 1}
        result = compiled(text, options=Options(flatten_loops="always"), **sizes)
        ptx = next(each.text for each in result.trace if each.phase == "ptx")
        assert "flatten_loops" in result.variant.plan.passes
        assert set(re.findall(r"(?:ld|st)\.global(?:\.v\d)?", ptx)) <= {"ld.global.v4", "st.global.v4"}

    def test_it_is_right(self, launch, columns, is_stepped):
        a, b = integers(256, 96, dtype=np.float16), integers(96, 64, dtype=np.float16)
        product, c = (
            kernel(persistent_product(columns, is_stepped), flatten_loops="always"),
            np.zeros((256, 64), np.float32),
        )
        launch(product, 2, a, b, c, 2, 64, 96, 1)
        assert "flatten_loops" in fired(product)
        assert np.array_equal(c, a.astype(np.float64) @ b)


def test_a_product_that_sets_up_its_pointers_is_not_made_persistent():
    body = """let rows = T::expand_dims(T::program_id(Axis::X) * 128 + T::arange(0, 128), 1);
        let (columns, inner) = (T::arange(0, 256), T::arange(0, 64));
        let (left, right) = (a + (rows * k + inner), b + (T::expand_dims(inner, 1) * 256 + columns));
        let mut sum = T::zeros::<f32>(&[128, 256]);
        for at in (0..k).step_by(64) {
            sum = T::dot(T::load(left + at), T::load(right + at * 256), Some(sum), InputPrecision::TF32);
        }
        T::store(c + (rows * 256 + columns), sum);"""
    planned = plan_for(
        source("a: *f16, b: *f16, c: *f32, k: i32", body),
        (4096,),
        disabling(Options(), ["schedule_formulas", "describe_loads"]),
        k=4096,
    )
    assert "persist: declined: each step would have to work out the pointers" in remarks(planned)
