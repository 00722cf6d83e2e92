"""A window's gradient is right, and takes little more work than the window, whichever of its sizes are constants."""

import math
import random
import re

import numpy as np
import pytest
import torch.nn.functional as F

from teenyc.ir import expr
from teenyc.ir.formulas import Reduce, walk
from teenyc.passes.gradients.formulas import steps
from tests.devices import launch_natively, launch_on_cpu
from tests.passes.gradients.harness import Case, check, has_atomics, plan_of

BODY = """let (row, plane, column) = (T::program_id(Axis::X), T::program_id(Axis::Y), T::arange(0, 64));
let mut total = T::zeros::<D>(&[64]);
for a in 0..size { for b in 0..size {
    let (u, v) = (row * step + a * gap - pad, column * step + b * gap - pad);
    let live = (column < columns) & (pad == 0 || (u >= 0 && u < height)) & ((v >= 0) & (v < width) | (pad == 0));
    total += T::load(x + (plane * height + u) * width + v, Some(live)) * T::load(w + a * size + b);
} }
T::store(y + (plane * rows + row) * columns + column, total, Some(column < columns));"""
PLANES = 2


def convolution(arguments, height, width, size, step=1, gap=1, pad=0):
    """Each size is a literal in the source, unless `arguments` names it."""
    rows, columns = ((side + 2 * pad - gap * (size - 1) - 1) // step + 1 for side in (height, width))
    sizes = {"height": height, "width": width, "rows": rows, "columns": columns, "size": size}
    sizes |= {"step": step, "gap": gap, "pad": pad}
    literals = "|".join(name for name in sizes if name not in arguments)
    return Case(
        re.sub(rf"(?<!_)\b({literals})\b", lambda name: str(sizes[name[0]]), BODY),
        {"x": (PLANES, 1, height, width), "w": (1, 1, size, size)},
        lambda x, w: F.conv2d(x, w, stride=step, padding=pad, dilation=gap),
        (rows, PLANES),
        {name: sizes[name] for name in arguments},
    )


def random_convolution(seed):
    rng = random.Random(seed)
    size, step, gap = rng.choice([1, 2, 3, 7, 9]), rng.choice([1, 1, 2, 8]), rng.choice([1, 1, 2, 8])
    gap = gap if size <= 3 else 1
    sides = [gap * (size - 1) + rng.choice([1, 3, 8, 16, 30]) for _ in range(2)]
    arguments = [name for name in ("height", "width", "rows", "columns", "size") if rng.random() < 0.4]
    return convolution(arguments, *sides, size, step, gap, rng.choice([0, 0, 1, 4]))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(24))
def test_any_mix_of_constants_and_arguments_gives_the_gradient(seed):
    check(random_convolution(seed), (launch_natively, launch_on_cpu)[seed % 2], overwrite=seed % 3 == 0)


@pytest.fixture
def gathered_sums(monkeypatch):
    """The sums in the gathers that the compiler builds."""
    found = []

    def noting(*arguments, gathered=steps.gathered):
        made = gathered(*arguments)
        found.extend(term for term in walk([made.value]) if isinstance(term, Reduce))
        return made

    monkeypatch.setattr(steps, "gathered", noting)
    return found


@pytest.mark.parametrize("arguments", [[], ["size"], ["height", "width", "rows", "columns", "size"]], ids=str)
@pytest.mark.parametrize("pad", [0, 1])
def test_an_element_gathers_from_no_more_points_than_the_window_has(gathered_sums, arguments, pad):
    case = convolution(arguments, 40, 50, 3, pad=pad)
    assert not has_atomics(check(case, launch_on_cpu))
    leaves = {expr.arg(name): value for name, value in case.others.items()}
    (total,) = gathered_sums
    assert math.prod(expr.evaluate(index.extent, leaves) for index in total.over) == 9


def test_masked_rows_of_a_constant_length_are_not_searched_for(gathered_sums):
    body = """let (r, j) = (T::program_id(Axis::X), T::arange(0, 16));
    let mut total = T::zeros::<D>(&[16]);
    for t in 0..40 { total += T::load(x + (r * 40 + t) * 16 + j, Some(t < T::load(lengths + r))); }
    T::store(y + r * 16 + j, total);"""
    lengths = np.array([3, 0, 40], np.int32)
    live = (np.arange(40) < lengths[:, None])[..., None]
    case = Case(body, {"x": (3, 40, 16)}, lambda x: (x * x.new_tensor(live)).sum(1), 3, {"lengths": lengths})
    assert not has_atomics(check(case, launch_on_cpu))
    assert not gathered_sums


def test_a_gather_that_would_mostly_search_is_a_scatter():
    body = """let j = T::arange(0, 64);
    T::store(y + T::program_id(Axis::X) * 64 + j, T::load(x + T::program_id(Axis::X) * 3 + j * 5));"""
    at = np.arange(100)[:, None] * 3 + np.arange(64) * 5
    assert has_atomics(check(Case(body, {"x": (4000,)}, lambda x: x[at], 100), launch_on_cpu))


CLAMPED = """let (row, column) = (T::program_id(Axis::X), T::arange(0, 4));
let mut total = T::full::<D>(&[4], FIRST);
for u in (row * 2 - 1).max(0)..(row * 2 + 2).min(height) { for b in 0..3 {
    let v = column * 2 + b - 1;
    let tap = T::load(x + u * 7 + v, Some((v >= 0) & (v < 7)), Some(FIRST));
    total = NEXT;
} }
T::store(y + row * 4 + column, total * total);"""


@pytest.mark.parametrize(
    ("first", "following", "padding", "combine"),
    [
        ("D::NEG_INFINITY", "T::maximum(total, tap)", -math.inf, lambda windows: windows.amax((2, 3))),
        ("0.0", "total + tap * tap", 0, lambda windows: windows.square().sum((2, 3))),
    ],
    ids=["a maximum with ties", "a sum"],
)
def test_a_window_that_is_clamped_to_the_image_is_scattered_in_one_step(
    first, following, padding, combine, launch
):
    def pooled(x):
        return combine(F.pad(x, (1, 1, 1, 1), value=padding).unfold(0, 3, 2).unfold(1, 3, 2)).square()

    levels = np.random.default_rng(0).integers(1, 4, (9, 7)).astype(float)
    body = CLAMPED.replace("FIRST", first).replace("NEXT", following)
    plan = plan_of(check(Case(body, {"x": levels}, pooled, 5, {"height": 9}), launch))
    assert len(plan.steps) == 1 and not plan.scratch and " for " not in plan.steps[0].ir
