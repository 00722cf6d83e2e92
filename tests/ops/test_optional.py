"""Parameters of the type `Option<T::Pointer<E>>`."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import teenyc
from tests.passes.harness import fired, integers, ir_of

SOURCE = Path(__file__).with_name("optional.rs")


def choices(n=100):
    """Each choice of `affine`'s arguments, with what `y` should become."""
    for gain, bias in itertools.product([np.float32([3]), None], [integers(n + 1)[:n], None]):
        x = integers(n)
        yield (
            (x, gain, bias, np.zeros(n, np.float32), n),
            x * (1 if gain is None else 3) + (0 if bias is None else bias),
        )


def kernel_of(body, parameters="a: Option<T::Pointer<i32>>, b: Option<T::Pointer<i32>>", items="", **options):
    return teenyc.loads(
        f"{items} #[kernel] fn k<T: Triton>(out: T::Pointer<i32>, {parameters}) {{ {body} }}", **options
    ).k


@pytest.mark.parametrize(
    "options", [{}, {"disable": "fold_options"}, {"sanitize": True}, {"verify": True}], ids=str
)
def test_each_choice_gives_its_result(launch, options):
    kernel = teenyc.load(SOURCE, **options).affine
    for arguments, expected in choices():
        launch(kernel, 2, *arguments)
        assert_array_equal(arguments[3], expected)


def test_each_choice_has_its_own_variant_which_is_scheduled():
    kernel = teenyc.load(SOURCE, cpu="native").affine
    for arguments, _ in choices(2**16):
        kernel(*arguments)
        assert "schedule_formulas" in fired(kernel) and "is_some" not in ir_of(kernel)
        assert ("%bias" in ir_of(kernel)) == (arguments[2] is not None)
    assert len(kernel._variants()) == 4


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("options", [{}, {"disable": "fold_options"}], ids=str)
def test_fronts_tell_the_choices_apart(library, options, monkeypatch):
    convert = np.asarray if library == "numpy" else pytest.importorskip("torch").from_numpy
    kernel = teenyc.load(SOURCE, **options).affine
    for turn in range(5):
        if turn == 4:
            monkeypatch.setattr("teenyc.runtime.kernel.check_request", None)
        for arguments, expected in choices():
            kernel(*(convert(each) if isinstance(each, np.ndarray) else each for each in arguments))
            assert_array_equal(arguments[3], expected)


BODIES = {
    "a.is_some() as i32 + 2 * b.is_none() as i32": lambda a, b: (a is not None) + 2 * (b is None),
    "match (a, b) { (Some(a), Some(b)) => T::load(a) * T::load(b), (Some(p), None) => T::load(p), (None, _) => -1 }": (
        lambda a, b: -1 if a is None else a * (b or 1)
    ),
    "match a { Some(p) if b.is_none() => T::load(p), _ => 0 }": lambda a, b: a if a and not b else 0,
    "T::load(a.unwrap_or(b.unwrap_or(out)))": lambda a, b: a or b or 9,
    "if a.is_some() { T::load(a.unwrap()) } else { 0 }": lambda a, b: a or 0,
    "read::<T>(a) + read::<T>(Some(out)) + read::<T>(None)": lambda a, b: (a or 0) + 9,
    "{ let held = Held::<T> { p: b }; let f = |k: i32| k * read::<T>(held.p); f(2) }": lambda a, b: (
        2 * (b or 0)
    ),
    "{ let (mut p, mut q, mut s) = (a, b, 0); for _ in 0..T::load(out) { s += read::<T>(p); (p, q) = (q, p); } s }": (
        lambda a, b: 5 * (a or 0) + 4 * (b or 0)
    ),
    "read::<T>(if T::load(out) > 5 { b } else { a })": lambda a, b: b or 0,
}
ITEMS = """struct Held<T: Triton> { p: Option<T::Pointer<i32>> }
fn read<T: Triton>(p: Option<T::Pointer<i32>>) -> i32 { if let Some(p) = p { return T::load(p); } 0 }"""


@pytest.mark.parametrize("body", BODIES, ids=range(len(BODIES)))
def test_every_way_to_use_one(launch, body):
    kernel = kernel_of(f"T::store(out, {body});", items=ITEMS)
    for given in itertools.product([3, None], [5, None]):
        launch(kernel, 1, out := np.int32([9]), *(each and np.int32([each]) for each in given))
        assert out[0] == BODIES[body](*given)


def test_an_empty_array_is_given(launch):
    kernel = kernel_of("T::store(out, a.is_some() as i32);")
    launch(kernel, 1, out := np.int32([9]), np.int32([]), None)
    assert out[0] == 1


def test_one_may_be_written_and_stand_beside_a_list(launch):
    body = "if let Some(copy) = copy { T::store(copy, sizes[1]); } T::store(out, sizes.len() as i32);"
    kernel = kernel_of(body, "copy: Option<T::Pointer<i32>>, sizes: &[i32]")
    launch(kernel, 1, out := np.int32([0]), copy := np.int32([0]), [4, 7, 1])
    assert (out[0], copy[0]) == (3, 7)
    launch(kernel, 1, out, None, [4, 7])
    assert out[0] == 2


@pytest.mark.parametrize("descriptors", ["auto", "strict"])
def test_a_descriptor_over_one_is_checked_only_if_it_is_given(launch, descriptors):
    body = """let mut tile = T::full::<i32>(&[16], 1);
    if let Some(a) = a { tile += T::load_tensor_descriptor(T::make_tensor_descriptor(a, &[16], &[1], &[16]), &[0]); }
    T::store(out + T::arange(0, 16), tile);"""
    kernel, out = kernel_of(body, descriptors=descriptors), np.zeros(16, np.int32)
    for given in (None, np.arange(16, dtype=np.int32)):
        launch(kernel, 1, out, given, None)
        assert_array_equal(out, 1 + (0 if given is None else given))
    with pytest.raises(teenyc.LaunchError, match="reaches past `a`"):
        launch(kernel, 1, out, np.zeros(8, np.int32), None)


def test_an_access_through_an_unwrapped_none_is_refused(launch):
    with pytest.raises(teenyc.LaunchError, match="`a` is None or empty"):
        launch(kernel_of("T::store(out, T::load(a.unwrap()));"), 1, np.int32([0]), None, None)


def test_a_tuned_kernel_takes_none(launch):
    kernel = teenyc.load(SOURCE).affine.tune(BLOCK=[32, 64], key=["n"])
    for arguments, expected in [*choices()][::-3]:
        launch(kernel, lambda named: -(-named["n"] // named["BLOCK"]), *arguments)
        assert_array_equal(arguments[3], expected)


def test_explain_says_what_is_given_and_misses_nothing_by_it():
    (arguments, _), kernel = [*choices()][1], teenyc.load(SOURCE).affine
    said, _, missed = teenyc.explain(kernel, *arguments).partition("facts that this launch missed")
    assert "`gain` is given" in said and "`bias` is None" in said and "is_some" not in missed


def test_an_op_passes_none_on_and_can_be_traced():
    torch = pytest.importorskip("torch")
    from torch.fx.experimental.proxy_tensor import make_fx

    kernel = teenyc.load(SOURCE).affine

    def forward(x, bias):
        kernel(x, None, bias, y := torch.empty_like(x), len(x))
        return y

    def backward(grad_output, bias):
        return grad_output.clone(), None if bias is None else grad_output.clone()

    forward.__annotations__ = {"x": torch.Tensor, "bias": torch.Tensor | None, "return": torch.Tensor}
    op, x = teenyc.Op("tests::optional_bias", forward, backward), torch.arange(5.0)
    for bias in (None, torch.ones(5, requires_grad=True)):
        expected = x if bias is None else x + 1
        assert torch.equal(op(x, bias), expected)
        assert torch.equal(make_fx(forward)(x, bias)(x, bias), expected)
    op(x, bias).sum().backward()
    assert bias.grad.tolist() == [1] * 5
