"""Replays of host functions, read back from the mock driver's log. tests/runtime/test_mock_driver.py runs this file."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import teenyc
from teenyc.ir import expr
from teenyc.nn import _replay
from teenyc.runtime.kernel import Kernel
from tests.runtime.on_mock_driver import (  # noqa: F401 (two are fixtures)
    TORCH_STREAM,
    Ladder,
    X,
    bits,
    current_context,
    events,
    simple,
)
from tests.runtime.on_mock_driver import torch as torch_on_the_mock  # noqa: F401

pytestmark = pytest.mark.usefixtures("torch_on_the_mock")


@pytest.fixture
def copy():
    """`copy(x, y, n, alpha)` writes `y`. It has another variant for an `x` that is not aligned."""
    kernel = Kernel(Ladder(simple("aligned", guard=(expr.divides(16, X),)), simple("any")))
    return lambda *arguments: kernel[1](*arguments)


def warmed(function, *arguments):
    """The function after enough calls to be recorded, and a list that grows whenever its Python runs."""
    runs = []
    replayed = _replay.replayed(lambda *given: runs.append(1) or function(*given))
    for _ in range(_replay.CALLS_BEFORE_RECORDING + 1):
        replayed(*arguments)
    runs.clear()
    events()
    return replayed, runs


def test_a_replay_follows_its_arguments_and_allocates_anew(copy):
    def host(x, unused, w, alpha):
        middle, y = x.new_empty(64), x.new_empty((4, 8))
        copy(x[8:], middle, 32, alpha)
        copy(middle[4:], y, 16, 2.0)
        copy(w, y[2], 8, 3.0)
        return y, None, w

    replayed, runs = warmed(host, torch.zeros(64), None, torch.zeros(64), 0.5)
    x, w = torch.zeros(2, 64)
    results = [replayed(x, None, w, 0.5) for _ in range(2)]
    launched = events()
    assert not runs and len(launched) == 6 and results[0][0].data_ptr() != results[1][0].data_ptr()
    for (y, nothing, same), (first, second, third) in zip(results, (launched[:3], launched[3:]), strict=True):
        assert (y.shape, nothing, same is w, first.stream) == ((4, 8), None, True, TORCH_STREAM)
        middle = first.arguments[1]
        assert first.arguments[:4] == [x.data_ptr() + 32, middle, 32, bits(0.5)]
        assert second.arguments[:4] == [middle + 16, y.data_ptr(), 16, bits(2.0)]
        assert third.arguments[:4] == [w.data_ptr(), y.data_ptr() + 64, 8, bits(3.0)]


def test_whatever_a_launch_depends_on_runs_the_function_again(copy, monkeypatch):
    def host(x, alpha):
        copy(x, y := x.new_empty(x.shape), 1, alpha)
        return y

    x, released = torch.zeros(8, 8), torch.zeros(8, 8)
    replayed, runs = warmed(host, x, 1.0)
    misaligned = torch.zeros(65)[1:].view(8, 8)
    for arguments, variant in (
        ((x, 2.0), "aligned"),
        ((x[:4], 1.0), "aligned"),
        ((x.T, 1.0), "aligned"),
        ((misaligned, 1.0), "any"),
    ):
        replayed(*arguments)
        assert (runs.pop(), [event.name for event in events()]) == (1, [variant])
    released.untyped_storage().resize_(0)
    for bad, message in (
        (x.double(), "points to f32"),
        (released, "not a dense"),
        (torch._neg_view(x), "negated"),
    ):
        with pytest.raises(teenyc.LaunchError, match=message):
            replayed(bad, 1.0)
    runs.clear()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(replayed, x, 1.0).result()
    assert runs.pop()
    for module, name in (_replay, "tf32_is_on"), (torch._C, "_cuda_getDevice"):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, lambda: 1)
            replayed(x, 1.0)
        assert runs.pop()
    replayed(x, 1.0)
    assert not runs


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("what", ["a torch op", "a copying view", "a written argument", "a global", "a view"])
def test_a_function_that_does_more_is_never_replayed(copy, what, inference):
    table = torch.zeros(64)

    def host(x):
        x.new_empty(64)  # Freed at once, so that a copy may take its place.
        source = x.T.reshape(64) if what == "a copying view" else table if what == "a global" else x
        y = x.new_empty(64)
        copy(source, x if what == "a written argument" else y, 8, 1.0)
        return y.zero_() if what == "a torch op" else y[:8] if what == "a view" else y

    with torch.inference_mode(inference):
        replayed, runs = warmed(host, x := torch.zeros(8, 8))
        replayed(x)
    assert runs


def test_arguments_that_overlap_may_be_replayed_but_are_not_recorded(copy):
    def host(a, b):
        copy(b, y := a.new_empty(8), 8, 1.0)
        copy(a, y, 8, 1.0)
        return y

    x = torch.zeros(8)
    replayed, _ = warmed(host, x, x.view(8))
    replayed(a := torch.zeros(8), b := torch.zeros(8))
    assert [event.arguments[0] for event in events()] == [b.data_ptr(), a.data_ptr()]
    replayed, runs = warmed(host, a, b)
    replayed(x, x.view(8))
    assert not runs
    replayed(x, x)
    assert [event.arguments[0] for event in events()] == [x.data_ptr()] * 4


def test_a_temporary_is_dropped_after_its_last_launch(copy, monkeypatch):
    def host(x):
        for _ in range(4):
            copy(x, x := x.new_empty(8), 8, 1.0)
        return x

    allocated, alive, allocate = [], [], torch._C._dynamo.guards._empty_strided_cpu

    def counted(*layout):
        allocated.append(weakref.ref(tensor := allocate(*layout)))
        alive.append(sum(each() is not None for each in allocated))
        return tensor

    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cpu", counted)
    warmed(host, x := torch.zeros(8))[0](x)
    assert alive == [1, 2, 2, 2]
