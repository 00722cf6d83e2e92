"""A derived kernel is an ordinary one: for views, empty grids, tuning, verifying, explaining and tracing."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import teenyc
from teenyc.driver import Job
from teenyc.ir.opcodes import Opcode
from teenyc.ir.options import Options
from teenyc.passes.gradients import rules
from teenyc.passes.shared.facts import assume_nothing
from teenyc.tuning import results
from tests.devices import launch_on_cpu
from tests.packages.test_gradients import REQUEST, SOURCE, arguments
from tests.passes.gradients.cases import KEPT, RAISED, SCATTERED
from tests.passes.gradients.harness import check


def derived(**options):
    return teenyc.load(SOURCE, **options).scale.vjp(**REQUEST)


@pytest.mark.parametrize("options", [{}, {"sanitize": True}], ids=str)
def test_an_empty_grid_zeroes_the_gradients(options, launch):
    kernel = derived(**options)
    for rows in (3, 3, 3, 0, 0, 0, 3):
        x, *_, grad_weight = given = arguments(rows)
        launch(kernel, rows, *given)
        assert_array_equal(grad_weight, x.sum(0))


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_empty_grid_passes_on_the_gradient_of_an_update_in_place(overwrite, launch):
    source = "#[kernel] fn k<T: Triton>(x: T::Pointer<f32>) { T::store(x, 2.0 * T::load(x)); }"
    kernel = teenyc.loads(source).k.vjp(inputs=["x"], outputs=["x"], overwrite=overwrite)
    after, before = np.float32([1, 2]), np.float32([5, 5])
    launch(kernel, 0, None, after, before)
    assert_array_equal(before, after + 5 * (not overwrite))
    with pytest.raises(teenyc.LaunchError, match="`grad_x` cannot be a view with gaps"):
        launch(kernel, 1, None, np.ones(4, np.float32)[::2], np.ones(4, np.float32)[::2])


@pytest.mark.parametrize("rows", [3, 0])
def test_overwriting_spares_the_gaps_of_a_view(rows, launch):
    kernel = derived()
    for n in (8, 8, 8, 5, 5, 8, 5):  # The dense ones leave fronts, which must not take the others.
        wide, given = np.full((3, 8), 7, np.float32), arguments(3, 8)
        given[0], given[6], given[7] = given[0][:, :n], given[6][:, :n], wide[:, :n]
        given[3:5] = rows, n
        launch(kernel, rows, *given)
        assert (wide[:, :n] == (given[1][:n] if rows else 0)).all() and (wide[:, n:] == 7).all()
        assert_array_equal(given[8][:n], given[0][:rows].sum(0))


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_a_gradient_must_have_the_strides_of_its_buffer(library):
    kernel = derived()

    def launch(n, turned):
        given = [library(each) if isinstance(each, np.ndarray) else each for each in arguments(n, n)]
        kernel(*given[:7], given[7].T if turned else given[7].reshape(-1) if n == 2 else given[7], given[8])

    for n in (4, 4, 4, 5, 6, 2):
        launch(n, turned=False)
        with pytest.raises(teenyc.LaunchError, match=rf"`grad_x` has strides \(1, {n}\) and `x` \({n}, 1\)"):
            launch(n, turned=True)


def test_the_gradient_of_an_optional_pointer_needs_the_pointer():
    source = """#[kernel] #[differentiable(inputs = [bias], outputs = [y])]
    fn k<T: Triton>(bias: Option<T::Pointer<f32>>, y: T::Pointer<f32>) {
        if let Some(bias) = bias { T::store(y, 3.0 * T::load(bias)); }
    }"""
    kernel, seed, gradient = teenyc.loads(source).k_vjp, np.ones(1, np.float32), np.zeros(1, np.float32)
    kernel[1](None, None, seed, None)
    kernel[1](np.empty(0, np.float32), None, seed, gradient)
    assert gradient == 3
    with pytest.raises(teenyc.LaunchError, match="`grad_bias` is given, and the optional `bias` is not"):
        kernel[1](None, None, seed, gradient)


def test_each_backward_pass_has_its_own_tuning_results():
    forward = teenyc.load(SOURCE).scale.tune(num_warps=[1, 2])
    kernels = [forward.vjp(**REQUEST), forward.vjp(**REQUEST | {"overwrite": False})]
    for count, kernel in enumerate(kernels, 1):
        x, *_, grad_weight = given = arguments()
        kernel(*given)
        assert_array_equal(grad_weight, x.sum(0) + 7 * (count - 1))
        stored = [results.newest(each._code.file, results.name_for(each._signature)) for each in kernels]
        assert sum(map(len, stored)) == count


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("layer norm", np.float32), ("an embedding", np.float16), ("a recurrence", np.float32)],
)
def test_verifying_finds_no_fault(name, dtype):
    check((RAISED | SCATTERED | KEPT)[name], launch_on_cpu, dtype, overwrite=True, verify=True)


def test_verifying_finds_a_wrong_gradient(monkeypatch):
    kernel, given = derived(verify=True, cpu="reference"), arguments()
    with monkeypatch.context() as patch:
        patch.setitem(rules.DERIVATIVES, Opcode.MUL, lambda y, a, b: [b, a * 1.01])
        teenyc.explain(kernel, *given)  # Which leaves a variant with that rule.
    with pytest.raises(teenyc.KernelFault, match=r"element \[0\] of `grad_weight` is 15\.15"):
        kernel(*given)


def test_the_sanitizer_for_a_gpu_compiles_and_checks_the_gradients():
    function = teenyc.load(SOURCE).scale_vjp._code.file.module.instantiate("scale_vjp", {})
    plan = Job(function, Options(sanitize=True)).compile(assume_nothing).variant.plan
    assert any("grad_weight" in site for site in plan.fault_sites)


def test_explain_does_not_miss_a_gradient_that_was_given():
    said = teenyc.explain(derived(), *arguments())
    assert "grad_weight[" in said and "extent(grad_x) == 0" not in said
    assert "1. grid (0, 1, 1)" in teenyc.explain(derived(), *arguments(0))


def test_it_can_be_traced():
    kernel = derived()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def backward(x, weight):
        grad_weight = torch.empty_like(weight)
        kernel(x, weight, None, *x.shape, x.shape[1], torch.ones_like(x), None, grad_weight)
        return grad_weight + 1

    x = torch.arange(15.0).reshape(3, 5)
    assert torch.equal(backward(x, torch.ones(5)), x.sum(0) + 1)


@pytest.mark.gpu
def test_it_can_be_captured_in_a_graph():
    kernel, x, wide = derived(), torch.ones(3, 8, device="cuda"), torch.full((3, 8), 7.0, device="cuda")
    weight, grad_weight = torch.full((5,), 2.0, device="cuda"), torch.empty(5, device="cuda")

    def launch():
        kernel(x[:, :5], weight, None, 3, 5, 8, x[:, :5], wide[:, :5], grad_weight)

    launch()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch()
    x.fill_(3)
    graph.replay()
    assert wide.tolist() == [[6] * 5 + [7] * 3] * 3 and grad_weight.tolist() == [27] * 5
