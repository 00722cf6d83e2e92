"""Whole vectors move wherever the sizes allow it, however the source works out its offsets and masks."""

import re

import numpy as np
import pytest

from teenyc.driver import Job
from teenyc.ir.options import Options
from teenyc.passes.shared.facts import judge_by_launch
from tests.passes.harness import fired, function_of, integers, kernel, leaves_for, source

pytestmark = pytest.mark.gpu_plans

START = "let (id, lanes) = (T::program_id(Axis::X), T::arange(0, 1024));"
COPIES = {
    "a clamped end": ("i32", "id * n + lanes", "id * n + lanes < (id * n + n).min(2 * n)"),
    "a clamped start": ("i32", "(id * n).max(0) + lanes", "lanes < n"),
    "a widened product": ("i32", "(id * n) as i64 + lanes as i64", "lanes < n"),
    "a chosen start": ("i32", "(if id == 0 { 0 } else { n }) + lanes", "lanes < n"),
    "a shift": ("i32", "(id << 2) * (n / 4) + id * (n % 4) + lanes", "lanes < n"),
    "only the mask in i64": ("i64", "id * 1024 + lanes", "((id * 1024 + lanes) as i64) < n + n"),
    "a length in i64": ("i64", "id as i64 * n + lanes as i64", "(lanes as i64) < n"),
    "a length in u32": ("u32", "id as u32 * n + lanes as u32", "(lanes as u32) < n"),
    "a length in usize": ("usize", "id as usize * n + lanes as usize", "(lanes as usize) < n"),
    "a narrowed length": ("usize", "id * n as i32 + lanes", "lanes < n as i32"),
    "a carried start": (
        "i32",
        "{ let mut start = 0; for _ in 0..id { start += n; } start } + lanes",
        "lanes < n",
    ),
    "a start from a `while`": (
        "i32",
        "{ let mut start = 0; while start * start < id { start += n; } start } + lanes",
        "lanes < n",
    ),
}
"""The type of `n`, then offsets and a mask with which two programs copy `2 * n` elements."""
each_copy = pytest.mark.parametrize("name", COPIES)


def copy(name):
    dtype, offsets, mask = COPIES[name]
    body = (
        f"{START} let (at, live) = ({offsets}, Some({mask})); T::store(y + at, T::load(x + at, live), live);"
    )
    return source(f"x: *f32, y: *f32, n: {dtype}", body)


def elements_in_each_access(text, **scalars):
    function = function_of(text)
    job = Job(function, Options(optimize=False), as_ptx=True)
    ptx = (
        job.compile(judge_by_launch(leaves_for(function, (2,), **scalars))).variant.binaries[0].image.decode()
    )
    return {int(count or 1) for count in re.findall(r"(?:ld|st)\.global(?:\.v(\d))?\.b32", ptx)}


@each_copy
def test_vectors_move(name):
    assert elements_in_each_access(copy(name), n=1000) == {4}


@each_copy
@pytest.mark.parametrize("n", [1000, 1002])
def test_only_a_length_that_divides_is_hinted(launch, name, n):
    x, y, copier = integers(2048), np.full(2048, 9, np.float32), kernel(copy(name), optimize=False)
    launch(copier, (2,), x, y, n)
    np.testing.assert_array_equal(y, np.where(np.arange(2048) < 2 * n, x, 9))
    guard = copier._variants()[-1].plan.describe_guard().replace("i32(n)", "n")
    assert ("n % 4 == 0" in guard) == (n == 1000)


def test_vectors_move_along_a_widened_first_axis():
    body = """let row = T::expand_dims((T::program_id(Axis::X) * 64 + T::arange(0, 64)) as i64, 1);
    let at = row + T::arange(0, 64) as i64 * n; T::store(y + at, T::load(x + at));"""
    assert elements_in_each_access(source("x: *f32, y: *f32, n: i64", body), n=128) == {4}


def test_a_promise_about_a_loaded_start_is_used():
    body = f"""{START} let start = T::load(starts + id); let at = {{}} + lanes;
    T::store(y + at, T::load(x + at));"""
    for start, elements in (
        ("T::multiple_of(start, &[4])", 4),
        ("T::multiple_of(start, &[2])", 1),
        ("start", 1),
    ):
        text = source("x: *f32, y: *f32, starts: *i32", body.format(start))
        assert max(elements_in_each_access(text)) == elements


def test_a_start_that_a_loop_moves_by_one_is_not_aligned():
    body = f"""{START} let mut start = 0;
    for _ in 0..n {{ T::store(y + start + lanes, T::load(x + start + lanes)); start = (start + 1).min(n); }}"""
    copier = kernel(source("x: *f32, y: *f32, n: i32", body), optimize=False)
    copier[1](integers(2048), np.zeros(2048, np.float32), 4)
    assert "align_accesses" not in fired(copier)
