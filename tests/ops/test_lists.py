"""List parameters, on every device."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import teenyc
from teenyc import CompileError, KernelFault, LaunchError
from teenyc.driver import Job, Options
from teenyc.ir import expr
from tests.devices import launch_on_gpu
from tests.passes.harness import function_of

SOURCE = Path(__file__).with_name("lists.rs")
CHECKED = [{"cpu": "reference"}, {"cpu": "native"}, {"sanitize": True}]


@pytest.fixture(scope="module")
def kernels():
    return teenyc.load(SOURCE)


def aligned(count, dtype=np.float32, skew=0):
    block = np.zeros(count + 64, dtype)
    return block[-block.ctypes.data % 64 // block.itemsize + skew :][:count]


def ramps(sizes, dtype=np.float32):
    arrays = [aligned(size, dtype) for size in sizes]
    for place, array in enumerate(arrays):
        array[:] = (np.arange(array.size) + place) % 7
    return arrays


def kernel_of(parameters, body, **options):
    return teenyc.loads(f"#[kernel] fn k<T: Triton>({parameters}) {{ {body} }}", **options).k


@pytest.mark.parametrize("dtype", [np.float32, np.int8, ml_dtypes.bfloat16])
def test_each_member_meets_its_own_partner_size_and_scale(launch, kernels, dtype):
    sizes, scales = (700, 0, 1, 512, 33), [2, 9, -1, 3, 5]
    xs, ys = ramps(sizes, dtype), ramps(sizes, dtype)
    launch(kernels.axpy, None, tuple(xs), ys, sizes, scales, 2)
    for x, y, scale in zip(xs, ys, scales, strict=True):
        np.testing.assert_array_equal(y.astype(float), x.astype(float) * (1 + scale))


def test_a_list_of_another_length_runs_the_same_variant(launch):
    axpy = teenyc.load(SOURCE).axpy
    for count in (1, 3, 400):
        xs, ys = ramps([8] * count), ramps([8] * count)
        launch(axpy, None, xs, ys, [8] * count, [float(n) for n in range(count)], 1)
        assert all((y == x * (1 + n)).all() for n, (x, y) in enumerate(zip(xs, ys, strict=True)))
    assert len(axpy._variants()) == 1


def test_a_list_may_be_empty(launch):
    kernel = kernel_of(
        "xs: &[T::Pointer<i32>], ns: &[i32], out: T::Pointer<i32>",
        "let mut total = if xs.is_empty() { -1 } else { T::load(xs[0]) };"
        "for n in ns.iter() { total += n; } T::store(out, total);",
    )
    out = np.zeros(1, np.int32)
    for xs, ns, total in (([], [], -1), ([], [5, 6], 10), ([np.int32([7])], [], 7)):
        launch(kernel, 1, xs, ns, out)
        assert out[0] == total


MOVING = """
fn last<T: Triton, E: Dtype>(items: &[T::Pointer<E>]) -> T::Pointer<E> { items[items.len() - 1] }
#[kernel]
fn k<T: Triton>(xs: &[T::Pointer<i32>], y: T::Pointer<i32>, out: T::Pointer<i32>, flags: &[bool], reach: i32) {
    let lanes = T::arange(0, 32);
    let (mut previous, mut total, mut turn) = (y, T::zeros::<i32>(&[32]), 0);
    for x in xs {
        total = 2 * total + T::load(previous + lanes);
        if flags[turn] { previous = x; }
        turn += 1;
    }
    T::store(out + lanes, total);
    let mixed = T::where_(lanes % 3 == 0, xs[0] + lanes, T::where_(lanes % 3 == 1, last::<T, _>(xs), y) + lanes);
    T::store(out + 32 + lanes, T::load(mixed + reach));
}
"""


def test_members_pass_through_loops_branches_helpers_and_selects(launch):
    *xs, y = (np.arange(32, dtype=np.int32) + 100 * n for n in range(4))
    out = np.zeros((2, 32), np.int32)
    launch(teenyc.loads(MOVING).k, 1, xs, y, out, [True, False, True], 0)
    np.testing.assert_array_equal(out[0], 4 * y + 3 * xs[0])
    np.testing.assert_array_equal(out[1], np.choose(np.arange(32) % 3, [xs[0], xs[2], y]))


@pytest.mark.parametrize("options", CHECKED, ids=str)
def test_an_index_or_an_element_out_of_range_is_a_fault(options):
    pick, out = teenyc.load(SOURCE, **options).pick, np.zeros(4, np.int32)
    xs = list(np.arange(24, dtype=np.int32).reshape(3, 8))
    pick(xs, out, 2, 4)
    assert out.tolist() == [20, 21, 22, 23]
    for index in (3, -1, 2**32):
        with pytest.raises(
            KernelFault, match=rf"index {index} .* for `xs`, whose length is 3(.|\n)*lists.rs:20"
        ):
            pick(xs, out, index, 0)
    # Each of these lands in a neighbour.
    for offset, element in ((5, 8), (-1, -1)):
        with pytest.raises(
            KernelFault, match=rf"load at element {element} of `xs\[1\]`, whose elements are 0 to 7"
        ):
            pick(xs, out, 1, offset)
    with pytest.raises(KernelFault, match="out-of-bounds load"):
        pick(xs, out, 0, 2**40)
    with pytest.raises(KernelFault, match=r"`xs\[1\]`, which is null"):
        pick([xs[0], None], out, 1, 0)


@pytest.mark.gpu
def test_the_gpu_sanitizer_knows_the_members():
    pick, out = teenyc.load(SOURCE, sanitize=True).pick, np.zeros(4, np.int32)
    xs = list(np.arange(24, dtype=np.int32).reshape(3, 8))
    launch_on_gpu(pick, None, xs, out, 2, 4)
    assert out.tolist() == [20, 21, 22, 23]
    with pytest.raises(KernelFault, match="index 3 is out of range for `xs`"):
        launch_on_gpu(pick, None, xs, out, 3, 0)
    with pytest.raises(KernelFault, match="element 8 of a member of `xs`"):
        launch_on_gpu(pick, None, xs, out, 1, 5)
    *xs, y = np.zeros((4, 32), np.int32)
    moving, arguments = teenyc.loads(MOVING, sanitize=True).k, (xs, y, np.zeros(64, np.int32), [True] * 3)
    launch_on_gpu(moving, 1, *arguments, 0)
    with pytest.raises(KernelFault, match="element 32 of"):
        launch_on_gpu(moving, 1, *arguments, 1)


def test_a_sanitized_plan_asks_nothing_of_the_members_extents():
    body = "T::store((xs[0] + 4 * T::arange(0, 512)).cast::<u32>(), 1);"
    text = f"#[kernel] fn k<T: Triton>(xs: &[T::Pointer<u8>]) {{ {body} }}"
    plan = Job(function_of(text), Options(sanitize=True)).plan(lambda kind, condition: True).variant.plan
    assert "xs.extents" in plan.steps[0].arguments
    assert "extents" not in expr.show(expr.all_of(*plan.guard))


def test_the_sanitizer_finds_a_race_between_members_that_overlap():
    axpy, y = teenyc.load(SOURCE, sanitize=True).axpy, aligned(16)
    axpy(ramps([8, 8]), [y[:8], y[8:]], [8, 8], [1.0, 1.0], 1)
    with pytest.raises(KernelFault, match=r"race.*`ys\[[01]\]`"):
        axpy(ramps([8, 8]), [y[:8], y[7:15]], [8, 8], [1.0, 1.0], 1)


def test_a_store_to_one_member_is_seen_through_another_that_overlaps_it(launch):
    kernel = kernel_of(
        "xs: &[T::Pointer<i32>], ys: &[T::Pointer<i32>], out: T::Pointer<i32>, i: i32",
        "let at = T::arange(0, 256); T::store(xs[0] + at, at); T::store(xs[i] + at, at * 2);"
        "T::store(out + at, T::load(xs[0] + at)); T::store(ys[0] + at, at * 3);"
        "T::store(out + 256 + at, T::load(xs[i] + at));",
    )
    (a, b, c), out = np.zeros((3, 256), np.int32), np.zeros((2, 256), np.int32)
    for xs, ys, factors in (([a, b], [c], [1, 2]), ([a, a], [c], [2, 2]), ([a, b], [b], [1, 3])):
        launch(kernel, 1, xs, ys, out, 1)
        np.testing.assert_array_equal(out, np.outer(factors, np.arange(256)))


def test_guards_ask_about_every_member():
    axpy = teenyc.load(SOURCE, cpu="reference").axpy
    wanted = [expr.divides(16, expr.address("xs")), expr.divides(4, expr.arg("sizes"))]

    def granted(xs, sizes):
        axpy(xs, ramps([8, 8]), sizes, [1.0, 1.0], 1)
        return [fact in axpy._variants()[-1].plan.guard for fact in wanted]

    assert granted(ramps([8, 8]), [8, 4]) == [True, True]
    assert granted([aligned(8), aligned(8, skew=1)], [8, 4]) == [False, True]
    assert not granted(ramps([8, 8]), [8, 7])[1]


def test_an_explanation_blames_an_item_and_not_the_summary():
    axpy = teenyc.load(SOURCE, cpu="reference").axpy
    text = teenyc.explain(axpy, ramps([8, 8]), ramps([8, 8]), [8, 7], [1.0, 1.0], 1)
    assert "an item of `sizes` is no multiple of 4" in text
    text = teenyc.explain(axpy, [aligned(8), aligned(8, skew=1)], ramps([8, 8]), [8, 8], [1.0, 1.0], 1)
    assert "an item of `xs` starts at no multiple of 16" in text


@pytest.mark.parametrize(("parameter", "value"), [("&[f8e4m3]", [1.0]), ("&[f8e4m3]", []), ("f8e4m3", 1.0)])
def test_fp8_scalars_are_refused(parameter, value):
    with pytest.raises(LaunchError, match="`x` is f8e4m3, which a kernel takes through pointers only"):
        kernel_of(f"x: {parameter}", "")[1](value)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"xs": aligned(8)}, "`xs` takes a list or a tuple, not ndarray"),
        ({"xs": [aligned(8), 3]}, r"`xs\[1\]` is a pointer"),
        ({"xs": [aligned(8), aligned(8, np.int32)]}, r"`xs\[0\]` and `xs\[1\]` differ in dtype"),
        ({"xs": ramps([8, 8], np.int32)}, "both point to `D`"),
        ({"xs": [aligned(8), aligned(8)[::-1]]}, r"`xs\[1\]` has a negative stride"),
        ({"ys": [aligned(8), read_only(aligned(8))]}, r"`ys\[1\]` is read-only"),
        ({"sizes": [8, 2**31]}, r"`sizes\[1\]` is i32, and 2147483648 does not fit"),
        ({"sizes": [8, 8.0]}, r"`sizes\[1\]` is i32, but was given float"),
        ({"sizes": [0] * 65537}, "past the limit of 65536"),
    ],
)
def test_a_bad_list_is_refused(kernels, changed, message):
    good = {"xs": ramps([8, 8]), "ys": ramps([8, 8]), "sizes": [8, 8], "scales": [1.0, 1.0], "parts": 1}
    with pytest.raises(LaunchError, match=message):
        kernels.axpy(**good | changed)


@pytest.mark.parametrize(
    ("parameters", "body", "message"),
    [
        ("xs: &[i32]", "xs[T::arange(0, 4)];", "a list's index is a scalar integer"),
        ("xs: &[i32]", "xs[0..2];", "not a range"),
        ("mut xs: &[i32]", "xs[0] = 1;", "cannot be assigned to"),
        (
            "xs: &[i32], ys: &[i32], c: bool",
            "let zs = if c { xs } else { ys };",
            "must be known while compiling",
        ),
        ("xs: &[i32]", "T::zeros::<f32>(xs);", "`shape` needs a length that is known while compiling"),
        ("xs: [i32; 4]", "", "or a slice of either"),
        ("xs: &[&[i32]]", "", "or a slice of either"),
    ],
)
def test_what_a_list_cannot_do_is_an_error(parameters, body, message):
    with pytest.raises(CompileError, match=message):
        kernel_of(parameters, body)[1](*[True if "bool" in each else [1] for each in parameters.split(", ")])


def test_tuning_and_verifying_leave_one_launch_s_work(launch):
    verified = teenyc.load(SOURCE, verify=True).axpy
    for kernel in (verified, verified.tune(BLOCK=[64, 128])):
        xs, ys = ramps([40, 0, 9]), ramps([40, 0, 9])
        launch(kernel, None, xs, ys, [40, 0, 9], [1.0, 1.0, 2.0], 1)
        np.testing.assert_array_equal(np.concatenate(ys), np.concatenate([2 * xs[0], 3 * xs[2]]))


def test_verifying_names_the_member_that_differs(monkeypatch):
    monkeypatch.setattr("teenyc.runtime.on_cpu.run", lambda *args, **keywords: None)
    axpy = teenyc.load(SOURCE, verify=True, cpu="reference").axpy
    with pytest.raises(KernelFault, match=r"element \[0\] of `ys\[1\]` is 1.0, and the definition gives 3.0"):
        axpy(ramps([4, 4]), ramps([4, 4]), [0, 4], [1.0, 2.0], 1)


@pytest.mark.gpu
def test_a_graph_keeps_the_tables_that_it_captured(kernels):
    import torch

    count, graph = 700, torch.cuda.CUDAGraph()
    xs, ys, others = ([torch.ones(40, device="cuda") for _ in range(count)] for _ in range(3))
    kernels.axpy(xs, others, [40] * count, [0.0] * count, 1)
    with torch.cuda.graph(graph):
        kernels.axpy(xs, ys, [40] * count, [float(n) for n in range(count)], 1)
    for _ in range(2):
        kernels.axpy(xs, others, [40] * count, [1.0] * count, 1)
        graph.replay()
    assert (torch.stack(ys).cpu() == 1 + 2 * torch.arange(count)[:, None]).all()
    assert (torch.stack(others) == 3).all()
