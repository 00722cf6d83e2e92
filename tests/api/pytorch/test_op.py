"""`teenyc.Op`, against the same functions in plain torch."""

import copy
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import teenyc
from tests.runtime.samples import DEVICES, kernels

torch = pytest.importorskip("torch")
Tensor = torch.Tensor


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def scaled():
    library = kernels(cpu="native")

    def launch(x, alpha, bias=None):
        y = x.new_empty(x.shape)
        library.scale(x.contiguous(), bias, y, x.numel(), alpha, BIAS=bias is not None)
        return y

    return launch


@pytest.fixture(scope="module")
def affine(scaled):
    def forward(x: Tensor, bias: Tensor | None = None, alpha: float = 2.0) -> Tensor:
        return scaled(x, alpha, bias)

    def backward(grad_output, alpha, needs_grad):
        return scaled(grad_output, alpha) if needs_grad[0] else None, grad_output

    return teenyc.Op("test::affine", forward, backward)


@pytest.fixture(scope="module")
def square_and_half(scaled):
    def forward(x: Tensor, shape: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        return (x * x).reshape(shape).clone(), scaled(x, 0.5), scaled(x, 2.0)

    def backward(twice, grad_half, grad_square):
        return scaled(grad_half, 0.5, grad_square.reshape(twice.shape) * twice)

    return teenyc.Op("test::pair", forward, backward, outputs=("square", "half"), intermediates=("twice",))


def in_mode(mode, function):
    return (
        function if mode == "eager" else torch.compile(function, backend=mode, fullgraph=True, dynamic=True)
    )


@pytest.mark.parametrize("mode", ["eager", "aot_eager"])
@pytest.mark.parametrize("device", DEVICES)
def test_values_and_gradients(affine, mode, device):
    run = in_mode(mode, lambda x, bias: affine(x.sin(), bias, alpha=3.0) * affine(x))
    for size in (70, 33, 0):
        x, bias = (torch.randn(size, device=device, requires_grad=True) for _ in range(2))
        actual, expected = run(x, bias), (3 * x.sin() + bias) * (2 * x)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, bias)) for y in (actual, expected)))


@pytest.mark.parametrize("mode", ["eager", "aot_eager"])
def test_several_outputs_an_intermediate_and_an_unused_output(square_and_half, mode):
    x = torch.randn(6, requires_grad=True)
    square, half = in_mode(mode, lambda x: square_and_half(x, [2, 3]))(x)
    torch.testing.assert_close((square, half), ((x * x).reshape(2, 3), x / 2))
    torch.testing.assert_close(torch.autograd.grad(square.sum(), x, retain_graph=True)[0], 2 * x)
    torch.testing.assert_close(torch.autograd.grad(square.sum() + half.sum(), x)[0], 2 * x + 0.5)


@pytest.mark.parametrize("device", DEVICES)
def test_opcheck(affine, square_and_half, device):
    x, bias = (torch.randn(6, device=device, requires_grad=True) for _ in range(2))
    for op, args in ((affine, (x,)), (affine, (x.detach(), bias, 0.5)), (square_and_half, (x, [3, 2]))):
        assert set(torch.library.opcheck(op.operator, args).values()) == {"SUCCESS"}


def test_only_what_backward_names_is_kept(affine):
    x = torch.randn(4, requires_grad=True) + 1
    y, storage = affine(x), weakref.ref(x.untyped_storage())
    del x
    assert y.grad_fn is not None and storage() is None


def test_a_saved_tensor_that_was_overwritten_is_noticed(scaled):
    def forward(x: Tensor) -> Tensor:
        return scaled(x, 1.0).exp()

    exp = teenyc.Op("test::exp", forward, lambda grad_output, output: grad_output * output)
    y = exp(torch.zeros(3, requires_grad=True)).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("through_operator", [False, True])
def test_a_second_derivative_is_refused(square_and_half, through_operator):
    x = torch.randn(4, requires_grad=True)
    square = (square_and_half.operator if through_operator else square_and_half)(x, [4])[0]
    (grad,) = torch.autograd.grad(square.sum(), x, create_graph=True)
    torch.testing.assert_close(grad, 2 * x)
    with pytest.raises(RuntimeError, match="`test::pair` has no second derivative"):
        torch.autograd.grad((grad + x).sum(), x)


def test_a_tangent_is_refused_and_not_dropped(affine):
    forward_ad, x = torch.autograd.forward_ad, torch.ones(3)
    with forward_ad.dual_level():
        assert affine(x).tolist() == [2, 2, 2]
        with pytest.raises(RuntimeError, match="`test::affine` has no forward-mode derivative"):
            affine(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("transform", ["vmap", "grad", "jacfwd"])
def test_the_transforms_of_torch_func_are_refused(affine, transform):
    with pytest.raises(RuntimeError, match="`test::affine` does not work under the transforms"):
        getattr(torch.func, transform)(lambda x: affine(x).sum())(torch.ones(2, 3))


def test_a_tensor_that_outlived_its_transform_is_differentiated(affine):
    x, leaked = torch.ones(3, requires_grad=True), []
    torch.func.grad(lambda x: leaked.append(3 * x) or x.sum())(x)
    assert torch.autograd.grad(affine(leaked[0], None, 2.0).sum(), x)[0].tolist() == [6, 6, 6]


@pytest.mark.parametrize("through_operator", [False, True])
def test_backward_gets_its_arguments_by_name(through_operator):
    def forward(scale: float, x: Tensor, shift: int, y: Tensor) -> Tensor:
        return scale * x * y + shift

    def backward(y, needs_grad, *, scale, grad_output, x):
        assert needs_grad == [False, True]
        return None, scale * grad_output * x

    op, y = teenyc.Op("test::named", forward, backward), torch.ones(2, requires_grad=True)
    result = (op.operator if through_operator else op)(3.0, torch.tensor([1.0, 2.0]), 7, y)
    assert torch.autograd.grad(result.sum(), y)[0].tolist() == [3, 6]


def test_vmap_may_batch_an_argument_that_no_kernel_gets(scaled):
    def forward(x: Tensor, w: Tensor) -> Tensor:
        return x + scaled(w, 2.0)

    shift = teenyc.Op("test::shift", forward)
    assert torch.vmap(shift, (0, None))(torch.eye(2), torch.ones(2)).tolist() == [[3, 2], [2, 3]]


@pytest.mark.parametrize("device", DEVICES)
def test_make_fx_sees_ops_their_gradients_and_plain_launches(affine, scaled, device):
    def function(x):
        (grad,) = torch.autograd.grad(affine(x, alpha=3.0).square().sum(), x)
        return scaled(grad, 0.5)

    first, second = (torch.randn(5, device=device, requires_grad=True) for _ in range(2))
    function(first)  # So that its launches are remembered.
    traced = torch.fx.experimental.proxy_tensor.make_fx(function)(first)
    torch.testing.assert_close(traced(second.detach()), 9 * second.detach())


def test_an_op_without_a_backward(scaled):
    def forward(x: Tensor) -> Tensor:
        return scaled(x, 2.0)

    double = teenyc.Op("test::double", forward)
    assert in_mode("aot_eager", double)(torch.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="`test::double` has no backward"):
        double(torch.ones(3, requires_grad=True)).sum().backward()


def test_mistakes_in_the_description_are_named():
    def forward(x: Tensor, w: Tensor) -> Tensor:
        return x * w

    with pytest.raises(ValueError, match="namespace::name"):
        teenyc.Op("plain", forward)
    with pytest.raises(
        ValueError, match="asks for `grad`; it can have x, w, output, grad_output, needs_grad"
    ):
        teenyc.Op("test::bad", forward, lambda grad: None)
    with pytest.raises(ValueError, match="makes 2"):
        teenyc.Op("test::bad", forward, intermediates=["kept"])
    with pytest.raises(ValueError, match="distinct names"):
        teenyc.Op("test::bad", forward, outputs=["x"])
    x = torch.ones(2, requires_grad=True)
    for backward, message in (
        (lambda x: x, "not one for each of x, w"),
        (lambda x: (x, None), "None for `w`"),
    ):
        with pytest.raises(RuntimeError, match=message):
            teenyc.Op("test::bad", forward, backward)(x, x).sum().backward()


def test_the_disk_cache_of_torch_compile_notices_an_edit(tmp_path, monkeypatch):
    from tests.api.pytorch import edited_ops

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    edited_ops.check(edited=False)
    subprocess.run([sys.executable, "-m", edited_ops.__name__], cwd=Path(__file__).parents[3], check=True)


@pytest.mark.parametrize("mode", ["eager", "aot_eager"])
def test_a_gradient_is_summed_and_cast_to_fit_its_input(mode):
    def forward(x: Tensor, bias: Tensor) -> Tensor:
        return x + bias

    shift = teenyc.Op("test::broadcast", forward, lambda grad_output: (grad_output, grad_output.double()))
    x, bias = torch.randn(4, 3).T.requires_grad_(), torch.randn(4, requires_grad=True)
    upstream = torch.randn(3, 4)
    grads = torch.autograd.grad(in_mode(mode, shift)(x, bias), (x, bias), upstream)
    torch.testing.assert_close(grads, (upstream, upstream.sum(0)))


class DispatchLog(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), keywords=None):
        self.names.append(str(function))
        return function(*args, **keywords or {})


class FunctionLog(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.names = []

    __torch_function__ = DispatchLog.__torch_dispatch__


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("log", [DispatchLog, FunctionLog])
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_mode_sees_one_operator(affine, log, grad_mode, device):
    x = torch.randn(5, device=device, requires_grad=True)
    with grad_mode(), torch.device(device), log() as seen:
        y = affine(x, alpha=3.0)
    assert [name for name in seen.names if "__get__" not in name] == ["test.affine.default"]
    torch.testing.assert_close(y, 3 * x)


@pytest.mark.parametrize("device", DEVICES)
def test_a_mode_sees_the_backward_of_a_forward_that_it_missed(affine, device):
    x = torch.randn(5, device=device, requires_grad=True)
    loss = affine(x).sum()
    with DispatchLog() as seen:
        loss.backward()
    assert "test.affine_backward.default" in seen.names and x.grad.tolist() == [2] * 5


def test_a_tangent_is_refused_under_a_mode_too(affine):
    forward_ad, x = torch.autograd.forward_ad, torch.ones(3)
    with forward_ad.dual_level(), DispatchLog(), pytest.raises(RuntimeError, match="no forward-mode"):
        affine(forward_ad.make_dual(x, x))


def test_with_nobody_watching_the_dispatcher_is_left_out(affine, monkeypatch):
    monkeypatch.setattr(affine, "operator", None)
    monkeypatch.setattr(affine._derivative, "_operator", None)
    x = torch.nn.Parameter(torch.ones(2))
    with torch.device("cpu"):
        affine(x).sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_a_result_that_is_an_input_passes_under_a_mode():
    def forward(x: Tensor) -> Tensor:
        return x.contiguous()

    with DispatchLog():
        assert teenyc.Op("test::same", forward)(torch.ones(2)).tolist() == [1, 1]


def test_a_subclass_sees_the_operator(affine):
    from torch.testing._internal.two_tensor import TwoTensor

    pair = affine(TwoTensor(torch.ones(2), torch.full((2,), 5.0)))
    assert (pair.a.tolist(), pair.b.tolist()) == ([2, 2], [10, 10])


@pytest.mark.parametrize("device", DEVICES)
def test_the_profiler_sees_both_ways_with_their_shapes(affine, device):
    x = torch.randn(5, device=device, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as run:
        affine(x).sum().backward()
    ours = [(event.name, event.input_shapes[0]) for event in run.events() if event.name.startswith("test::")]
    assert ours == [("test::affine", [5]), ("test::affine_backward", [5])]


def test_meta_tensors_give_shapes(square_and_half):
    x = torch.empty(6, device="meta", requires_grad=True)
    square, half = square_and_half(x, [2, 3])
    results = square, half, *torch.autograd.grad(square.sum() + half.sum(), x)
    assert [(type(each), each.is_meta, each.shape) for each in results] == [
        (Tensor, True, shape) for shape in ((2, 3), (6,), (6,))
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("saves_it", "runs"), [(True, 1), (False, 2)])
def test_selective_checkpointing(scaled, saves_it, runs, device):
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    def forward(x: Tensor) -> Tensor:
        calls.append(1)
        return scaled(x, 3.0)

    triple, calls = teenyc.Op("test::triple", forward, lambda grad_output: scaled(grad_output, 3.0)), []
    x, saved = torch.randn(5, device=device, requires_grad=True), [triple.operator] * saves_it
    contexts = lambda: create_selective_checkpoint_contexts(saved)  # noqa: E731
    checkpoint(lambda x: triple(x).sin(), x, use_reentrant=False, context_fn=contexts).sum().backward()
    torch.testing.assert_close(x.grad, 3 * (3 * x).cos())
    assert len(calls) == runs


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_trace_holds_the_operator(affine):
    assert torch.jit.trace(lambda x: affine(x), torch.zeros(3))(torch.ones(3)).tolist() == [2, 2, 2]


def test_saved_tensor_hooks_get_what_backward_names(square_and_half):
    x, packed = torch.randn(4, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: packed.append(saved.detach()), lambda _: x * 0
    ):
        square, _ = square_and_half(x, [4])
    torch.testing.assert_close(packed, [2 * x])
    assert not torch.autograd.grad(square.sum(), x)[0].any()


def test_copies_and_pickles_name_the_op(affine, monkeypatch):
    stored = pickle.dumps(affine)
    assert copy.copy(affine) is copy.deepcopy(affine) is pickle.loads(stored) is affine
    monkeypatch.delitem(sys.modules[teenyc.Op.__module__]._BY_NAME, "test::affine")
    with pytest.raises(teenyc.TeenycError, match="`test::affine`: define it before loading"):
        pickle.loads(stored)


def test_an_op_whose_name_was_taken_never_runs_the_later_one():
    def times(factor):
        def forward(x: Tensor) -> Tensor:
            return x * factor

        return teenyc.Op("test::times", forward, lambda grad_output: grad_output * factor)

    double, triple, x = times(2), times(3), torch.ones(1, requires_grad=True)
    with DispatchLog():
        results = [double(x), triple(x)]
        results += [torch.autograd.grad(y, x)[0] for y in results]
    assert [each.item() for each in results] == [2, 3, 2, 3]
    with pytest.raises(RuntimeError, match="a later Op took the name `test::times`"):
        torch.fx.experimental.proxy_tensor.make_fx(lambda x: double(x))(x)


@pytest.mark.gpu
def test_forward_and_backward_in_a_cuda_graph(affine):
    x, graph, side = (
        torch.randn(100, device="cuda", requires_grad=True),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )

    def step():
        return torch.autograd.grad(affine(x).square().sum(), x)[0]

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        grad = step()
    x.detach().normal_()
    graph.replay()
    torch.testing.assert_close(grad, 8 * x.detach())
