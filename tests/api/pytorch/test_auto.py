"""`backward="auto"` against torch's own autograd in float64."""

import gc
import importlib
import pickle
import weakref

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import teenyc
from teenyc.pytorch.backward_kernels import buffers_of
from teenyc.tools.main import main
from tests.api.pytorch.forwards import CASES, auto, kernels, times
from tests.runtime.samples import DEVICES


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


def matrices(device="cpu", shape=(3, 4)):
    return [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2)]


def floats_of(results):
    return [each for each in (results if isinstance(results, tuple) else [results]) if each.requires_grad]


def check(ours, theirs, *leaves):
    found, expected = ours(*leaves), theirs(*leaves)
    torch.testing.assert_close(found, expected)
    # Gradients arrive at any offset in their storage.
    seeds = [each.new_empty(2, *each.shape).normal_()[1] for each in floats_of(expected)]
    wanted = floats_of(leaves)
    found, expected = (torch.autograd.grad(floats_of(each), wanted, seeds) for each in (found, expected))
    torch.testing.assert_close(found, expected, check_layout=False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_gradients_are_torch_s(name, device):
    inputs = matrices(device)
    for _ in range(3):  # Later launches take a quicker way in.
        check(*CASES[name], *inputs)


@pytest.mark.parametrize("name", ["intermediates", "halves_written_in_turn", "several_outputs"])
def test_gradcheck(name):
    assert torch.autograd.gradcheck(CASES[name][0], matrices())


@pytest.mark.parametrize(
    "around",
    [
        lambda f, a, b: f(a.T, b.T),
        lambda f, a, b: f(a[:, 1::2], b[:, :2]),
        lambda f, a, b: f(a, b[0, 0].expand(3, 4)),
        lambda f, a, b: f(a, a) + b,
        lambda f, a, b: f(a, b).sum(),
        lambda f, a, b: f(a, b).sum(1),
        lambda f, a, b: f(a, b).T.contiguous(),
        lambda f, a, b: f(a, b).sgn(),
        lambda f, a, b: torch.nn.functional.embedding(torch.tensor([2, 2]), f(a, b), sparse=True),
        lambda f, a, b: f(a, b).mul_(2),
        lambda f, a, b: f(a[:0], b[:0]),
        lambda f, a, b: f(b=b, a=a),
    ],
)
def test_any_strides_of_inputs_and_of_gradients(around):
    op, in_torch = CASES["one_launch"][0], lambda a, b: a * b
    check(lambda *x: around(op, *x), lambda *x: around(in_torch, *x), *matrices())


def test_an_output_that_is_not_used():
    op, in_torch = CASES["several_outputs"]
    check(lambda *x: op(*x)[1], lambda *x: in_torch(*x)[1], *matrices())


def test_a_launch_with_no_programs():
    def forward(x: Tensor, start: Tensor) -> Tensor:
        sums = start.clone()
        kernels.add_squares(x, sums, 0, 4)
        return sums

    a, b = matrices()
    check(auto(forward), lambda x, start: start + 0 * x[0], a, b[0])


def test_a_kernel_that_was_bound_to_its_grid_beforehand():
    launch, (a, b) = kernels.triple[1], matrices()
    for _ in range(3):
        launch(a, None, torch.empty_like(a), 12, 1.0, BLOCK=16)

    def forward(x: Tensor) -> Tensor:
        launch(x, None, y := torch.empty_like(x), 12, 1.0, BLOCK=16)
        return y + b  # No argument, but it has a gradient.

    check(lambda a, _: auto(forward)(a), lambda a, b: 3 * a + b, a, b)


def test_lists_of_the_op_whose_members_are_launched_in_turn():
    def forward(xs: list[Tensor]) -> list[Tensor]:
        return [times(x, x) for x in xs]

    check(lambda *xs: tuple(auto(forward)([*xs])), lambda a, b: (a * a, b * b), *matrices())


def saved_by(op, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        op(*inputs)
    return [place for place, x in enumerate(inputs) if any(each is x for each in saved)], len(saved)


def test_it_keeps_only_what_the_derived_kernels_read():
    a, b = matrices()
    assert saved_by(CASES["one_launch"][0], a, b) == ([0, 1], 2)
    assert saved_by(CASES["one_launch"][0], a, b.detach()) == ([1], 1)
    assert saved_by(CASES["optional_pointer"][0], a, b) == ([], 0)
    check(*CASES["one_launch"], a, b.detach())


def test_an_output_is_read_if_it_saves_work_and_is_unchanged():
    (op, in_torch), inputs = CASES["output_reread"], matrices()
    check(lambda *x: op(*x).mul_(2), lambda *x: in_torch(*x) * 2, *inputs)
    y = op(*inputs)
    y.data.fill_(torch.nan)  # Torch does not count this write, so it shows whether `y` is read.
    assert all(each.isnan().all() for each in torch.autograd.grad(y[:, 0].sum(), inputs))


PACKAGED = """
#[kernel]
#[launch(grid = [1])]
#[differentiable(inputs = [a, b], outputs = [y])]
pub fn scale<T: Triton>(a: T::Pointer<f64>, b: T::Pointer<f64>, c: T::Pointer<f64>, y: T::Pointer<f64>) {
    T::store(y, T::load(a) * T::load(b) * T::load(c));
}
"""


def test_a_package_s_own_derived_kernel_serves_what_it_covers(tmp_path, monkeypatch):
    (tmp_path / "scaling.rs").write_text(PACKAGED)
    assert main(["compile", str(tmp_path / "scaling.rs"), "--arch", "cpu", "-o", str(tmp_path)]) == 0
    monkeypatch.syspath_prepend(tmp_path)
    scale = importlib.import_module("scaling").scale

    def forward(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        scale(a, b, c, y := torch.empty_like(a))
        return y

    op, (a, b) = auto(forward), matrices(shape=(1,))
    for inputs in [(a, b, a.detach()), (a.detach(), b, a.detach())]:
        check(op, lambda a, b, c: a * b * c, *inputs)
    with pytest.raises(teenyc.TeenycError, match=r"differentiable\(inputs = \[a, b, c\], outputs = \[y\]"):
        op(a, b, a).backward()


@pytest.mark.parametrize("name", ["tuned_with_a_grid_function", "one_part_from_another", "output_reread"])
def test_memory_is_freed_without_the_collector(name):
    a, b = matrices()
    CASES[name][0](a, b)
    gc.disable()
    try:
        x = a + 1
        y = CASES[name][0](x, b)
        references = weakref.ref(x), weakref.ref(y)
        del x, y
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["slices_read", "expanded_read", "overlapping_read"])
def test_hooks_that_give_a_saved_tensor_other_strides(name):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        check(*CASES[name], *matrices())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    (op, in_torch), inputs = CASES["intermediates"], matrices()
    checkpoint(lambda a, b: op(op(a, b), b), *inputs, use_reentrant=reentrant).sum().backward()
    expected = torch.autograd.grad(in_torch(in_torch(*inputs), inputs[1]).sum(), inputs)
    torch.testing.assert_close([each.grad for each in inputs], expected)


@pytest.mark.parametrize("name", CASES)
def test_compiled(name):
    op, in_torch = CASES[name]
    check(torch.compile(lambda a, b: op(a, b), backend="aot_eager", fullgraph=True), in_torch, *matrices())


def test_one_compiled_graph_serves_every_size_under_checkpointing():
    (op, in_torch), graphs = CASES["halves_written_in_turn"], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def function(a, b):
        return checkpoint(op, a.sin(), b, use_reentrant=False)

    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for shape in [(3, 4), (5, 7), (2, 3)]:
        check(compiled, lambda a, b: in_torch(a.sin(), b), *matrices(shape=shape))
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"dynamic": True}, {"mode": "reduce-overhead"}], ids=["dynamic", "graphs"]
)
def test_inductor(options, device="cuda"):
    """One view is written at a symbolic offset, and the gradient arrives as a slice."""
    op, in_torch = CASES["one_part_from_another"]

    def around(function):
        return lambda a, b: torch.cat([a[None], function(a + 1, b)])

    compiled = torch.compile(around(op), fullgraph=True, **options)
    for _ in range(4):  # It warms up, records, and then replays.
        check(compiled, around(in_torch), *matrices(device))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["halves_written_in_turn", "zeros_added_to", "tuned_with_a_grid_function"])
def test_both_passes_in_a_cuda_graph(name):
    (op, in_torch), inputs = CASES[name], matrices("cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step(function):
        return torch.autograd.grad(function(*inputs).square().sum(), inputs)

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(op)
    with torch.cuda.graph(graph, stream=side):
        gradients = step(op)
    for each in inputs:
        each.detach().normal_()
    graph.replay()
    torch.testing.assert_close(gradients, step(in_torch))


class Model(torch.nn.Module):
    def forward(self, a, b):
        return CASES["intermediates"][0](a, b) + a


@pytest.mark.filterwarnings("ignore:.*jit.trace")
@pytest.mark.parametrize(
    "capture",
    [
        lambda inputs: torch.export.export(Model(), inputs).module(),
        lambda inputs: torch.jit.trace(Model(), inputs),
    ],
    ids=["export", "jit"],
)
def test_a_captured_graph_can_be_differentiated(capture):
    with torch.no_grad():
        captured = capture(tuple(matrices()))
    check(captured, lambda a, b: a * b * b * a + a, *matrices())


def test_meta_tensors_the_profiler_and_pickles():
    op, inputs = CASES["intermediates"][0], matrices("meta")
    assert [each.shape for each in torch.autograd.grad(op(*inputs).sum(), inputs)] == [(3, 4)] * 2
    assert pickle.loads(pickle.dumps(op)) is op
    with torch.autograd.profiler.profile() as profile:
        op(*matrices())
    assert op._name in [event.name for event in profile.function_events]


def needed_buffer_overwritten(a: Tensor, b: Tensor) -> Tensor:
    between = times(a, b)
    y = times(between, b)
    times(a.detach(), a.detach(), between.detach())
    return y


def written_over_what_it_reads(a: Tensor, b: Tensor) -> Tensor:
    y = a + 1
    return times(y, b, y)


def outputs_that_overlap(a: Tensor, b: Tensor) -> Tensor:
    y = a.new_zeros(3, 8)
    kernels.waves(a, y[:, :4], y[:, 3:7], 3, 4, 8)
    return y


def argument_written(a: Tensor, b: Tensor) -> Tensor:
    return times(a, a, b.detach()) + 1


def gradient_through_a_list(a: Tensor, b: Tensor) -> Tensor:
    kernels.pick(a.detach(), torch.arange(4), [b[0].detach(), b[1]], y := a.new_empty(4), 4)
    return y


def numpy_array_written(a: Tensor, b: Tensor) -> Tensor:
    kernels.add_squares(a, sums := np.zeros(4), 3, 4)
    return torch.from_numpy(sums) + b


def gradient_through_an_atomic_maximum(a: Tensor, b: Tensor) -> Tensor:
    kernels.square_and_peak(a, torch.empty_like(a), peak := a.new_zeros(1), 12)
    return peak + b


REFUSALS = {
    needed_buffer_overwritten: "`product`: its backward pass needs `a`, and that tensor .* was written afterwards",
    written_over_what_it_reads: "it writes `y`, which overlaps `a`",
    outputs_that_overlap: "it writes `sines`, which overlaps `cosines`",
    argument_written: "it writes `y`, which is an argument of the Op",
    gradient_through_a_list: "would pass through the list `weights`",
    numpy_array_written: "it writes `sums`, which is not a torch tensor",
    gradient_through_an_atomic_maximum: r"(?s)E0601.*only an addition has a derivative.*forwards\.rs",
}


@pytest.mark.parametrize("forward", REFUSALS)
def test_what_is_refused(forward):
    with pytest.raises((RuntimeError, teenyc.CompileError), match=REFUSALS[forward]):
        checkpoint(auto(forward), *matrices(), use_reentrant=False).sum().backward()
    check(*CASES["one_launch"], *matrices())
    assert not times(*matrices()).requires_grad  # The recording has ended.


def test_an_overwritten_buffer_is_refused_when_compiled_too():
    op = auto(needed_buffer_overwritten)
    with pytest.raises(RuntimeError, match="was written afterwards"):
        torch.compile(lambda a, b: op(a, b), backend="aot_eager", fullgraph=True)(*matrices())


def test_an_input_that_is_overwritten_before_the_backward_pass():
    a, b = matrices()
    y = CASES["one_launch"][0](x := a + 1, b)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_other_derivatives_are_refused():
    op, (a, b) = CASES["one_tensor_twice"][0], matrices()
    (slope,) = torch.autograd.grad(op(a, b).sum(), a, create_graph=True)
    torch.testing.assert_close(slope, 2 * a)
    with pytest.raises(RuntimeError, match="has no second derivative"):
        (slope + a).sum().backward()
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        op(forward_ad.make_dual(a.detach(), b.detach()), b.detach())
    with pytest.raises(RuntimeError, match=r"transforms of `torch\.func`"):
        torch.func.grad(lambda x: op(x, b).sum())(a)


def test_a_misspelt_backward():
    with pytest.raises(ValueError, match="a function or \"auto\", not 'Auto'"):
        teenyc.Op("tests::misspelt", argument_written, "Auto")


def test_a_store_by_inline_assembly_is_not_taken_for_a_constant():
    kernel = teenyc.loads("""#[kernel] fn k<T: Triton>(x: T::Pointer<f32>, y: T::Pointer<f32>) {
        let store = "st.global.f32 [$1], $2; mov.b32 $0, 0;";
        T::inline_asm_elementwise::<i32>(store, "=r,l,r", false, 1, (y, T::load(x)));
    }""").k
    roles = buffers_of(kernel).roles(kernel, {"x": torch.ones(1, requires_grad=True), "y": torch.empty(1)})
    assert "inline assembly has no derivative" in str(roles.refusals["y"])
