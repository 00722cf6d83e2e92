"""Under `eager` a CPU's blocks shrink, so that sides of 1 to 150 and sums of up to 300 reach every kind of them."""

import itertools
import random

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from teenyc.driver import Job
from teenyc.executor.buffers import Buffer
from teenyc.executor.run import run
from teenyc.executor.values import NUMPY_DTYPES
from teenyc.ir import expr
from teenyc.ir.dtypes import DTYPES
from teenyc.ir.options import Options
from teenyc.ir.processors import PROCESSORS
from teenyc.passes.shared.context import Context
from teenyc.passes.shared.cpu_product_costs import Costs, Form, Sizes
from teenyc.passes.shared.facts import Facts, judge_by_launch
from tests.buffers import cdiv, element_strides
from tests.devices import on_cpu
from tests.passes.formulas.product_kernels import (
    BY_ADDENDS,
    CONVOLUTION,
    DIRECT_CONVOLUTION,
    batched,
    gemm,
    gram,
)
from tests.passes.formulas.test_products import exact, matrices, multiplied
from tests.passes.harness import fired, function_of, integers, kernel, leaves_for, source

PACKS_ROWS, PACKS_COLUMNS = (f"packs the operand that follows `{index}`" for index in "ij")
ALONG, SPLIT = "along the sum", "share each sum"


def natively(launched, grid, *arguments):
    on_cpu(launched, "native")[grid](*arguments)


def said(launched):
    remarks = launched._code.standing(launched._variants()[-1]).remarks
    (line,) = (line for line in remarks if "its registers hold" in line)
    return line


def choices(line):
    return {text for text in (PACKS_ROWS, PACKS_COLUMNS, ALONG, SPLIT) if text in line}


@pytest.mark.parametrize(
    ("orders", "sizes", "wanted"),
    [
        ("CFC", [(13, 17, 5), (150, 45, 70), (12, 32, 64), (7, 300, 2)], {PACKS_COLUMNS}),
        ("FCC", [(13, 17, 5), (140, 75, 37)], {PACKS_ROWS, PACKS_COLUMNS}),
        ("CCC", [(9, 20, 301)], {PACKS_COLUMNS, SPLIT}),
        ("CFC", [(1, 37, 29), (1, 2, 12), (1, 300, 264)], {ALONG}),
        ("FFC", [(3, 7, 75), (6, 50, 16)], {PACKS_ROWS, ALONG}),
        ("CCC", [(2, 70, 21), (2, 600, 3)], set()),
        ("FCC", [(5, 19, 300)], {SPLIT}),
    ],
)
def test_each_schedule_gives_the_product(orders, sizes, wanted):
    product = kernel(gemm())
    for size in sizes:
        a, b, c = matrices(*size, orders=orders)
        assert_array_equal(multiplied(natively, product, a, b, c), exact(a, b), str(size))
    assert choices(said(product)) == wanted
    assert len(product._variants()) == 1


@pytest.mark.parametrize(
    ("dtype", "size", "orders"),
    [("f16", (20, 19, 37), "CFF"), ("bf16", (40, 2, 50), "CCC"), ("f64", (9, 21, 35), "CFC")],
)
def test_other_floats(dtype, size, orders):
    element = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f64": np.float64}[dtype]
    product, (a, b, c) = kernel(gemm(dtype, "IEEE")), matrices(*size, element, orders)
    if dtype == "f64":
        a, c = a + 2**-30, c.astype(np.float64)
    assert_array_equal(multiplied(natively, product, a, b, c), exact(a, b))
    assert said(product)


@pytest.mark.parametrize(("m", "k"), [(30, 3000), (1, 40000)])
def test_sums_of_i8_are_exact_past_what_an_f32_holds(m, k):
    product, c = kernel(gemm("i8", "IEEE"), eager=False), np.zeros((m, 300), np.int32)
    a, b = np.full((m, k), 127, np.int8), np.full((300, k), 127, np.int8).T
    assert_array_equal(multiplied(natively, product, a, b, c), np.full_like(c, 127 * 127 * k))
    assert said(product)


@pytest.mark.parametrize("size", [(14, 21, 37), (3, 9, 29)])
def test_a_prologue_adds_nothing_past_the_end_of_the_sum(size):
    added = "T::store(at, T::load(at, Some(inside)) + total, Some(inside))"
    product = kernel(gemm(left="T::where_(live, x + 1.0, 0.0)", right="y * y - 2.0", write=added))
    a, b, c = matrices(*size, orders="CFC")
    expected = c + exact(a + 1, b * b - 2)
    assert_array_equal(multiplied(natively, product, a, b, c), expected)
    assert said(product)


def test_two_products_feed_a_store_and_an_atomic():
    both = "T::store(at, total * other, Some(inside)); T::atomic_add(_d + (columns * m + rows), other, Some(inside))"
    product, (m, n, k) = kernel(gemm(write=both, second=True)), (20, 37, 9)
    a, b, c, d = integers(m, k), integers(k, 2 * n), integers(m, n), np.ones((n, m), np.float32)
    multiplied(natively, product, a, b, c, d)
    assert_array_equal(c, exact(a, b[:, :n]) * exact(a, b[:, n:]))
    assert_array_equal(d.T, exact(a, b[:, n:]) + 1)
    assert said(product)


def test_a_matrix_times_its_own_transpose():
    product, (m, k) = kernel(gram("IEEE")), (37, 70)
    a, shift, c = integers(m, k), integers(m), integers(m, m)
    natively(product, (cdiv(m, 16),) * 2, a, shift, c, m, k, *element_strides(a))
    assert_array_equal(c, exact(a, a.T) + shift)
    assert said(product)


@pytest.mark.parametrize(("side", "is_scheduled"), [(4, False), (12, True)])
def test_a_batch_of_tiny_products_keeps_its_tiles(side, is_scheduled):
    body = f"""let i = T::arange(0, {side});
    let at = (T::program_id(Axis::X) * {side} + i[(.., None)]) * {side} + i[(None, ..)];
    T::store(c + at, T::dot(T::load(a + at), T::load(b + at)));"""
    product = kernel(source("a: *f32, b: *f32, c: *f32", body), eager=False)
    a, b, c = integers(3, 500, side, side)
    natively(product, 500, a, b, c)
    assert_array_equal(c, a @ b)
    assert ("schedule_formulas" in fired(product)) == is_scheduled


@pytest.mark.parametrize("shares_b", [False, True])
def test_a_batch_of_products(shares_b):
    product, (items, m, n, k) = kernel(batched(shares_b)), (3, 11, 21, 23)
    a, c = integers(items, m, k, dtype=np.float16), integers(items, m, n)
    b = integers(1 if shares_b else items, k, n, dtype=np.float16)
    natively(product, (cdiv(m, 16), cdiv(n, 16), items), a, b, c, m, n, k)
    assert_array_equal(c, exact(a, b))
    assert said(product)


@pytest.mark.parametrize(("m", "n", "k"), [(21, 19, 11), (9, 3, 3)])
def test_a_convolution(m, n, k):
    convolve, y = kernel(CONVOLUTION), integers(2, m, n)
    x, w = integers(2, m, k, dtype=np.float16), integers(3, k, n, dtype=np.float16)
    natively(convolve, (cdiv(m, 16), cdiv(n, 16), 2), x, w, y, m, n, k, 3)
    padded = np.pad(x, [(0, 0), (1, 1), (0, 0)])
    assert_array_equal(y, sum(exact(padded[:, tap : tap + m], w[tap]) for tap in range(3)))
    assert said(convolve)


def test_a_convolution_with_no_dot_and_with_rows_that_end_within_a_vector():
    convolve, (inputs, outputs, height, width) = kernel(DIRECT_CONVOLUTION), (9, 8, 5, 11)
    x, w, y = (
        integers(inputs, height, width),
        integers(outputs, inputs, 3, 3),
        integers(outputs, height, width),
    )
    natively(convolve, (1, outputs, height), x, w, y, inputs, outputs, height, width)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
    assert_array_equal(y, np.einsum("ihwab,oiab->ohw", windows, w))
    assert said(convolve)


def test_a_product_that_is_written_an_addend_at_a_time_is_read_in_vectors():
    product, (a, b, c) = kernel(BY_ADDENDS), matrices(2, 19, 30, orders="CFC")
    assert_array_equal(multiplied(natively, product, a, b, c), exact(a, b))
    assert choices(said(product)) == {ALONG}


def interpreted(processor, a, b, c):
    """Runs the plan on the executor, which tests every access, and fills private memory with NaN."""
    function, (m, n), k = function_of(gemm()), c.shape, a.shape[1]
    scalars = zip(
        (param.name for param in function.params[4:]), (m, n, k, *element_strides(a, b, c)), strict=True
    )
    values, arrays = dict(scalars), {"a": a, "b": b, "c": c}
    leaves = leaves_for(function, (cdiv(m, 16), cdiv(n, 16)), **values)
    plan, _, functions = (
        Job(function, Options(eager=True), processor=processor).plan(judge_by_launch(leaves)).variant
    )
    values |= {name: expr.evaluate(value, leaves) for name, _, value in plan.computed}
    for name, dtype, elements in plan.scratch:
        arrays[name] = np.empty(expr.evaluate(elements, leaves), NUMPY_DTYPES[DTYPES[dtype]])
    values |= {name: Buffer(name, x.ctypes.data, DTYPES["f32"], 0, x.size) for name, x in arrays.items()}
    assert "schedule_formulas" in plan.passes
    for step, code in zip(plan.steps, functions, strict=True):
        run(
            code,
            tuple(expr.evaluate(size, leaves) for size in step.grid),
            [values[n] for n in step.arguments],
        )


@pytest.mark.parametrize("processor", PROCESSORS.values(), ids=PROCESSORS)
@pytest.mark.parametrize(
    ("size", "orders"), [((7, 19, 17), "CFC"), ((7, 17, 17), "FCC"), ((3, 5, 19), "FFC"), ((2, 3, 9), "CCC")]
)
def test_no_access_that_goes_untested_leaves_its_buffer(processor, size, orders):
    a, b, c = matrices(*size, orders=orders)
    interpreted(processor, a, b, c)
    assert_array_equal(c, exact(a, b))


def test_no_block_outgrows_the_private_memory_that_holds_it():
    chance = random.Random(0)
    settings = itertools.product(PROCESSORS.values(), (4, 8), Form, *[(False, True)] * 2, (1, 2))
    for processor, element_bytes, form, eager, packs_left, products in settings:
        for _ in range(8):
            context = Context(Facts(lambda *_: chance.random() < 0.5), Options(eager=eager))
            costs, sizes = (
                Costs(context, processor, element_bytes),
                [int(2 ** chance.uniform(0, 14)) for _ in range(4)],
            )
            registers = costs.registers(form, expr.arg("rows"))
            limits = costs.limits(form, registers, packs_left, products)
            rows, columns = blocks = costs.blocks(form, registers, limits, Sizes(*sizes), registers.columns)
            block = costs.depth_block(form, limits, blocks, sizes[-1])
            assert 0 < cdiv(rows, registers.rows) * registers.rows <= limits.rows
            assert 0 < block <= limits.depth
            assert columns % registers.columns == 0
            assert (
                0
                < columns
                <= (limits.waiting_columns if block < sizes[-1] or products > 1 else limits.columns)
            )
            if form is Form.PACKED:
                assert columns * (min(block, sizes[-1]) + registers.vector) <= limits.packed


def planned(processor, m, n, k):
    function = function_of(gemm())
    strides = {"am": k, "ak": 1, "bk": 1, "bn": k, "cm": n, "cn": 1}
    leaves = leaves_for(function, (cdiv(m, 16), cdiv(n, 16)), m=m, n=n, k=k, **strides)
    return Job(function, Options(), processor=processor).plan(judge_by_launch(leaves)).variant.plan, leaves


@pytest.mark.parametrize(
    ("size", "least"), [((256,) * 3, 8), ((2048,) * 3, 64), ((1, 4096, 4096), 64), ((8, 8, 2**20), 64)]
)
def test_there_are_programs_for_many_cores(size, least):
    plan, leaves = planned(PROCESSORS["x86-64-v3"], *size)
    assert expr.evaluate(plan.steps[0].grid[0], leaves) >= least
    assert "device" not in repr(plan)
