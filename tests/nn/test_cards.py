"""Every layer fits every card, and is compiled as planned. `python -m tests.nn.cards` tries many more cases."""

import itertools

import pytest
import torch

from teenyc.ir.targets import CARDS
from tests.nn import cards
from tests.nn.cards import PRECISIONS, SHAPES, launches_on

FAMILIES = [(75,), (86, 80, 89, 87), (90,), (100, 103), (120, 121)]
"""Cards that get the same tiles and instructions. The first has the least shared memory."""
CASES = [
    (75, "large, short sums", "bf16"),
    (75, "small", "f32"),
    (86, "large", "tf32"),
    (89, "small, odd", "f16"),
    (90, "large", "tf32"),
    (90, "large, odd inputs", "f16"),
    (100, "large, short sums", "bf16"),
    (120, "large, short sums", "f16"),
    (121, "small, odd", "tf32"),
]
"""The card with the least room in each family has a large one."""
PRODUCTS = ("matmul", "linear_gradients", "gelu_gradients")


def one_of_each(launches):
    """The same consts with other strides take about as much memory."""
    return {(each.code, each.config): each for each in launches}.values()


def test_the_families_hold_every_card():
    assert sorted(itertools.chain(*FAMILIES)) == sorted(CARDS)
    assert all(
        CARDS[first].shared_bytes <= CARDS[other].shared_bytes for first, *rest in FAMILIES for other in rest
    )


@pytest.mark.parametrize(("arch", "size", "precision"), CASES)
def test_the_products_of_an_mlp(arch, size, precision):
    with launches_on(arch, precision) as launches:
        cards.run_mlp(
            PRECISIONS[precision], SHAPES[size], {"bf16": "fast", "f32": "none"}.get(precision, "tanh")
        )
    products = [each for each in one_of_each(launches) if each.code.name.startswith(PRODUCTS)]
    assert products and [fault for each in products for fault in each.faults(as_ptx=True)] == []


@pytest.mark.parametrize("turn", range(len(FAMILIES)), ids=lambda turn: f"sm_{FAMILIES[turn][-1]}")
def test_the_other_kernels(turn):
    """The families share them out, and they go through ptxas too. Those with tiles of their own are the
    likeliest not to fit, so they also meet a card with little room, and one with TMA."""
    with launches_on(FAMILIES[turn][-1], "tf32") as launches:
        cards.run_bias_and_flatten(torch.bfloat16, (8, 64, 50176))
        cards.run_bias_and_flatten(torch.bfloat16, (70, 33))
        cards.run_muon(torch.float32, (4096, 4096))
        cards.run_on_buffers(torch.float32, SHAPES["small"])
    by_name = {each.code.name: each for each in reversed(launches)}
    assert len(by_name) == 13
    own_tiles = [by_name.pop(name) for name in ("gram", "quadratic")]
    chosen = [*by_name.values()][turn :: len(FAMILIES)] + own_tiles * (FAMILIES[turn][-1] in (90, 121))
    assert [fault for each in chosen for fault in each.faults(as_ptx=False)] == []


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
    assert {name for name in scheduled if not scheduled[name]} == {"gram", "quadratic", "add_bias_vjp"}
    # A derived kernel is scheduled as it is derived. On the forward kernel's tiles it would need atomics.
    (derived,) = (each.planned.variant.plan for each in launches if each.code.name == "add_bias_vjp")
    assert not any(" atomic " in step.ir for step in derived.steps)
