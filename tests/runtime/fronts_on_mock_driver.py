"""Repeated launches, which fronts take past the general path. test_mock_driver.py runs this file."""
# ruff: noqa: F811 (fixtures are imported)

import inspect

import numpy as np
import pytest

import teenyc
from teenyc.ir import expr
from teenyc.ir.signature import ConstParam, Param, Signature
from teenyc.runtime import entry, fronts
from teenyc.runtime.code import Choice
from teenyc.runtime.kernel import Kernel
from tests.buffers import cdiv
from tests.runtime.mock_launches import (  # noqa: F401 (some are fixtures)
    POINTERS,
    TORCH_STREAM,
    USER_GRID,
    Ladder,
    Launched,
    N,
    OnDevice,
    X,
    Y,
    bits,
    current_context,
    events,
    general_launches,
    simple,
    torch,
    variant,
)
from tests.runtime.samples import kernels


def memo_size(kernel):
    return sum(len(each.program.memo) for each in kernel._launchers.values())


def test_a_repeated_launch_skips_the_checks_but_follows_what_changes(torch):
    kernel = Kernel(code := Ladder(simple()))
    for alpha, grid in (
        (1.0, 4),
        (2.5, (4,)),
        (-3.0, [4, 1]),
        (0.0, lambda named: named["n"] // named["BLOCK"]),
    ):
        x, y = torch.zeros(64), torch.zeros(64)
        kernel[grid](x, y, 32, alpha=alpha)
        passed = [x.data_ptr(), y.data_ptr(), 32, bits(alpha), 0, 0]
        assert events() == [Launched("only", [4, 1, 1], 128, TORCH_STREAM, 100, passed)]
        assert (x._version, y._version, code.lookups) == (0, 1, 1)
    kernel[5](x, y, 32, 1.0)
    assert events()[0].grid == [5, 1, 1]


@pytest.mark.parametrize("library", ["torch", "other"])
def test_alignment_and_overlap_are_tested_on_every_call(request, library):
    apart = ("disjoint", X, expr.add(X, 256), Y, expr.add(Y, 256))
    kernel = Kernel(Ladder(
        simple("fast", guard=(expr.divides(16, X), expr.divides(16, Y), apart)),
        simple("same", guard=(expr.equal(X, Y),)),
        simple("any"),
    ))  # fmt: skip
    buffer = request.getfixturevalue("torch").zeros(256) if library == "torch" else np.zeros(256, np.float32)

    def view(start):
        if library == "torch":
            return buffer[start : start + 64]
        array = OnDevice()
        array.__cuda_array_interface__ = buffer[start : start + 64].__array_interface__
        return array

    for start, name in [(64, "fast"), (65, "any"), (0, "same"), (60, "any"), (128, "fast")] * 2:
        kernel[1](view(0), view(start), 64, 1.0)
        assert [event.name for event in events()] == [name]


def test_a_remembered_launch_does_not_excuse_a_bad_one(torch):
    kernel, x, y, released = Kernel(Ladder(simple())), torch.zeros(64), torch.zeros(64), torch.zeros(64)
    released.untyped_storage().resize_(0)
    for n in (1, 64, 1, 64):
        kernel[1](x, y, n, 1.0)
    events()
    for args, keywords, message in (
        ((x, y[:63], 64, 1.0), {}, "`y` is too short"),
        ((x.double(), y, 64, 1.0), {}, "`x` points to f32"),
        ((torch._neg_view(x), y, 64, 1.0), {}, "negated"),
        ((torch.nested.nested_tensor([x, x]), y, 64, 1.0), {}, "`x` is not a dense tensor"),
        ((released, y, 64, 1.0), {}, "`x` is not a dense tensor"),
        ((x, y, 64.0, 1.0), {}, "`n` is i32"),
        ((x, y, True, 1.0), {}, "`n` is i32"),
        ((x, y, 64, 1e300), {}, "does not fit"),
        ((x, y, 64, "1"), {}, "`alpha` is f32"),
        ((x, y, 64, 1.0, 8), {}, "takes 4 arguments"),
        ((x, y, 64, 1.0), {"BLOK": 8}, "`BLOK`"),
        ((x, y, 64, 1.0), {"stream": "fast"}, "`stream`"),
    ):
        with pytest.raises(teenyc.LaunchError, match=message):
            kernel[1](*args, **keywords)
    with torch._subclasses.FakeTensorMode() as mode:
        kernel[1](mode.from_tensor(x), mode.from_tensor(y), 64, 1.0)
    assert events() == []


def counted_kernel(dtype="i32", guard=(), **parts):
    """It takes `n` and a `seed`. A launch that meets `guard` runs a variant of its own."""
    signature = Signature(
        "kernel", (*POINTERS, Param("n", "i32", False), Param("seed", dtype, False)), **parts
    )
    variants = [variant(("special", ("n", "seed"), USER_GRID), guard=guard)] if guard else []
    code = Ladder(*variants, variant(("any", ("n", "seed"), USER_GRID)), signature=signature)
    return Kernel(code), code


@pytest.mark.parametrize("dtype", ["i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64"])
def test_an_integer_that_the_host_never_reads_is_passed_afresh(torch, dtype):
    (kernel, _), x, width = counted_kernel(dtype), torch.zeros(8), int(dtype[1:])
    held, low = kernel[1], -(2 ** (width - 1)) * (dtype[0] == "i")
    seeds = [*range(20), low, low + 2**width - 1]
    for seed in seeds:
        held(x, x, 8, seed)
    assert [event.arguments[1] % 2**width for event in events()] == [seed % 2**width for seed in seeds]
    assert memo_size(kernel) == 1
    for bad, message in (
        (low - 1, "does not fit"),
        (low + 2**width, "does not fit"),
        (1.0, "float"),
        (True, "bool"),
    ):
        with pytest.raises(teenyc.LaunchError, match=message):
            held(x, x, 8, bad)
    assert events() == []


def test_an_integer_that_a_later_guard_reads_is_tested_again(torch):
    guard = (expr.equal(N, 4), expr.divides(2, expr.arg("seed")))
    kernel, x = counted_kernel(guard=(expr.all_of(*guard),))[0], torch.zeros(8)
    calls = [(n, seed) for n in (8, 4, 8, 4) for seed in range(6)]
    for n, seed in calls:
        kernel[1](x, x, n, seed)
    expected = [("special" if (n, seed % 2) == (4, 0) else "any", [n, seed]) for n, seed in calls]
    assert [(event.name, event.arguments[:2]) for event in events()] == expected


def test_a_new_size_does_not_take_the_general_path(torch, general_launches):
    kernel = Kernel(Ladder(simple("even", guard=(expr.divides(2, N),)), simple("odd")))
    for n in range(1, 60):
        x, y = torch.zeros(n, 3)[:, 1], torch.zeros(n)
        kernel[cdiv(n, 8)](x, y, n, 1.0)
        passed = [x.data_ptr(), y.data_ptr(), n, bits(1.0), 0, 0]
        assert events() == [
            Launched("odd" if n % 2 else "even", [cdiv(n, 8), 1, 1], 128, TORCH_STREAM, 100, passed)
        ]
    assert general_launches == [1, 2, 3, 4]  # One for each variant, and two to leave a front for any size.


def test_tensors_of_other_shapes_are_measured_afresh(torch, general_launches):
    kernel, buffer = Kernel(Ladder(simple())), torch.zeros(400)
    views = [
        *(((rows, 4), (4, 1), 4 * rows) for rows in (3, 3, 5, 0)),
        ((5, 4), (9, 1), 40),
        ((5, 4), (0, 1), 4),
        ((1, 7), (99, 1), 7),
        ((3, 7), (99, 1), 205),
        ((4, 6), (1, 4), 24),
    ]
    for shape, strides, extent in views * 2:
        y = buffer.as_strided(shape, strides)
        kernel[1](None, y, extent, 1.0)
        with pytest.raises(
            teenyc.LaunchError, match=rf"too short \(n = {extent + 1}, extent\(y\) = {extent}\)"
        ):
            kernel[1](None, y, extent + 1, 1.0)
    assert len(events()) == 18
    assert [n for n in general_launches if n in {extent for _, _, extent in views}] == [12, 12, 20, 40]


def test_a_front_takes_every_kind_of_number_that_the_general_path_does(torch, general_launches):
    kernel, x = Kernel(Ladder(simple())), torch.zeros(64)
    for n, alpha, grid in [(8, 1.0, 2)] * 2 + [
        (np.int64(9), 2, np.int32(3)),
        (10, np.float32(0.5), [4]),
        (12, 1.0, torch.Size([6, 2])),
        (11, -np.inf, (5, 1, 1)),
    ]:
        kernel[grid](x, x, n, alpha)
        assert [(each.grid[0], each.arguments[2:4]) for each in events()] == [
            (np.ravel(grid)[0], [n, bits(alpha)])
        ]
    assert general_launches == [8, 8]
    for grid in (2.0, (2.0,), (), (1, 1, 1, 1), -1, (1, 65536), "2"):
        with pytest.raises(teenyc.LaunchError, match="grid"):
            kernel[grid](x, x, 8, 1.0)
    for keywords in ({"BLOCK": 8.0}, {"BLOCK": [8]}, {"num_warps": 3}):
        with pytest.raises(teenyc.LaunchError, match=f"`{next(iter(keywords))}` is"):
            kernel[2](x, x, 8, 1.0, **keywords)
    with pytest.raises(teenyc.LaunchError, match="does not fit"):
        kernel[2](x, x, -(2**31) - 1, 1.0)
    with pytest.raises(teenyc.LaunchError, match="missing alpha"):
        kernel[2](x, x, 8)
    version = x._version
    kernel[0](x, x, 8, 1.0)
    assert (events(), x._version) == ([], version)


def test_parameters_may_have_the_names_that_generated_code_uses(torch):
    names = ("grid", "type", "extra", "unknown", "given0", "memo", "run")
    params = (*POINTERS, *(Param(name, "i32", False) for name in names))
    signature = Signature(
        "kernel", params, consts=(ConstParam("settings", "i32"), ConstParam("const0", "i32"))
    )
    kernel, x = Kernel(Ladder(variant(("only", names, USER_GRID)), signature=signature)), torch.zeros(8)
    for turn in range(4):
        values = dict(zip(names, range(turn, turn + 7), strict=True))
        kernel[lambda named: (named["settings"], named["const0"], named["grid"] + 1)](
            x, x, **values, settings=2, const0=3
        )
        assert events() == [
            Launched("only", [2, 3, turn + 1], 128, TORCH_STREAM, 100, [*values.values(), 0, 0])
        ]
    assert memo_size(kernel) == 2
    assert set(names) <= set(inspect.signature(kernel[1]).parameters)
    # A debugger reads and writes a frame's variables by their names.
    assert len(set(own := kernel[1].__code__.co_varnames)) == len(own)


def test_kinds_of_call_past_the_limit_generate_nothing(torch, general_launches, monkeypatch):
    monkeypatch.setattr(entry, "_MOST_FRONTS", 2)
    kernel = Kernel(Ladder(simple()))
    for rank in (1, 1, 2, 3, 4):  # The second front takes the place of the first.
        kernel[1](None, torch.zeros([4] * rank), rank, 1.0)
    monkeypatch.delattr(entry, "defined")
    for rank in (2, 3, 4):
        kernel[1](None, torch.zeros([4] * rank), rank, 1.0)
    assert (general_launches, len(events())) == ([1, 1, 2, 3, 4, 4], 8)


def test_an_integer_that_the_grid_or_tuning_reads_is_never_passed_afresh(torch):
    class ByKey:
        candidates, key = [{}], ["seed"]

        def choose(self, request):
            asked.append(request.scalars["seed"])
            return Choice({}, lambda key: {} if key[0] in asked else None)

    asked, x = [], torch.zeros(8)
    by_grid = counted_kernel(grid=(expr.cdiv(expr.arg("seed"), 4),))[0]
    tuned = Kernel(counted_kernel()[1], ByKey())
    for seed in range(1, 10):
        by_grid(x, x, 8, seed)
        assert events()[0].grid[0] == cdiv(seed, 4)
        tuned[1](x, x, 8, seed)
        assert events()[0].arguments[1] == asked[-1] == seed


def test_a_remembered_launch_is_still_seen_by_make_fx(torch):
    scale, x, y = kernels().scale, torch.zeros(8), torch.zeros(8)
    Ladder(variant(("only", ("x", "y"), USER_GRID))).stand_in_for(scale._code)
    scale(x, None, y, 8, 1.0)
    traced = torch.fx.experimental.proxy_tensor.make_fx(lambda x, y: scale(x, None, y, 8, 1.0))(x, y)
    assert "teenyc.launch" in traced.code


def test_a_grid_in_a_tensor_is_read_each_time(torch):
    kernel, x, size = Kernel(Ladder(simple())), torch.zeros(8), torch.tensor(1)
    for _ in range(3):
        kernel[size.add_(1)](x, x, 8, 1.0)
    assert [event.grid[0] for event in events()] == [2, 3, 4]


def test_what_is_remembered_is_bounded(torch, monkeypatch):
    monkeypatch.setattr(fronts, "MEMO_SIZE", 10)
    kernel, x = Kernel(Ladder(simple())), torch.zeros(64)
    for n in range(50):
        kernel[1](x, x, n, 1.0)
    assert [event.arguments[2] for event in events()] == list(range(50))
    assert 0 < memo_size(kernel) <= 10
