"""The functions that work on the caller's buffers."""

import contextlib

import pytest
import torch
from torch.nn.functional import gelu, linear

from teenyc import nn
from tests.nn.comparing import DEVICES, DTYPES, assert_as_accurate, error, mlp_inputs, random, tf32


def poisoned(like, *shapes):
    return [like.new_full(shape, torch.nan) for shape in shapes]


def torch_forward(x, w1, b1, w2, b2):
    hidden = gelu(linear(x, w1, b1), approximate="tanh")
    return hidden, linear(hidden, w2, b2)


def torch_backward(dy, x, w, db):
    return dy @ w, dy.T @ x, db + dy.sum(0)


def doubled(tensors):
    return [each.double() for each in tensors]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_forward(device, dtype):
    inputs = mlp_inputs((69,), 37, 148, dtype=dtype, device=device)
    exact, fast = (poisoned(inputs[0], (69, 148), (69, 37)) for _ in range(2))
    nn.mlp_token_parallel_exact(*inputs, *exact)
    nn.mlp_token_parallel(*inputs, *fast)
    assert_as_accurate(exact, torch_forward(*inputs), torch_forward(*doubled(inputs)))
    assert all(error(*pair) < 2e-3 for pair in zip(fast, exact, strict=True))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_backward_adds_only_to_the_bias_gradient(device, dtype):
    for function, tokens in (nn.fc1_backward_kernel, 531), (nn.fc2_backward_kernel, 0):
        inputs = random((tokens, 71), (tokens, 37), (71, 37), 71, dtype=dtype, device=device)
        found = [*poisoned(inputs[0], (tokens, 37), (71, 37)), inputs[3].clone()]
        function(*inputs[:3], *found)
        assert_as_accurate(found, torch_backward(*inputs), torch_backward(*doubled(inputs)))


@pytest.mark.parametrize("device", DEVICES)
def test_in_a_compiled_function(device):
    inputs = mlp_inputs((69,), 37, 148, device=device)
    found = poisoned(inputs[0], (69, 148), (69, 37))
    torch.compile(nn.mlp_token_parallel_exact, backend="aot_eager", fullgraph=True)(*inputs, *found)
    torch.testing.assert_close(found, torch_forward(*inputs))


def test_bad_buffers_are_refused_before_any_is_written():
    inputs = mlp_inputs((4,), 3, 12)
    hidden, y = poisoned(inputs[0], (4, 12), (4, 3))
    for output, message in [
        (y[:3], r"`output` must have shape \[4, 3\]"),
        (y.half(), "`output` has dtype torch.float16"),
        (y.T.contiguous().T, "`output` must be contiguous"),
        (inputs[0], "`output` is written, so it must not overlap `input`"),
        (hidden[3].view(4, 3), "must not overlap `output`"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            nn.mlp_token_parallel(*inputs, hidden, output)
        assert hidden.isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
def test_no_allocation_and_the_same_bits(precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    inputs = x, w1, b1, _, _ = mlp_inputs((4096,), 512, 2048, dtype=dtype, device="cuda")
    (dy,) = random((4096, 2048), dtype=dtype, device="cuda")

    def run():
        buffers = [*poisoned(x, dy.shape, x.shape, x.shape, w1.shape), b1.clone()]
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        nn.mlp_token_parallel_exact(*inputs, *buffers[:2])
        nn.fc1_backward_kernel(dy, x, w1, *buffers[2:])
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        return buffers

    def expected(convert):
        return [*torch_forward(*convert(inputs)), *torch_backward(*convert([dy, x, w1, b1]))]

    with tf32() if precision == "tf32" else contextlib.nullcontext():
        first = run()
        assert all(all(map(torch.equal, run(), first)) for _ in range(5))
        assert_as_accurate(first, expected(list), expected(doubled))
