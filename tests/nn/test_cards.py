"""Every layer fits every card, and is compiled as planned. `python -m tests.nn.cards` tries many more cases."""

import itertools

import pytest
import torch

from teenyc.ir.targets import CARDS
from tests.nn import cards
from tests.nn.cards import PRECISIONS, SHAPES, launches_on

FAMILIES = [(75,), (86, 80, 89, 87), (90,), (100, 103), (120, 121)]
"""Cards that get the same tiles and instructions. They take turns, and the first has the least shared memory."""
NARROW_CASES = [
    ("large", "tf32"),
    ("large, short sums", "bf16"),
    ("small, odd", "tf32"),
    ("small, odd", "f16"),
    ("small", "f32"),
]
ROOMY_CASES = [
    ("large, odd throughout", "tf32"),
    ("large, odd inputs", "f16"),
    ("medium", "tf32"),
    ("narrow", "bf16"),
    ("a wave of tiles", "bf16"),
]
PRODUCTS = ("matmul", "linear_gradients", "gelu_gradients")
on_each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: f"sm_{family[0]}")


def is_roomy(family):
    return family[0] in (90, 100)


def one_of_each(launches):
    """The same consts with other strides take about as much memory."""
    return {(each.code, each.config): each for each in launches}.values()


def test_the_families_hold_every_card():
    assert sorted(itertools.chain(*FAMILIES)) == sorted(CARDS)
    assert all(
        CARDS[first].shared_bytes <= CARDS[other].shared_bytes for first, *rest in FAMILIES for other in rest
    )


@on_each_family
def test_the_products_of_each_size_and_precision(family):
    products, turns = [], itertools.cycle(family)
    for size, precision in NARROW_CASES + ROOMY_CASES * is_roomy(family):
        with launches_on(
            family[0] if size in ("large", "large, short sums") else next(turns), precision
        ) as launches:
            cards.run_mlp(
                PRECISIONS[precision], SHAPES[size], {"bf16": "fast", "f32": "none"}.get(precision, "tanh")
            )
        products += [each for each in one_of_each(launches) if each.code.name.startswith(PRODUCTS)]
    assert [fault for each in products for fault in each.faults(as_ptx=True)] == []


@on_each_family
def test_the_other_kernels(family):
    """These go through ptxas too."""
    with launches_on(family[-1], "tf32") as launches:
        cards.run_bias_and_flatten(torch.bfloat16, (8, 64, 50176))
        cards.run_bias_and_flatten(torch.bfloat16, (70, 33))
        cards.run_muon(torch.float32, (4096, 4096))
        cards.run_on_buffers(torch.float32, SHAPES["small"])
    by_name = {each.code.name: each for each in reversed(launches)}
    assert len(by_name) == 13
    assert [fault for each in by_name.values() for fault in each.faults(as_ptx=False)] == []


def test_an_ieee_product_still_sums_each_step_apart():
    with launches_on(90, "f32") as launches:
        cards.run_linear(torch.float32, SHAPES["medium"])
    plan = launches[0].planned.variant.plan
    assert "schedule_formulas" in plan.passes and any("fma" in step.ir for step in plan.steps)


def test_every_plain_kernel_gets_the_compilers_schedule():
    with launches_on(90, "bf16") as launches:
        cards.run_mlp(torch.bfloat16, SHAPES["large, odd throughout"], "fast")
        cards.run_bias_and_flatten(torch.bfloat16, (8, 64, 50176))
        cards.run_bias_and_flatten(torch.bfloat16, (4096, 256))
        cards.run_muon(torch.float32, (3072, 768))
    scheduled = {each.code.name: "schedule_formulas" in each.planned.variant.plan.passes for each in launches}
    assert len(scheduled) == 14
    assert {name for name in scheduled if not scheduled[name]} == {"gram", "quadratic"}
