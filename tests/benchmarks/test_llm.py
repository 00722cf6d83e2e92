"""The kernels of language models are right, and their code shows no cliff."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("torch")

from benchmarks.llm.cases import CASES
from benchmarks.llm.cliffs import compared
from benchmarks.llm.running import check, runner

REPEATS = ("flash_128", "paged_256", "grouped_128", "rms_back_4096", "loss_50257")
"""Another case runs the same kernels."""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [name for name in CASES if name not in REPEATS])
def test_each_case_is_right(name, device):
    work = CASES[name].work("small", device)
    check(name, work, work.expected(), runner(CASES[name].source, work, "teenyc"))


def test_one_wrong_row_is_noticed():
    work = CASES["rms_4096"].work("small", "cpu")
    expected = work.expected()
    expected[0][3] *= 1.05
    with pytest.raises(AssertionError, match="is off by"):
        check("rms", work, expected, runner(CASES["rms_4096"].source, work, "teenyc"))


# Compiling them all takes minutes. Each of these has fallen off a cliff that the styles do not show.
@pytest.mark.parametrize(("name", "copies"), [("varlen", "TMA"), ("mxfp4", "cp.async")])
def test_no_case_falls_off_a_cliff(name, copies):
    (row,) = compared(name, CASES[name].source)
    assert (row.cliffs, row.ours.copies, row.ours.load_bytes) == ([], copies, 16)


def test_the_examples_run(capsys):
    folder = Path(__file__).parents[2] / "examples/llm"
    runpy.run_path(str(folder / "run.py"))["main"]()
    assert capsys.readouterr().out.count("agrees with torch") == len([*folder.glob("*.rs")])
