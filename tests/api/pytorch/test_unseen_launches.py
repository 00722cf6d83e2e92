"""Launches that `backward="auto"` cannot record: each is refused, and works through an Op of its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch")

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import teenyc
from teenyc.nn import functional
from tests.api.pytorch.forwards import CASES, auto, times
from tests.api.pytorch.test_auto import fresh_dynamo, matrices  # noqa: F401


def on_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def compiled(function, *args):
    return torch.compile(function, backend="aot_eager")(*args)


def reentrant(function, *args):
    return checkpoint(function, *args, use_reentrant=True)


def not_reentrant(function, *args):
    return checkpoint(function, *args, use_reentrant=False)


WAYS = {
    on_a_thread: "`product`: it ran on another thread",
    compiled: "`product`: it is in a function that is compiled inside the Op",
    reentrant: "`product`: a checkpoint would repeat it",
    not_reentrant: "`product`: a checkpoint would repeat it",
}


def op_that_calls(way, product):
    def part(a, b):
        return product(a.sin(), b + 1) * a

    def forward(a: Tensor, b: Tensor) -> Tensor:
        return way(part, a, b) + b

    return part, auto(forward)


def check_gradients(op, product=torch.mul):
    a, b = matrices()
    op(a, b).sum().backward()
    expected = torch.autograd.grad((product(a.sin(), b + 1) * a + b).sum(), (a, b))
    torch.testing.assert_close((a.grad, b.grad), expected)


@pytest.mark.parametrize("way", WAYS)
def test_a_plain_launch_is_refused_if_it_needs_a_gradient(way):
    (part, op), (a, b) = op_that_calls(way, times), matrices()
    with pytest.raises(RuntimeError, match=WAYS[way]):
        op(a, b)
    for _ in range(3):  # This leaves a fast path, or a graph that was traced outside the Op.
        way(part, a, b)
    with pytest.raises(RuntimeError, match=WAYS[way]):
        op(a, b)
    with torch.no_grad():
        torch.testing.assert_close(op(a=a, b=b), a.sin() * (b + 1) * a + b)


@pytest.mark.parametrize("way", WAYS)
def test_an_op_of_its_own_gets_the_gradient(way):
    check_gradients(op_that_calls(way, CASES["one_launch"][0])[1])


@pytest.mark.parametrize("way", [on_a_thread, reentrant, not_reentrant])
def test_launches_with_a_written_backward_are_not_refused(way):
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return times(a, b)

    def backward(grad_output, a, b):
        return times(grad_output, b), times(grad_output, a)

    check_gradients(op_that_calls(way, teenyc.Op("tests::by_hand", forward, backward))[1])


def test_a_layer_in_a_checkpoint_is_not_refused():
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return reentrant(functional.linear, x, weight)

    x, weight = (torch.randn(3, 4, requires_grad=True) for _ in range(2))
    auto(forward)(x, weight).sum().backward()
    torch.testing.assert_close((x.grad, weight.grad), torch.autograd.grad((x @ weight.T).sum(), (x, weight)))


def test_another_thread_may_launch_on_other_tensors_or_without_gradients():
    def meanwhile(function, a, b):
        assert not on_a_thread(times, *matrices()).requires_grad
        on_a_thread(torch.no_grad()(times), a, b)
        return function(a, b)

    check_gradients(op_that_calls(meanwhile, times)[1])
