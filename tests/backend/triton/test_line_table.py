"""Each instruction keeps its source line through Triton, through teenyc's mends of its output, and through ptxas."""

import re
from collections import Counter

import pytest

from teenyc.backend.triton import mend_ptx
from teenyc.tools.report.listings import mlir_lines, ptx_lines, sass_lines
from tests.backend.triton import test_async_products, test_layouts, test_miscompiles, test_stagger
from tests.backend.triton.harness import on_triton, phases
from tests.passes.harness import source


def sources_of(pattern, lines, text):
    """The source of each matching instruction."""
    rows = ["", *text.splitlines()]
    return [rows[line.place[1]] if line.place else "" for line in lines if re.search(pattern, line.text)]


def test_each_product_in_the_sass_belongs_to_its_own_dot():
    """The two differ in shape, which tells them apart without any line."""
    text = test_stagger.chained().replace(
        "[4096, 64, 1], &[1, 64, 64]);\n    let q", "[4096, 64, 1], &[1, 64, 32]);\n    let q"
    )
    text = text.replace("(vs, &[t, 0, 0]), &[64, 64])", "(vs, &[t, 0, 0]), &[64, 32])")
    text = text.replace("<f32>(&[128, 64])", "<f32>(&[128, 32])").replace(
        "T::arange(0, 64), total", "T::arange(0, 32), total"
    )
    sass = list(sass_lines(phases(text, warps=8, with_sass=True, n=7)["sass"]))
    for pattern, cause in {
        r"HGMMA\.64x64": "let scores = T::dot",
        r"HGMMA\.64x32": "total = T::dot",
        "UTMALDG": "load_tensor_descriptor",
        r"SHFL\.BFLY": "T::max",
        r"\bSTG": "T::store",
    }.items():
        assert {cause in each for each in sources_of(pattern, sass, text)} == {True}, pattern


def test_a_subroutine_belongs_to_its_caller():
    text = source(
        "x: *f64", "let at = x + T::arange(0, 128);\nlet third = 3.0 / T::load(at);\nT::store(at, third);"
    )
    sass = list(sass_lines(phases(text, with_sass=True)["sass"]))
    assert {"3.0 /" in each for each in sources_of(r"DFMA|\bRET\b", sass, text)} == {True}
    assert sources_of(r"\bRET\b", sass, text)


@on_triton(6)
@pytest.mark.parametrize(
    ("text", "arch", "added", "cause"),
    [
        (test_async_products.looping(test_async_products.FIRST), 90, "fence_async_shared", "for step|T::dot"),
        (test_async_products.COMPUTED_OPERAND, 90, r"dot_wait.*pendings = 0", "for step|T::dot"),
        (test_async_products.CHAINS["scaled between"], 100, r"gpu\.barrier", "for step|T::dot"),
        (test_layouts.regrouped((2, 16), (4, 8), test_layouts.SUM), 90, "convert_layout", "T::sum"),
        (test_layouts.HISTOGRAM_OF_A_PRODUCT, 90, r"convert_layout.*xi32", "T::histogram"),
        (test_stagger.chained(), 90, "warp group waits here", "for t in"),
    ],
    ids=["fences", "waits", "barriers", "reductions", "histograms", "stagger"],
)
def test_what_a_mend_adds_to_the_ttgir_has_the_line_of_what_it_mends(text, arch, added, cause):
    lines = list(mlir_lines(phases(text, arch=arch, warps=8 if "group" in added else None, n=6)["ttgir"]))
    assert {bool(re.search(cause, each)) for each in sources_of(added, lines, text)} == {True}
    assert not [
        line.text for line in lines if re.match(r" +%\S+ = (?!arith.constant)", line.text) and not line.place
    ]


def instructions_by_line(ptx):
    return Counter(
        line.place for line in ptx_lines(ptx) if ";" in line.text and not line.text.strip().startswith(".")
    )


@on_triton(6)
@pytest.mark.parametrize(
    ("fault", "text", "added", "cause"),
    [
        ("conditional_redux", test_miscompiles.SUM_IN_A_BRANCH, "bfly.b32 other", "T::sum"),
        ("descriptor_sums", test_miscompiles.ONE_BUFFER_FOR_TWO_PRODUCTS, "low, high", "T::dot"),
        ("invariant_operands", test_miscompiles.QUERIES_IN_REGISTERS, "%nsmid", "let scores = T::dot"),
        ("fp8_pairs", test_miscompiles.SPREAD_FP8, "prmt.b32 %r.*0x5410; }", "T::interleave|T::load"),
    ],
    ids=lambda each: each if each.isidentifier() else "",
)
def test_a_mend_of_the_ptx_moves_no_instruction_to_another_line(fault, text, added, cause):
    mended, plain = (phases(text, without=without, n=3)["ptx"] for without in ([], [fault]))
    assert {bool(re.search(cause, each)) for each in sources_of(added, ptx_lines(mended), text)} == {True}
    assert instructions_by_line(mended) == instructions_by_line(plain)


@pytest.mark.parametrize(
    ("mend", "instruction", "added"),
    [
        (mend_ptx.without_packed_additions, "add.s16x2 %r3, %r1, %r2;", "add.s16 "),
        (mend_ptx.without_ors_of_flags, "or.b32 %r3, %r1, %r2;", "max.u32"),
    ],
)
def test_a_replaced_instruction_keeps_its_line(mend, instruction, added):
    lines = [".loc 1 7 1", "selp.b32 %r1, 1, 0, %p1;", "selp.b32 %r2, 1, 0, %p2;", ".loc 1 9 1", instruction]
    ptx = "".join(f"\t{line}\n" for line in [*lines, ".loc 1 11 1", "ret;", '.file 1 "k.rs"'])
    assert [line.place for line in ptx_lines(mend(ptx)) if added in line.text] == [("k.rs", 9)]
