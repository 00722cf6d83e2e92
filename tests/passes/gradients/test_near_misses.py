"""Kernels that look like ones with a short cut to their gradient, but have none."""

import numpy as np
import pytest
import torch

from tests.devices import launch_on_cpu
from tests.passes.gradients.cases import ATTENTION, EIGHT, KEPT, ROW
from tests.passes.gradients.harness import Case, check, plan_of

GUARD = "T::where_(total == 0.0, 1.0, total)"
UNSEEN = f"{EIGHT} let top = T::max(v); let total = T::sum(T::where_(j < n, T::exp(v - top), 0.0));"

CASES = {
    "a total under each trip's old maximum": Case(
        """let (mut top, mut total) = (T::zeros::<D>(&[]), T::zeros::<D>(&[]));
        for t in 0..n { let v = T::load(x + t); total += T::exp(v - top); top = T::maximum(top, v); }
        T::store(y, top + T::log(total));""",
        {"x": [1.0, 3, 2]}, lambda x: x[1:2] + torch.stack([x[0], x[1] - x[0], x[2] - x[1]]).logsumexp(0), 1, {"n": 3},
    ),
    "a tiny multiple of a maximum": Case(
        f"{EIGHT} T::store(y + j, T::exp(v) + T::max(v) * 1e-15 * 1e15);", {"x": (8,)}, lambda x: x.exp() + x.max()
    ),
    "a stand-in for masked scores": Case(
        f"""{EIGHT} let top = T::max(v); let gap = T::where_(j < 5, v, D::NEG_INFINITY) - top;
        T::store(y + j, T::exp(T::where_(gap == D::NEG_INFINITY, 0.0, gap) + top));""",
        {"x": (8,)}, lambda x: torch.cat([x[:5], x.max().expand(3)]).exp(),
    ),
    "the logarithm of a stand-in": Case(
        f"{UNSEEN} T::store(y, top + T::log({GUARD}));", {"x": (8,)}, lambda x: x.amax(0, True), 1, {"n": 0}
    ),
    "a quotient by a stand-in": Case(
        f"{UNSEEN} T::store(y + j, T::exp(v - top) / {GUARD});", {"x": (8,)}, lambda x: (x - x.max()).exp(), 1, {"n": 0}
    ),
    "a root of masked lanes": Case(
        "let j = T::arange(0, 8); T::store(y, T::sum(T::sqrt(T::load(x + j, Some(j < 3)) * T::load(s))));",
        {"x": [1.0, 2, 3], "s": [2.0]}, lambda x, s: (x * s).sqrt().sum(0, True),
    ),
    "a scale within masked lanes that are NaN": Case(
        """let j = T::arange(0, 8); let v = T::load(x + j, Some(j < 3), Some(D::NAN)) * T::load(w);
        T::store(y, T::sum(T::where_(j < 3, T::exp2(v * scale as D), 0.0)));""",
        {"x": (3,), "w": (1,)}, lambda x, w: (x * w * 0.5).exp2().sum(0, True), 1, {"scale": 0.5},
    ),
    "a scale on an exponential that overflows": Case(
        "let j = T::arange(0, 2); T::store(y + j, 1.0 / (T::exp(T::load(x + j) * scale as D) * scale as D));",
        {"x": [1.0, 4000.0]}, lambda x: (-x * 0.5).exp() / 0.5, 1, {"scale": 0.5},
    ),
    "rows of a product that are NaN and unused": Case(
        """let j = T::arange(0, 16); let at = j[(.., None)] * 16 + j;
        let rows = T::dot::<D, D>(T::log(T::load(x + at)), T::load(w + at));
        T::store(y + at, T::where_(j[(.., None)] % 2 == 0, rows, 0.0));""",
        {"x": [[2.0] * 16, [-1.0] * 16] * 8, "w": (16, 16)}, lambda x, w: x.abs().log() @ w * (x > 0),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("disable", [(), "schedule_formulas"])
def test_the_gradient_is_torchs(name, disable):
    check(CASES[name], launch_on_cpu, disable=disable)


def test_picks_from_rows_whose_last_is_short():
    body, picks = (
        f"{ROW} T::store(y + r, T::load(x + r * n + T::load(picks + r)));",
        np.array([4, 0, 1], np.int32),
    )
    case = Case(body, {"x": (12,)}, lambda x: x[[4, 5, 11]], 3, {"picks": picks, "n": 5})
    check(case, launch_on_cpu, overwrite=True)


def test_attention_that_guards_its_total_still_keeps_nothing():
    body = ATTENTION.replace("acc / total", f"acc / {GUARD}")
    assert body != ATTENTION
    assert not plan_of(check(Case(**vars(KEPT["attention"]) | {"body": body}), launch_on_cpu)).scratch


def test_a_maximum_finds_its_element_though_sums_round_by_their_order(launch):
    body = f"""{ROW} let j = T::arange(0, 512); let live = Some(j < n); let v = T::load(x + r * n + j, live);
    let centred = (v - T::sum(v)) * T::load(w + j, live);
    T::store(y + r, T::max(T::where_(j < n, centred, D::NEG_INFINITY)));"""

    def reference(x, w):
        return ((x - x.sum(1, True)) * w).amax(1)

    check(Case(body, {"x": (40, 300), "w": (300,)}, reference, 40, {"n": 300}), launch, np.float32)


def test_programs_that_share_what_they_do_not_update():
    """Each load reads an element once, but neighbouring programs read one of the first five."""
    body = f"{ROW} T::store(x + 5 + r, T::load(x + r) * 2.0 + T::load(x + r + 1));"
    case = Case(body, {"x": (9,)}, lambda x: {"x": torch.cat([x[:5], 2 * x[:4] + x[1:5]])}, 4)
    assert any("kind=add" in step.ir for step in plan_of(check(case, launch_on_cpu)).steps)
