"""Outputs and gradients of the layers, against torch."""

import functools
import itertools

import pytest
import torch
from torch.nn.functional import linear as torch_linear

from teenyc import nn
from teenyc.nn import _operators, functional
from tests.nn.comparing import (
    DEVICES,
    DTYPES,
    assert_as_accurate,
    assert_matches,
    error,
    mlp_inputs,
    random,
    results,
    tf32,
    torch_channel_bias,
    torch_mlp,
)

on_each_device = pytest.mark.parametrize("device", DEVICES)
in_each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def column_major(tensor):
    return tensor.mT.contiguous().mT


def gapped(tensor):
    """Every other element of a larger tensor, from an address that is not aligned."""
    return torch.stack([tensor, tensor], -1)[..., 1]


def broadcast(tensor):
    return tensor[:1].expand(tensor.shape)


@on_each_device
@in_each_dtype
def test_linear(device, dtype):
    for leading, inputs, outputs in ((3, 23), 37, 71), ((72,), 136, 80):
        tensors = random((*leading, inputs), (outputs, inputs), outputs, dtype=dtype, device=device)
        assert_matches(functional.linear, torch_linear, tensors)


@on_each_device
@pytest.mark.parametrize("shape", [(0, 5, 7), (4, 0, 7), (4, 5, 0), (1, 1, 1), (1100, 5, 7)], ids=str)
def test_linear_with_extreme_sizes(device, shape):
    tokens, inputs, outputs = shape
    assert_matches(
        functional.linear, torch_linear, random((tokens, inputs), (outputs, inputs), outputs, device=device)
    )


@on_each_device
def test_linear_of_a_vector_with_no_bias(device):
    assert_matches(functional.linear, torch_linear, [*random(37, (71, 37), device=device), None])


@on_each_device
@pytest.mark.parametrize("arrange", [column_major, gapped, broadcast])
def test_any_strides(device, arrange):
    x, w1, b1, w2, b2 = mlp_inputs((40,), 24, 72, dtype=torch.bfloat16, device=device)
    x, w1, b1, w2, b2 = arrange(x), arrange(w1), gapped(b1), arrange(w2), gapped(b2)
    assert_matches(functional.linear, torch_linear, [x, w1, b1], arrange)
    assert_matches(functional.linear, torch_linear, [x.view(5, 8, 24).transpose(0, 1), w1, b1], arrange)
    assert_matches(functional.mlp, torch_mlp, [x, w1, b1, w2, b2], arrange)
    assert_matches(functional.channel_bias, torch_channel_bias, [x, b2], arrange)


@on_each_device
@in_each_dtype
@pytest.mark.parametrize("approximate", ["tanh", "none"])
def test_mlp(device, dtype, approximate):
    ours, theirs = (functools.partial(each, approximate=approximate) for each in (functional.mlp, torch_mlp))
    assert_matches(ours, theirs, mlp_inputs((3, 23), 37, 71, dtype=dtype, device=device))


@on_each_device
def test_mlp_with_no_tokens_or_no_biases(device):
    assert_matches(functional.mlp, torch_mlp, mlp_inputs((0,), 37, 71, device=device))
    x, w1, _, w2, _ = mlp_inputs((), 37, 71, device=device)
    assert_matches(functional.mlp, torch_mlp, [x, w1, None, w2, None])


@on_each_device
@pytest.mark.parametrize("approximate", ["tanh", "none", "fast"])
def test_gelu_over_its_whole_range(device, approximate):
    x = torch.cat([torch.linspace(-12, 12, 997), torch.tensor([-1e4, -100, 0, 100, 1e4])]).to(device)[:, None]
    one = torch.ones(1, 1, device=device)
    form = "none" if approximate == "none" else "tanh"
    ours = results(lambda x: functional.mlp(x, one, None, one, None, approximate), [x])
    exact = results(lambda x: torch.nn.functional.gelu(x, approximate=form), [x.double()])
    for mine, truth in zip(ours, exact, strict=True):
        torch.testing.assert_close(
            mine.double(), truth, rtol=1e-6, atol=2e-3 if approximate == "fast" else 1e-5
        )


@on_each_device
@pytest.mark.parametrize("one_node_up_to", [0, 10**6])
def test_each_gradient_of_the_mlp_alone(monkeypatch, device, one_node_up_to):
    monkeypatch.setattr(_operators, "_SMALL_HIDDEN_LAYER", one_node_up_to)
    inputs = mlp_inputs((3, 23), 37, 71, device=device)
    _, *expected = results(torch_mlp, inputs)
    for index, wanted in enumerate(expected):
        others = inputs[:index], inputs[index + 1 :]
        _, alone = results(lambda leaf, o=others: functional.mlp(*o[0], leaf, *o[1]), [inputs[index]])
        assert error(alone, wanted) < 1e-5
    assert error(functional.mlp(*inputs), torch_mlp(*inputs)) < 1e-5


@on_each_device
def test_a_retained_graph_gives_the_same_gradients_again(device):
    leaves = [each.requires_grad_() for each in mlp_inputs((3, 23), 37, 71, device=device)]
    loss = functional.mlp(*leaves).relu_().sum()
    first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@on_each_device
@in_each_dtype
@pytest.mark.parametrize(
    "shape",
    [
        (70, 33),
        (3, 37, 5, 7),
        (2, 19, 4201),
        (130, 21, 3, 3),
        (3, 70, 1000),
        (300, 3, 35),
        (0, 5, 3),
        (0, 2, 5000),
        (2, 5, 0),
    ],
    ids=str,
)
def test_channel_bias(device, dtype, shape):
    def channels_last(tensor):
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)

    x, bias = random(shape, shape[1], dtype=dtype, device=device)
    for arrange in torch.clone, channels_last:
        assert_matches(functional.channel_bias, torch_channel_bias, [arrange(x), bias], arrange)
        assert functional.channel_bias(arrange(x), bias).stride() == arrange(x).stride() or not x.numel()


@on_each_device
@pytest.mark.parametrize("shape", [(1, 1, 2**21 + 5), (9000, 1, 512), (20, 1024, 420)], ids=str)
def test_the_bias_gradient_of_a_large_input(device, shape):
    """One long run, many short ones, and channels enough to fill the card."""
    x, bias = random(shape, shape[1], device=device)
    (grad,) = torch.autograd.grad(functional.channel_bias(x, bias.requires_grad_()), bias, x + 1)
    assert error(grad, (x + 1).double().sum((0, 2))) < 1e-6


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_bias_gradient_of_an_input_too_large_to_schedule(device, dtype, monkeypatch):
    monkeypatch.setattr("teenyc.nn._channels._MOST_SCHEDULED", 0)
    assert_matches(
        functional.channel_bias, torch_channel_bias, random((5, 7, 300), 7, dtype=dtype, device=device)
    )


@on_each_device
def test_flatten_of_every_permutation(device):
    (x,) = random((2, 3, 9, 70), device=device)
    for order in itertools.permutations(range(4)):
        for ours, theirs in zip(
            *(results(f, [x.permute(order)]) for f in (nn.Flatten(), torch.nn.Flatten())), strict=True
        ):
            assert torch.equal(ours, theirs)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_flatten_of_other_strides(device, dtype):
    x = torch.arange(4 * 4 * 4 * 4 * 70, device=device).remainder(251).to(dtype).view(4, 4, 4, 4, 70)
    for view in x[1::2, ::2, 1:, ::3, 1::3], x[0, 0, 0, 0, ::2], x[0, :, :1, 0].expand(4, 5, 70), x[:0].mT, x:
        for start, end in (0, -1), (-1, -1), (0, view.dim() // 2):
            flat = functional.flatten(view, start, end)
            assert flat.is_contiguous() and torch.equal(flat, view.flatten(start, end))
    assert functional.flatten(x).data_ptr() == x.data_ptr()


@on_each_device
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_autocast(device, dtype):
    def ours(x, w1, b1, w2, b2):
        return functional.channel_bias(functional.linear(functional.mlp(x, w1, b1, w2, b2), w1), b1)

    def theirs(x, w1, b1, w2, b2):
        return torch_linear(torch_mlp(x, w1, b1, w2, b2), w1, b1)

    inputs = mlp_inputs((69,), 37, 71, device=device)
    exact = results(theirs, [each.double() for each in inputs])
    found = [results(torch.autocast(device, dtype)(function), inputs) for function in (ours, theirs)]
    assert found[0][0].dtype == dtype
    assert_as_accurate(*found, exact)


def test_modules_start_and_save_like_those_of_torch():
    def built(linear, mlp):
        torch.manual_seed(0)
        return torch.nn.Sequential(linear(5, 7, bias=False), mlp()).state_dict()

    def two_linears():
        return torch.nn.ModuleDict({"fc1": torch.nn.Linear(7, 28), "fc2": torch.nn.Linear(28, 7)})

    torch.testing.assert_close(
        built(nn.Linear, lambda: nn.MLP(7)), built(torch.nn.Linear, two_linears), rtol=0, atol=0
    )
    assert nn.ChannelBias(3).state_dict()["bias"].tolist() == [0, 0, 0]


# They get different schedules. Up to 1,000 tokens, gradients share a launch.
LARGE = [
    (4100, 1032, 2056),
    (2052, 2056, 4104),
    (1000, 520, 1544),
    (1000, 520, 904),
    (515, 263, 1031),
    (1000, 512, 2048),
    (333, 512, 512),
]


@pytest.mark.gpu
@in_each_dtype
@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_large_products(dtype, shape):
    inputs = mlp_inputs(shape[:1], *shape[1:], dtype=dtype, device="cuda")
    assert_matches(functional.linear, torch_linear, inputs[:3])
    assert_matches(functional.mlp, torch_mlp, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_tf32_follows_the_setting_of_torch(shape):
    inputs = mlp_inputs(shape[:1], *shape[1:], device="cuda")
    precise = functional.linear(*inputs[:3])
    with tf32():
        assert error(functional.linear(*inputs[:3]), precise) > 1e-5
        assert_matches(functional.linear, torch_linear, inputs[:3], factor=3)
        assert_matches(functional.mlp, torch_mlp, inputs, factor=3)


@pytest.mark.gpu
def test_fast_gelu_is_close_to_the_tanh_form():
    inputs = mlp_inputs((515,), 263, 1031, device="cuda")
    fast, exact = (
        results(functools.partial(functional.mlp, approximate=each), inputs) for each in ("fast", "tanh")
    )
    assert all(error(*pair) < 2e-3 for pair in zip(fast, exact, strict=True))
    assert not torch.equal(fast[0], exact[0])


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    x = torch.zeros(33, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    x[-1, -2, -1] = 1
    bias = torch.arange(8192, device="cuda").remainder(100).bfloat16().requires_grad_()
    y = functional.channel_bias(x, bias)
    assert torch.equal(y[-1], x[-1] + bias[:, None])
    assert torch.autograd.grad(y, bias, x)[0].nonzero().tolist() == [[8190]]
    assert torch.equal(functional.flatten(x.mT, 1)[-1], x[-1].T.flatten())
    assert functional.linear(x, torch.ones_like(x[0, :8]))[-1].sum(1).nonzero().tolist() == [[8190]]
