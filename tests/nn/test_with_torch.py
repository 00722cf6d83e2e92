"""The layers under torch's compiler, CUDA graphs and DDP, under the sanitizer, and on bad input."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import teenyc
from teenyc import nn
from teenyc.nn import _operators, _products, functional, kernels
from teenyc.runtime.library import Library
from tests.nn.comparing import DEVICES, error, gradients, images, mlp_inputs, model, random


@pytest.mark.parametrize("device", DEVICES)
def test_opcheck(device):
    x, w1, b1, w2, b2 = (each.requires_grad_() for each in mlp_inputs((2, 3), 5, 7, device=device))
    hidden, after = random((2, 3, 7), (2, 3, 5), device=device)
    for op, arguments in [
        (_operators.linear, (x, w1, b1)),
        (_operators.flatten, (x.detach().mT.requires_grad_(), [2, 5, 3], [2, 15])),
        (_operators.channel_bias, (x.detach().mT.requires_grad_(), b2)),
        (_operators.activate, (x.detach(), w1.detach(), b1.detach(), "tanh", True)),
        (_operators.first_layer, (x, w1, b1, hidden, w2.detach())),
        (_operators.whole_mlp, (x, w1, b1, w2, b2, "tanh", False)),
        (_operators.second_layer, (after.requires_grad_(), hidden, w2, b2)),
    ]:
        assert set(torch.library.opcheck(op.operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
def test_one_compiled_graph_serves_every_batch(device, backend):
    module = model(device)
    compiled = torch.compile(module, backend=backend, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in 9, 1100:
            x = images(count, device)
            torch.testing.assert_close(gradients(module, x, compiled), gradients(module, x))


def test_every_leading_dimension_may_be_dynamic():
    module = torch.nn.Sequential(nn.ChannelBias(3), nn.MLP(15, 71))
    compiled = torch.compile(lambda x: module(x), backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in random((2, 3, 4, 15), (5, 3, 6, 15)):
            torch.testing.assert_close(gradients(module, x, compiled), gradients(module, x))


@pytest.mark.gpu
def test_a_captured_training_step():
    def trainer():
        module = model("cuda")
        optimiser = nn.Muon([p for p in module.parameters() if p.dim() == 2], lr=0.1)

        def step():
            module.zero_grad()
            module(x).square().sum().backward()
            optimiser.step()

        step()
        return module, step

    x, graph = images(9, "cuda"), torch.cuda.CUDAGraph()
    (plain, plain_step), (captured, captured_step) = trainer(), trainer()
    with torch.cuda.graph(graph):
        captured_step()
    for _ in range(2):
        x.mul_(0.5)
        plain_step()
        graph.replay()
    torch.testing.assert_close(captured.state_dict(), plain.state_dict(), rtol=0, atol=0)


def train_one_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2
    )
    parallel = torch.nn.parallel.DistributedDataParallel(model())
    optimiser = nn.Muon([p for p in parallel.parameters() if p.dim() == 2], lr=0.1)
    parallel(images(10)[rank::2]).square().sum().backward()
    optimiser.step()
    torch.save([(p.data, p.grad) for p in parallel.parameters()], f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_processes_average_their_gradients(tmp_path):
    torch.multiprocessing.set_forkserver_preload([__name__])  # So that torch is imported once.
    torch.multiprocessing.start_processes(train_one_rank, (tmp_path,), 2, start_method="forkserver")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    start = model()
    for (weight, grad), old, whole in zip(
        first, start.parameters(), gradients(start, images(10)), strict=True
    ):
        assert error(grad, whole / 2) < 1e-5
        assert torch.equal(weight, old) == (old.dim() != 2)


def test_the_sanitizer_finds_nothing(monkeypatch):
    """On the CPU, where it also looks for races and overflow."""
    sanitized = {}
    for name, library in vars(kernels).items():
        if isinstance(library, Library):
            file = name.removesuffix("_as_written").removeprefix("ieee_")
            if file not in sanitized:
                sanitized[file] = teenyc.load(Path(kernels.__file__).with_name(f"{file}.rs"), sanitize=True)
            monkeypatch.setattr(kernels, name, sanitized[file])
    module = model()
    for count in 70, 1100:
        module(images(count)).square().sum().backward()
    monkeypatch.setattr(_products, "_MANY_ELEMENTS", 1000)
    model().bfloat16()(images(140).bfloat16()).sum().backward()
    module[0](*random((2, 3, 1030))).square().sum().backward()
    tall = torch.nn.Parameter(*random((140, 130)))
    tall.grad = tall.detach().clone()
    nn.Muon([tall], ns_steps=1).step()
    for library in sanitized.values():
        assert all(getattr(library, name)._variants() for name in dir(library)), "a kernel never ran"


def ones(*shape, **options):
    return torch.ones(shape, **options)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (functional.linear, (ones(2, 3), ones(4, 5)), "needs a last dimension of 5"),
        (functional.linear, (ones(), ones(4, 1)), "needs a last dimension of 1"),
        (functional.linear, (ones(2, 3), ones(3)), "`weight` must be 2-D"),
        (functional.linear, (ones(2, 3), ones(4, 3), ones(3)), r"`bias` must have shape \[4\]"),
        (functional.linear, (ones(2, 3).half(), ones(4, 3)), "`weight` has dtype torch.float32"),
        (functional.linear, (ones(2, 3).double(), ones(4, 3).double()), "not torch.float64"),
        (functional.linear, (ones(2, 3), ones(4, 3, device="meta")), "`weight` is on meta"),
        (functional.linear, (ones(2, 3).to_sparse(), ones(4, 3)), "`input` must be dense"),
        (functional.linear, (ones(2, 3), ones(4, 3).to_sparse()), "`weight` must be dense"),
        (functional.linear, (ones(2, 3), ones(4, 3), ones(4).to_sparse()), "`bias` must be dense"),
        (functional.linear, (ones(2, 3), ones(4, 3), ones(4).half()), "`bias` has dtype torch.float16"),
        (functional.linear, (ones(2, 3), ones(4, 3), ones(4, device="meta")), "`bias` is on meta"),
        (functional.mlp, (ones(2, 3), ones(4, 3), None, ones(3, 4).half(), None), "`weight2` has dtype"),
        (
            functional.mlp,
            (ones(2, 3), ones(4, 3), None, ones(3, 5), None),
            r"`weight2` must have shape \[3, 4\]",
        ),
        (functional.mlp, (ones(2, 3), ones(4, 3), ones(3), ones(3, 4), None), "`bias1`"),
        (functional.mlp, (ones(2, 3), ones(4, 3), None, ones(3, 4), ones(4)), "`bias2`"),
        (functional.channel_bias, (ones(3), ones(3)), "needs a batch and channels"),
        (functional.channel_bias, (ones(2, 3, 4), ones(4)), r"`bias` must have shape \[3\]"),
        (functional.flatten, (ones(2, 3).T, 1, 0), "start_dim cannot come after end_dim"),
    ],
)
def test_bad_tensors(function, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        function(*arguments)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (functional.linear, (ones(2, 3).numpy(), ones(4, 3)), "`input` must be a Tensor, not ndarray"),
        (functional.linear, (ones(2, 3), None), "`weight` must be a Tensor, not NoneType"),
        (functional.mlp, (ones(2, 3), ones(4, 3), None, ones(3, 4), 0.0), "`bias2` must be a Tensor"),
        (functional.channel_bias, (ones(2, 1), [1.0]), "`bias` must be a Tensor"),
        (functional.flatten, ([1.0],), "`input` must be a Tensor"),
        (functional.fc1_backward_kernel, [None] * 6, "`d_output` must be a Tensor"),
    ],
)
def test_what_is_no_tensor(function, arguments, message, autocast):
    with torch.autocast("cpu", enabled=autocast), pytest.raises(TypeError, match=message):
        function(*arguments)


def test_a_contiguous_nested_tensor_is_flattened_as_a_view():
    nested = torch.nested.nested_tensor([ones(2, 3, 4), ones(1, 3, 4)], layout=torch.jagged)
    assert [part.shape for part in functional.flatten(nested, 2, 3).unbind()] == [(2, 12), (1, 12)]


def test_a_nested_tensor():
    with pytest.raises(RuntimeError, match="`input` must be dense, not nested"):
        functional.linear(
            torch.nested.nested_tensor([ones(2, 3), ones(1, 3)], layout=torch.jagged), ones(4, 3)
        )


@pytest.mark.parametrize("tracer", ["make_fx", "export"])
def test_a_traced_model_holds_its_kernels(tracer):
    module, x = model(), images(9)
    traced = make_fx(module)(x) if tracer == "make_fx" else torch.export.export(module, (x,)).module()
    torch.testing.assert_close(traced(x.cos()), module(x.cos()))


def test_compiled_autograd_follows_an_eager_forward():
    module, x = model(), images(9)
    expected, loss = gradients(module, x), module(x).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close([p.grad for p in module.parameters()], expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    module, x = model(), images(9).requires_grad_()
    checkpoint(module, x, use_reentrant=reentrant).square().sum().backward()
    torch.testing.assert_close([p.grad for p in module.parameters()], gradients(module, x))


def test_an_unknown_gelu():
    with pytest.raises(ValueError, match="'none', 'tanh', 'fast'"):
        nn.MLP(4, approximate="erf")


@pytest.mark.parametrize("layer", range(4))
def test_a_second_derivative_is_refused(layer):
    module = model()[layer]
    x = (images(9) if layer < 2 else ones(9, 15)).requires_grad_()
    (grad,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


@pytest.mark.parametrize("one_node_up_to", [0, 100])
def test_no_mixed_second_derivative_of_the_mlp_passes_as_zero(monkeypatch, one_node_up_to):
    monkeypatch.setattr(_operators, "_SMALL_HIDDEN_LAYER", one_node_up_to)
    leaves = [each.requires_grad_() for each in mlp_inputs((2,), 3, 4)]
    loss = functional.mlp(*leaves).sum()
    for grad in torch.autograd.grad(loss, leaves[:4], create_graph=True):
        for leaf in leaves[:4]:
            with pytest.raises(RuntimeError, match="no second derivative"):
                torch.autograd.grad(loss + grad.sum(), leaf, retain_graph=True)


def test_shapes_on_the_meta_device():
    module = model("meta")
    assert [g.shape for g in gradients(module, images(9, "meta"))] == [p.shape for p in module.parameters()]


def test_without_torch_the_import_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; import teenyc.nn"
    assert (
        "pip install 'teenyc[torch]'"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
