"""Under `eager` a product is scheduled in miniature: sides of 2 to 200 and sums of up to 500 reach every schedule."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.buffers import cdiv, element_strides
from tests.passes.formulas.product_kernels import CONVOLUTION, batched, gemm, gram
from tests.passes.harness import fired, integers, kernel

pytestmark = pytest.mark.gpu_plans

SIZES = [
    (2, 24, 16),
    (24, 2, 96),
    (4, 40, 128),
    (8, 16, 200),
    (16, 24, 160),
    (32, 32, 480),
    (16, 24, 16),
    (104, 8, 32),
    (40, 72, 24),
    (64, 128, 40),
    (56, 80, 16),
    (72, 72, 32),
    (48, 40, 8),
    (64, 48, 8),
    (32, 200, 24),
    (200, 32, 24),
    (75, 83, 37),
    (3, 131, 77),
    (7, 5, 301),
    (3, 3, 3),
]
"""For the rows, the columns and the depth."""


def said(launched):
    """What the schedules have done for the kernel's launches."""
    remarks = (launched._code.standing(variant).remarks for variant in launched._variants())
    return "\n".join(line for lines in remarks for line in lines if "its tiles are" in line)


def multiplied(launch, product, a, b, c, d=None):
    (m, n), k = c.shape, a.shape[1]
    d = c[:0] if d is None else d
    launch(product, (cdiv(m, 16), cdiv(n, 16)), a, b, c, d, m, n, k, *element_strides(a, b, c))
    return c


def matrices(m, n, k, dtype=np.float32, orders="CCC"):
    wide = np.int32 if dtype is np.int8 else np.float32
    made = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype), integers(m, n, dtype=wide)
    return [np.asarray(each, order=order) for each, order in zip(made, orders, strict=True)]


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@pytest.mark.parametrize(
    ("dtype", "precision", "orders", "sizes", "wanted"),
    [
        (
            "f16",
            "TF32",
            "CFC",
            SIZES,
            ["by 20 of", "by 24 of", "by 32 of", "loops over", "share each sum", "copies 2"],
        ),
        ("f16", "TF32", "FCF", SIZES[::3], ["loops over"]),
        ("f32", "TF32", "CCC", SIZES[3:12:2], ["turned in registers", "copies an operand"]),
        ("f32", "TF32Rounded", "FCC", SIZES[1::2], ["turned in registers", "copies 2"]),
        ("f32", "IEEE", "CFC", SIZES[::3], ["copies an operand", "share each sum"]),
        ("f32", "TF32x3", "CFC", SIZES[4::5], ["share each sum"]),
        ("i8", "IEEE", "CCC", SIZES[5::4], ["copies"]),
    ],
)
def test_each_schedule_gives_the_product(launch, dtype, precision, orders, sizes, wanted):
    product = kernel(gemm(dtype, precision))
    for size in sizes:
        a, b, c = matrices(*size, {"f16": np.float16, "f32": np.float32, "i8": np.int8}[dtype], orders)
        assert_array_equal(multiplied(launch, product, a, b, c), exact(a, b), str(size))
    assert all("schedule_formulas" in variant.plan.passes for variant in product._variants())
    assert [text for text in wanted if text not in said(product)] == []
    texts = "".join(step.ir for variant in product._variants() for step in variant.plan.steps)
    assert set(re.findall(r"precision=(\w+)", texts)) == {precision.lower()}
    assert "atomic" not in texts


FEW = [(8, 16, 200), (72, 72, 36), (44, 132, 12), (5, 3, 7)]


@pytest.mark.parametrize("size", FEW)
def test_a_prologue_adds_nothing_past_the_end_of_the_sum(launch, size):
    product = kernel(gemm(left="T::where_(live, x + 1.0, 0.0)", right="y * y - 2.0"))
    a, b, c = matrices(*size, orders="CFC")
    assert_array_equal(multiplied(launch, product, a, b, c), exact(a + 1, b * b - 2))
    assert said(product)


@pytest.mark.sweep(8)
@pytest.mark.parametrize("size", FEW)
@pytest.mark.parametrize(
    "write",
    [
        "T::store(at, T::load(at, Some(inside)) + total, Some(inside))",
        "T::store(at, T::load(_d + (rows * cm + columns * cn), Some(inside)) + total, Some(inside))",
        "T::atomic_add(at, total, Some(inside))",
    ],
)
def test_a_result_that_is_added_to_memory_is_added_once(launch, size, write):
    product, (a, b, c) = kernel(gemm(write=write)), matrices(*size, orders="CFC")
    expected = c + exact(a, b)
    assert_array_equal(multiplied(launch, product, a, b, c, c), expected)
    assert said(product)


@pytest.mark.parametrize("size", FEW)
def test_two_products_share_a_loop_and_feed_two_writes(launch, size):
    both = (
        "T::store(at, total * other, Some(inside)); T::store(_d + (columns * m + rows), other, Some(inside))"
    )
    product, (m, n, k) = kernel(gemm(write=both, second=True)), size
    a, b, c, d = integers(m, k), integers(2 * n, k).T, integers(m, n), integers(n, m)
    multiplied(launch, product, a, b, c, d)
    assert_array_equal(c, exact(a, b[:, :n]) * exact(a, b[:, n:]))
    assert_array_equal(d.T, exact(a, b[:, n:]))
    assert said(product)


@pytest.mark.parametrize(("precision", "order"), [("IEEE", "C"), ("IEEE", "F"), ("TF32", "C"), ("TF32", "F")])
def test_half_of_a_symmetric_product_is_worked_out(launch, precision, order):
    product = kernel(gram(precision))
    for m, k in [(80, 20), (68, 12), (12, 200), (37, 9)]:
        a, shift, c = np.asarray(integers(m, k), order=order), integers(m), integers(m, m)
        launch(product, (cdiv(m, 16),) * 2, a, shift, c, m, k, *element_strides(a))
        assert_array_equal(c, exact(a, a.T) + shift)
    assert "mirror images" in said(product)


@pytest.mark.parametrize("shares_b", [False, True])
def test_a_batch_of_products(launch, shares_b):
    product = kernel(batched(shares_b))
    for items, m, n, k in [(3, 40, 48, 24), (2, 8, 8, 160), (5, 3, 16, 8), (2, 19, 21, 23)]:
        a, c = integers(items, m, k, dtype=np.float16), integers(items, m, n)
        b = integers(1 if shares_b else items, k, n, dtype=np.float16)
        launch(product, (cdiv(m, 16), cdiv(n, 16), items), a, b, c, m, n, k)
        assert_array_equal(c, exact(a, b))
        assert "schedule_formulas" in fired(product)


@pytest.mark.parametrize(("m", "n", "k"), [(40, 16, 8), (3, 8, 64), (21, 70, 3), (9, 5, 3)])
def test_a_convolution_is_a_product_over_its_taps_and_channels(launch, m, n, k):
    convolve, y = kernel(CONVOLUTION), integers(2, m, n)
    x, w = integers(2, m, k, dtype=np.float16), integers(3, k, n, dtype=np.float16)
    launch(convolve, (cdiv(m, 16), cdiv(n, 16), 2), x, w, y, m, n, k, 3)
    padded = np.pad(x, [(0, 0), (1, 1), (0, 0)])
    assert_array_equal(y, sum(exact(padded[:, tap : tap + m], w[tap]) for tap in range(3)))
    assert said(convolve)


def test_an_infinity_past_a_rows_end_stays_out_of_the_sum(launch):
    product, (a, b, c) = kernel(gemm()), matrices(72, 72, 40, orders="CFC")
    a[:, 37:], b[37:] = np.inf, np.nan
    assert_array_equal(multiplied(launch, product, a[:, :37], b[:37], c), exact(a[:, :37], b[:37]))
    assert said(product)
