"""A layer that has been called often enough to be replayed gives the bits that its host function gives."""

import contextlib

import pytest
import torch

from teenyc.nn import _replay, functional
from tests.nn.comparing import DEVICES, mlp_inputs, results, tf32

LAYERS = {
    "linear": lambda x, w1, b1, w2, b2: functional.linear(x, w1, b1),
    "mlp": functional.mlp,
    "channel_bias": lambda x, w1, b1, w2, b2: functional.channel_bias(x.mT, b2),
    "flatten": lambda x, w1, b1, w2, b2: functional.flatten(x.mT),
}


def everything(layer, inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    output = LAYERS[layer](*leaves)
    with torch.inference_mode():
        inferred = LAYERS[layer](*inputs)
    return output, inferred, torch.autograd.grad(output, leaves, output.detach(), allow_unused=True)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("case", ["bfloat16", "tf32", "odd sizes", "gapped"])
def test_replays_on_new_tensors(monkeypatch, layer, case):
    def drawn():
        sizes = ((3, 23), 37, 71) if case == "odd sizes" else ((3, 520), 136, 264)
        inputs = mlp_inputs(*sizes, dtype=torch.float32 if case == "tf32" else torch.bfloat16, device="cuda")
        inputs = [each * torch.rand_like(each) for each in inputs]
        return [torch.stack([each, each], -1)[..., 0] for each in inputs] if case == "gapped" else inputs

    replays, replay = [], _replay._Replay.__call__
    monkeypatch.setattr(_replay._Replay, "__call__", lambda *given: replays.append(1) or replay(*given))
    batches = [drawn() for _ in range(_replay.CALLS_BEFORE_RECORDING + 4)]
    with tf32() if case == "tf32" else contextlib.nullcontext():
        with monkeypatch.context() as patch:
            patch.setattr(_replay._Replay, "__call__", lambda *given: None)
            patch.setattr(_replay._Recordings, "run", lambda self, call, tensors: call())
            expected = [everything(layer, inputs) for inputs in batches]
        found = [everything(layer, inputs) for inputs in batches * 2]
    assert replays
    torch.testing.assert_close(found, expected * 2, rtol=0, atol=0)


@pytest.mark.gpu
def test_replays_on_another_stream_and_in_a_graph():
    inputs = mlp_inputs((521,), 136, 264, dtype=torch.bfloat16, device="cuda")
    leaves, side, graph = (
        [each.requires_grad_() for each in inputs],
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )

    def step():
        return torch.autograd.grad(functional.mlp(*leaves).square().sum(), leaves)

    expected = step()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        *_, on_the_side = (step() for _ in range(_replay.CALLS_BEFORE_RECORDING + 2))
    with torch.cuda.graph(graph, stream=side):
        captured = step()
    graph.replay()
    torch.testing.assert_close([on_the_side, captured], [expected] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_hot_layer_keeps_its_results(device):
    inputs = mlp_inputs((2,), 3, 4, device=device)
    first, *later = (results(functional.mlp, inputs) for _ in range(_replay.CALLS_BEFORE_RECORDING + 3))
    torch.testing.assert_close(later, [first] * len(later), rtol=0, atol=0)
