"""Tensor-core products that run while the program goes on."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.backend.triton.harness import compiled, detours, on_triton, phases
from tests.devices import launch_on_gpu
from tests.passes.harness import integers, kernel, source


def looping(*lines):
    body = f"""let rows = T::expand_dims(T::arange(0, 128), 1);
    let (left, right) = (rows * 32 + T::arange(0, 32), T::expand_dims(T::arange(0, 32), 1) * 64 + T::arange(0, 64));
    let mut total = T::zeros::<f32>(&[128, 64]);
    let mut kept = T::zeros::<f32>(&[128, 1]);
    for step in 0..n {{
        let (i, j) = (step * 4096 + left, step * 2048 + right);
        {" ".join(lines)}
    }}
    T::store(y + rows * 64 + T::arange(0, 64), total + kept);"""
    return source("a: *f16, b: *f16, c: *f16, y: *f32, n: i32", body)


def adding(left):
    return f"total = T::dot({left}, T::load(b + j), Some(total), InputPrecision::IEEE);"


FIRST, SECOND = adding("T::load(a + i)"), adding("T::load(c + i)")
CHAINS = {
    "direct": looping(FIRST, SECOND),
    "scaled between": looping(FIRST, "total = total * 2.0;", SECOND),
    "by additions": looping(
        *(each.replace("= T::dot", "+= T::dot").replace("Some(total)", "None") for each in (FIRST, SECOND))
    ),
}
COMPUTED_OPERAND = looping(
    adding("T::load(a + i) + 1.0"), "if step == 2 { kept = T::sum(total, Some(1), true); }"
)


def test_two_products_add_into_one_total(launch):
    a, b, c = (integers(*shape, dtype=np.float16) for shape in ((6, 128, 32), (6, 32, 64), (7, 128, 32)))
    launch(kernel(CHAINS["direct"], eager=False), 1, a, b, c, y := np.zeros((128, 64), np.float32), 6)
    assert_array_equal(y, ((a + c[:6]).astype(np.float64) @ b).sum(0))


def steps_of(ttgir):
    return " ".join(re.findall("tc_gen5_mma|wait_barrier|tmem_load", ttgir))


@pytest.mark.parametrize("name", CHAINS)
def test_on_blackwell_each_product_of_a_chain_is_waited_for(name):
    steps = steps_of(phases(CHAINS[name], arch=100, n=6)["ttgir"])
    assert steps.count("tc_gen5_mma wait_barrier") == steps.count("tc_gen5_mma") == 2


@on_triton(6)
def test_the_check_finds_a_chain_that_was_pipelined():
    unchecked = phases(CHAINS["direct"], arch=100, without=["unpipeline", "early_reads"], n=6)
    assert "tc_gen5_mma tmem_load" in steps_of(unchecked["ttgir"])
    checked = compiled(CHAINS["direct"], 100, without=["unpipeline"], n=6)
    assert "without pipelining, since otherwise it would read a product" in detours(checked)[0]
    (ttgir,) = (each.text for each in checked.trace if each.phase == "ttgir")
    assert steps_of(ttgir).count("tc_gen5_mma wait_barrier") == 2


@pytest.mark.parametrize(("arch", "overlap"), [(90, "pendings = 1"), (100, "memdesc<2x1xi64")])
def test_a_plain_loop_keeps_its_pipeline(arch, overlap):
    assert overlap in phases(looping(FIRST), arch=arch, n=6)["ttgir"]


def test_a_total_may_be_read_while_an_operand_is_in_registers(launch):
    a, b = integers(6, 128, 32, dtype=np.float16), integers(6, 32, 64, dtype=np.float16)
    launch(kernel(COMPUTED_OPERAND, eager=False), 1, a, b, a, y := np.zeros((128, 64), np.float32), 6)
    products = (a.astype(np.float64) + 1) @ b
    assert_array_equal(y, products.sum(0) + products[:3].sum((0, 2))[:, None])


@on_triton(6, 7, 8)
def test_a_product_of_registers_ends_before_they_are_written_again():
    assert set(re.findall(r"wgmma\.wait_group\S* (\d+)", phases(COMPUTED_OPERAND, n=6)["ptx"])) == {"0"}


@on_triton(6)
def test_the_check_finds_a_total_read_while_a_product_runs():
    assert (
        "it would read a product"
        in detours(compiled(COMPUTED_OPERAND, without=["register_operands"], n=6))[0]
    )


@pytest.mark.parametrize(("arch", "product"), [(90, "wgmma.mma_async"), (100, "tcgen05.mma")])
def test_a_fence_stands_between_a_copy_and_the_product_that_reads_it(arch, product):
    steps = re.findall(
        rf"cp\.async\.wait_group|fence\.proxy\.async|{product}", phases(looping(FIRST), arch=arch, n=6)["ptx"]
    )
    assert product in steps
    assert f"cp.async.wait_group {product}" not in " ".join(steps)


def test_a_loop_that_asserts_is_not_pipelined():
    assert "async_copy" not in phases(looping(FIRST, 'T::device_assert(step < 9, "few");'), n=6)["ttgir"]


@on_triton(6, 7, 8)
def test_all_warps_have_read_a_total_before_the_next_product_overwrites_it():
    ttgir = phases(CHAINS["scaled between"], arch=100, n=6)["ttgir"]
    assert len(re.findall(r"tmem_load.*\n\s*gpu\.barrier", ttgir)) == ttgir.count("tmem_load") > 0


def test_a_total_in_tensor_memory_may_be_cleared_by_rows():
    assert (
        "tcgen05"
        in phases(looping("total = T::where_(rows != step, total, 0.0);", FIRST), arch=100, n=6)["ptx"]
    )


def sharing(use, described=False):
    """The left tile of each product, `u`, has one more use. `v` is the right one."""
    view = "T::make_tensor_descriptor({}, &[n * 64, 64], &[64, 1], &[64, 64])"
    load = (
        f"T::load_tensor_descriptor({view}, &[step * 64, 0])"
        if described
        else "T::load({} + step * 4096 + cells)"
    )
    body = f"""let cells = T::expand_dims(T::arange(0, 64), 1) * 64 + T::arange(0, 64);
    let (mut total, mut other) = (T::zeros::<f32>(&[64, 64]), T::zeros::<f32>(&[64, 64]));
    for step in 0..n {{
        let (u, v) = ({load.format("a")}, {load.format("b")});
        {use}
        total = T::dot(u, v, Some(total), InputPrecision::IEEE);
    }}
    T::store(y + T::program_id(Axis::X) * 4096 + cells, total + other);"""
    return source("a: *f16, b: *f16, y: *f32, n: i32", body)


OTHER_USES = {
    "left added": ("other += u.cast::<f32>();", lambda u, v: u.sum(0)),
    "right added": ("other += v.cast::<f32>();", lambda u, v: v.sum(0)),
    "left reduced": (
        "other += T::max(u.cast::<f32>(), Some(1), true);",
        lambda u, v: u.max(2, keepdims=True).sum(0),
    ),
    "in two products": (
        "other = T::dot(T::trans(v), u, Some(other), InputPrecision::IEEE);",
        lambda u, v: (v.mT @ u).sum(0),
    ),
}
by_each_copy = pytest.mark.parametrize("described", [False, True], ids=["cp.async", "tma"])


@by_each_copy
@pytest.mark.parametrize("name", OTHER_USES)
def test_an_operand_may_have_another_use(launch, name, described):
    use, expected = OTHER_USES[name]
    (a, b), programs = integers(2, 9, 64, 64, dtype=np.float16), 1000 if launch is launch_on_gpu else 1
    y = np.zeros((programs, 64, 64), np.float32)
    launch(kernel(sharing(use, described), eager=False), programs, a, b, y, 9)
    u, v = a.astype(np.float64), b.astype(np.float64)
    assert_array_equal(y, np.broadcast_to((u @ v).sum(0) + expected(u, v), y.shape))


@by_each_copy
def test_a_product_ends_before_a_copy_overwrites_its_operand(described):
    text = sharing(OTHER_USES["left added"][0], described)
    unmended = phases(text, without=["shared_operands", "early_writes"], n=6)["ttgir"]
    # Two tiles are in flight, so only the right operand has a slot to spare for the product that runs on.
    assert re.findall(r"local_alloc.*<(\d)x64x64xf16", unmended) == ["2", "3"] and "pendings = 1" in unmended
    assert "overwrite an operand" in detours(compiled(text, without=["shared_operands"], n=6))[0]
    ptx = phases(text, n=6)["ptx"]
    assert "cp.async" in ptx
    assert re.findall(
        r"wgmma\.commit_group|wait_group\S* \d|cp\.async\.(?:cg|bulk)", ptx.partition("wgmma.mma")[2]
    )[:2] == [
        "wgmma.commit_group",
        "wait_group.sync.aligned 0",
    ]


@by_each_copy
@pytest.mark.parametrize("arch", [90, 100])
def test_operands_with_one_use_are_left_alone(arch, described):
    text = sharing("", described)
    unchecked = phases(text, arch=arch, without=["shared_operands", "early_writes"], n=6)
    assert phases(text, arch=arch, n=6)["ptx"] == unchecked["ptx"]
