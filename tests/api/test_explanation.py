"""`teenyc.explain`, and the warning for a package's last variant."""

import re
import warnings

import numpy as np
import pytest

import teenyc
from teenyc.runtime import on_cpu
from tests.packages.opening import import_package
from tests.runtime.samples import SOURCE, kernels
from tests.tools.command import succeed

LARGE = 2**22
MISALIGNED = "`x` starts 4 bytes past a multiple of 16"


def zeros(count, skew=0):
    """It starts `skew` elements past a multiple of 16 bytes."""
    memory = np.zeros(count + 8, np.float32)
    return memory[-memory.ctypes.data % 16 // 4 + skew :][:count]


@pytest.fixture(autouse=True)
def steps(monkeypatch):
    """The grid of each step that is launched. None runs."""
    grids = []
    monkeypatch.setattr(on_cpu, "run", lambda function, grid, *args, sanitize: grids.append(grid))
    return grids


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explained")
    succeed("compile", SOURCE, "-k", "scale", "--arch", "sm_90", "-o", folder)
    return folder / "kernels"


@pytest.fixture(params=["load", "package"])
def scale(request, built):
    return kernels().scale if request.param == "load" else import_package(built).scale


def missed_in(text):
    return text.partition("facts that this launch missed:")[2]


@pytest.mark.parametrize("n", [100, LARGE])
def test_it_launches_nothing_and_gives_the_grid_that_a_launch_gets(scale, steps, n):
    arguments = zeros(n), None, zeros(n), n, 2.0
    text = teenyc.explain(scale, *arguments)
    assert steps == []
    assert text == teenyc.explain(scale[lambda named: -(-n // named["BLOCK"])], *arguments, BLOCK=64)
    scale(*arguments)
    assert re.search(rf"1\. grid {re.escape(str(steps[0]))}, \d+ warps?\n", text)
    assert bool(re.search(r"line \d+: schedule_formulas: one flat range, in vectors", text)) == (n == LARGE)


def test_it_names_each_missed_fact(scale):
    def missed(x, y, n):
        return missed_in(teenyc.explain(scale, x, None, y, n, 2.0))

    assert missed(zeros(LARGE), zeros(LARGE), LARGE) == " none"
    both = missed(zeros(LARGE, skew=1), zeros(LARGE), LARGE - 1)
    assert MISALIGNED in both and f"`n` is {LARGE - 1}, which is no multiple of 4" in both
    assert "`y`" not in both
    shared = zeros(LARGE + 4)
    assert "`x` and `y` overlap" in missed(shared[4:], shared[:-4], LARGE)


def test_it_raises_where_a_launch_would_and_takes_only_kernels(scale):
    with pytest.raises(teenyc.LaunchError, match="`x` is None or empty"):
        teenyc.explain(scale, None, None, zeros(8), 8, 2.0)
    with pytest.raises(TypeError, match="not int"):
        teenyc.explain(8)
    assert "the grid is empty" in teenyc.explain(scale[0], zeros(8), None, zeros(8), 8, 2.0)


def test_it_does_not_tune(steps, tmp_path, monkeypatch):
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(tmp_path))
    add_up, arguments = kernels().add_up, (zeros(300), zeros(1), 300)
    assert "not tuned yet" in teenyc.explain(add_up, *arguments)
    assert steps == []
    add_up(*arguments)
    block = int(re.search(r"tuning chose BLOCK=(\d+)", teenyc.explain(add_up, *arguments))[1])
    assert steps[-1] == (-(-300 // block), 1, 1)


def test_a_recorded_variant_still_says_what_its_launch_missed(tmp_path, monkeypatch):
    monkeypatch.setenv("TEENYC_RECORD", str(recording := tmp_path / "launches"))
    odd, regular = ((zeros(LARGE, skew), None, zeros(LARGE), LARGE, 2.0) for skew in (1, 0))
    teenyc.explain(kernels().scale, *regular)
    assert not recording.exists()
    kernels().scale(*odd)
    succeed("compile", SOURCE, "-k", "scale", "--launches", recording, "--arch", "sm_90", "-o", tmp_path)
    scale = import_package(tmp_path / "kernels").scale
    text = teenyc.explain(scale, *odd)
    assert "made for a recorded launch" in text and MISALIGNED in text and "TEENYC_RECORD" not in text
    assert missed_in(teenyc.explain(scale, *regular)) == " none"


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_only_a_large_launch_on_a_package_s_last_variant_warns_and_only_once(built, steps, library):
    wrap = pytest.importorskip("torch").from_numpy if library == "torch" else np.asarray
    scale, shared = import_package(built).scale, zeros(LARGE + 4)

    def overlapping(kernel, n):
        """And misaligned: a package has room for either, but not for both."""
        kernel(wrap(shared[1:][:n]), None, wrap(shared[:n]), n, 2.0)

    with warnings.catch_warnings():
        warnings.simplefilter("error", teenyc.PerformanceWarning)
        scale(wrap(zeros(LARGE)), None, wrap(zeros(LARGE)), LARGE, 2.0)
        overlapping(kernels().scale, LARGE)
        for _ in range(3):  # Which leaves a front for the last variant.
            overlapping(scale, 100)
        with pytest.warns(
            teenyc.PerformanceWarning, match=f"({MISALIGNED}|`x` and `y` overlap).*--launches"
        ) as said:
            overlapping(scale, LARGE)
        assert [each.filename for each in said] == [__file__]
        overlapping(scale, LARGE - 64)
    assert len(steps) == 7
