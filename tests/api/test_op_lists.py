"""Lists of tensors under torch: in traced launches, and in `Op`."""

import pytest
import torch
from torch import Tensor

import teenyc
from tests.ops.test_lists import SOURCE

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
KERNELS = teenyc.load(SOURCE)


def add_scaled(xs: list[Tensor], ys: list[Tensor], scale: float) -> None:
    KERNELS.axpy(xs, ys, [x.numel() for x in xs], [scale] * len(xs), 1)


def scaled(xs: list[Tensor], shift: Tensor, scale: float = 3.0) -> list[Tensor]:
    ys = [shift.expand(x.shape).clone() for x in xs]
    add_scaled(xs, ys, scale)
    return ys


def scaled_backward(grad_output, shift, scale):
    grads = [each.contiguous() for each in grad_output]
    return scaled(grads, torch.zeros_like(shift), scale), sum(each.sum() for each in grad_output)


ADD_SCALED = teenyc.Op("lists::add_scaled", add_scaled, mutates=["ys"])
SCALED = teenyc.Op("lists::scaled", scaled, scaled_backward)
WAYS = {"eager": lambda f: f, "compiled": lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)}


def ramps(device, *sizes):
    return [torch.arange(size, dtype=torch.float32, device=device) for size in sizes]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("function", [add_scaled, ADD_SCALED], ids=["launch", "op"])
def test_writes_to_a_list_are_seen_before_and_after(device, way, function):
    def step(xs, ys):
        before = ys[1] * 1
        function(xs, ys, 2.0)
        return before, ys[1] * 1

    torch.compiler.reset()
    run = WAYS[way](step)
    for sizes in ((5, 9), (7, 11)):
        xs, ys = ramps(device, *sizes), ramps(device, *sizes)
        before, after = run(xs, ys)
        torch.testing.assert_close([before, after, *ys], [xs[1], 3 * xs[1], *(3 * x for x in xs)])
        assert ys[0]._version > xs[0]._version == 0


@pytest.mark.parametrize("way", WAYS)
def test_each_member_gets_its_gradient(device, way):
    def loss(xs, shift):
        first, _, last = SCALED(xs, shift)
        return (first * first).sum() + last.sum()

    xs, shift = ramps(device, 4, 2, 3), torch.tensor(1.0, device=device, requires_grad=True)
    for x in xs[:2]:
        x.requires_grad_()
    WAYS[way](loss)(xs, shift).backward()
    assert xs[0].grad.tolist() == [6, 24, 42, 60] and xs[1].grad.tolist() == [0, 0] and xs[2].grad is None
    assert shift.grad == 2 + 8 + 14 + 20 + 3


def test_mutation_does_not_go_with_gradients(device):
    with pytest.raises(ValueError, match="cannot have a backward"):
        teenyc.Op("lists::both", add_scaled, lambda: None, mutates=["ys"])
    with pytest.raises(ValueError, match="mutates `zs`"):
        teenyc.Op("lists::unknown", add_scaled, mutates=["zs"])
    xs, ys = ramps(device, 3), [torch.nn.Parameter(torch.ones(3, device=device))]
    with pytest.raises(RuntimeError, match="under `no_grad`"):
        ADD_SCALED(xs, ys, 1.0)
    with torch.no_grad():
        ADD_SCALED(xs, ys=ys, scale=1.0)
    assert ys[0].tolist() == [1, 2, 3]


def test_strided_and_misplaced_members_are_read_one_by_one(device):
    grid, ys = torch.ones(4, 4, device=device), ramps(device, 13, 2)
    add_scaled([grid[:, 0], grid[0, :2]], ys, 1.0)
    assert ys[0][:5].tolist() == [1, 2, 3, 4, 4]
    with pytest.raises(teenyc.LaunchError, match=r"`xs\[1\]` is on meta"):
        add_scaled([grid[0], torch.ones(2, device="meta")], ys, 1.0)
