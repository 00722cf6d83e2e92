"""What keeps a small step short on the host: few launches and nodes, few variants, and nothing kept for a size."""

import functools
import gc
import itertools
import sys

import pytest
import torch
from torch.nn.functional import linear as torch_linear

from teenyc import nn
from teenyc.nn import _operators, _products, functional
from teenyc.runtime.kernel import Kernel
from tests.nn import cards
from tests.nn.comparing import DEVICES, DTYPES, assert_matches, mlp_inputs, random, results, torch_mlp


@pytest.fixture
def launched(monkeypatch):
    """Gains the name and consts of each launch."""
    launches, with_grid = [], Kernel.__getitem__

    def launch(kernel, grid, *arguments, **consts):
        launches.append((kernel.__name__, consts))
        with_grid(kernel, grid)(*arguments, **consts)

    monkeypatch.setattr(Kernel, "__getitem__", lambda *given: functools.partial(launch, *given))
    return launches


@pytest.fixture
def skipped(monkeypatch):
    """Gains the name of each launch, and runs none."""
    names = []
    monkeypatch.setattr(
        Kernel, "__getitem__", lambda kernel, _: lambda *_, **__: names.append(kernel.__name__)
    )
    return names


def step(module, tokens):
    (x,) = cards.leaves_of(next(module.parameters()).dtype, (tokens, 512))
    cards.differentiate(module(x), [x, *module.parameters()])


@pytest.mark.parametrize("tokens", [64, 333, 1000])
@pytest.mark.parametrize(("layer", "count"), [("linear", 2), ("mlp", 5)])
@pytest.mark.parametrize("precision", ["bf16", "f32", "tf32"])
def test_the_launches_of_a_small_step(skipped, monkeypatch, layer, precision, count, tokens):
    monkeypatch.setattr(_products, "_uses_tf32", lambda tensor: precision == "tf32")
    module = nn.Linear(512, 512) if layer == "linear" else nn.MLP(512)
    step(module.to(cards.PRECISIONS[precision]), tokens)
    assert len(skipped) == count


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_set_of_gradients_in_one_launch(launched, device, dtype):
    x, weight, bias = random((300, 72), (136, 72), 136, dtype=dtype, device=device)
    for wants_dx, has_bias in itertools.product([False, True], repeat=2):
        layers = (functional.linear, torch_linear)
        layers = layers if wants_dx else [lambda *rest, f=f: f(x.to(rest[0].dtype), *rest) for f in layers]
        assert_matches(*layers, [*[x] * wants_dx, weight, bias if has_bias else None])
        name, consts = launched[-1]
        assert (name, consts["DX"], consts["DB"]) == ("linear_gradients", wants_dx, has_bias)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(300, 72, 136), (261, 37, 135)], ids=str)
def test_a_large_hidden_layer_sums_its_gradient_as_it_makes_it(launched, monkeypatch, device, shape):
    monkeypatch.setattr(_products, "_MANY_ELEMENTS", 1000)
    inputs = mlp_inputs(shape[:1], *shape[1:], dtype=torch.bfloat16, device=device)
    assert_matches(functional.mlp, torch_mlp, inputs)
    assert [name for name, _ in launched[-3:]] == ["gelu_gradients", "column_sums", "linear_gradients"]


def test_a_larger_layer_gets_a_launch_for_each_gradient(skipped):
    step(nn.Linear(512, 4096), 1000)
    assert skipped == ["matmul"] * 3 + ["column_sums"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [69, 1100])
def test_an_mlp_gives_the_same_bits_as_one_node_and_as_two(monkeypatch, device, tokens):
    inputs, found = mlp_inputs((tokens,), 37, 71, device=device), {}
    assert_matches(functional.mlp, torch_mlp, inputs)
    for limit in tokens * 71, tokens * 71 - 1:
        monkeypatch.setattr(_operators, "_SMALL_HIDDEN_LAYER", limit)
        output = functional.mlp(inputs[0].detach().requires_grad_(), *inputs[1:])
        found[output.grad_fn.name()] = results(functional.mlp, inputs)
    torch.testing.assert_close(found["mlpBackward"], found["mlp_second_layerBackward"], rtol=0, atol=0)


def test_batch_sizes_share_a_few_variants():
    model = torch.nn.Sequential(nn.Linear(512, 512), nn.MLP(512)).bfloat16()
    with cards.launches_on(90, "bf16") as variants:
        for tokens in 64, 65, *range(129, 1001, 64):
            step(model, tokens)
        known = len(variants)
        for tokens in range(66, 1001, 7):
            step(model, tokens)
    assert len(variants) == known <= 20


def test_the_layers_keep_nothing_for_a_size(skipped):
    model, blocks = torch.nn.Sequential(nn.Linear(512, 8), nn.MLP(8), nn.ChannelBias(8)).bfloat16(), []
    for sizes in range(1, 2000, 20), range(2, 2000, 4):
        for tokens in sizes:
            step(model, tokens)
        gc.collect()
        sys._clear_type_cache()  # It holds the names of attributes that C code has asked for.
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 100
