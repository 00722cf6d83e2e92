"""However a common kernel is written, it is right, and its code shows no cliff."""

import pytest

pytest.importorskip("torch")

from benchmarks.cliffs import compared
from benchmarks.style_cases import CASES

STYLES = [f"{name}.{style}" for name, case in CASES.items() for style in case.styles]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("which", STYLES)
def test_each_style_is_right(which, device):
    name, style = which.split(".")
    CASES[name].checked_launch(style, CASES[name].values("small", device))


def test_a_wrong_result_is_noticed():
    case = CASES["row_sum"]
    with pytest.raises(AssertionError, match="is off by"):
        case.checked_launch("indexed", case.values("small", "cpu") | {"n": 1100})


# Compiling them all takes minutes. These are the ones that lean most on the passes.
@pytest.mark.parametrize(
    ("name", "styles"),
    [
        ("axpy", ["strided_usize"]),
        ("bias_add", ["flat_strided"]),
        ("transpose", ["strided_i64"]),
        ("row_sum", ["loop_break"]),
        ("column_sum", ["stepped", "by_column_i64", "block_pointers"]),
        ("rms_norm", ["strided_u32"]),
        ("matvec", ["stepped_i64"]),
        ("gemm", ["indexed", "stepped"]),
        ("attention", ["while_i64"]),
        ("softmax", ["clamped"]),
    ],
)
def test_no_style_falls_off_a_cliff(name, styles):
    rows = compared(CASES[name], styles, "round")
    assert {row.style: row.cliffs for row in rows} == {style: [] for style in styles}
    # Were the code misread, there would be nothing to fall from.
    assert {row.twin.load_bytes for row in rows} == {16}
    assert {row.twin.is_pipelined for row in rows} == {name in ("gemm", "attention")}


def test_a_pass_that_is_missing_shows_as_a_cliff(monkeypatch):
    monkeypatch.setattr("teenyc.passes.optimise.unit_strides._candidates", lambda draft, op: ())
    (row,) = compared(CASES["axpy"], ["strided_usize"], "round")
    assert row.cliffs == [f"{way} 2 bytes at a time, not 16 (the twin)" for way in ("loads", "stores")]
