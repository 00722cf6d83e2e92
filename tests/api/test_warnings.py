"""What `check` and `compile` would say reaches those who `load`, and a fallback is never kept as the answer."""

import warnings

import numpy as np
import pytest

import teenyc
from teenyc.driver import Job
from teenyc.ir.codes import Code
from teenyc.ir.diagnostics import Diagnostic
from teenyc.ir.errors import error
from teenyc.tuning import results
from tests.api.test_cache import image_of
from tests.tools.command import storing, succeed, write
from tests.tools.command import teenyc as command

RACY = """#[kernel]
fn smooth<T: Triton, const BLOCK: i32>(x: T::Pointer<f32>) {
    let first = T::load(x.add_offsets(T::arange(0, BLOCK)));
    T::store(x.add_offsets(T::arange(0, BLOCK) + T::program_id(Axis::X) * BLOCK), first + 1.0);
}
"""
FILL = storing(1, generics="const BLOCK: i32")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(tmp_path))


@pytest.fixture
def said():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(each.message) for each in caught if each.category is UserWarning]


def test_the_race_warning_is_given_once_for_each_load(launch, said, tmp_path):
    source = write(tmp_path / "racy.rs", RACY)
    for loads in (1, 2):
        smooth = teenyc.load(source).smooth
        for block in (8, 8, 16):
            launch(smooth, 1, np.zeros(16, np.float32), BLOCK=block)
        assert len(said()) == loads
    assert set(said()) == {succeed("check", source).err.partition("\nnote: the shapes")[0]}
    assert "W0001" in said()[0]


def test_the_frontend_s_warnings_reach_load_cold_and_warm_and_the_commands(said, tmp_path):
    text = "#[lauch(grid = [1])]\n" + storing(
        "if BLOCK > 0 { 1 } else { missing }", generics="const BLOCK: i32"
    )
    source = write(tmp_path / "k.rs", text)
    for loads in (1, 2):
        fill = teenyc.load(source).fill
        assert len(said()) == 2 * loads - 1
        for block in (1, 2):
            fill[1](np.zeros(1, np.int32), BLOCK=block)
    assert [each[:14] for each in said()] == ["warning[W0005]", "warning[W0006]"] * 2
    for words in (["compile", "--emit", "ir"], ["report", "-O0", "-o", tmp_path / "report.html"]):
        assert succeed(*words, source, "-D", "BLOCK=1").err == "".join(f"{each}\n" for each in said()[:2])


def test_a_warning_that_is_an_error_stops_every_launch():
    smooth, x = teenyc.loads(RACY).smooth, np.zeros(8, np.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            with pytest.raises(UserWarning, match="W0001"):
                smooth[1](x, BLOCK=8)
    assert not x.any()


def warn_when_compiling(monkeypatch, code, when=lambda job: True):
    """Gives the list of jobs compiled since."""
    jobs, compile = [], Job.compile

    def with_a_warning(job, judge):
        jobs.append(job)
        warning = Diagnostic(code, "it is compiled as written", job.function.span, level="warning")
        return compile(job, judge)._replace(warnings=(warning,) * when(job))

    monkeypatch.setattr(Job, "compile", with_a_warning)
    return jobs


@pytest.mark.parametrize(
    ("code", "is_kept"),
    [
        (Code.OPTIMISER_DROPPED, False),
        (Code.FLATTENED_ON_RETRY, False),
        (Code.PLAINER_WAY, False),
        (Code.DOES_NOT_FIT, True),
    ],
)
def test_a_fallback_is_said_and_lasts_only_for_its_load(monkeypatch, said, code, is_kept):
    jobs = warn_when_compiling(monkeypatch, code)
    for _ in range(2):
        fill = teenyc.loads(FILL).fill
        assert image_of(fill) == image_of(fill)
    assert (len(jobs), len(said())) == ((1, 0) if is_kept else (2, 2))
    assert all(code.number in text for text in said())


def test_an_optimised_kernel_that_is_too_large_is_said_from_the_cache_too(monkeypatch, said):
    jobs = warn_when_compiling(monkeypatch, Code.OPTIMISED_TOO_LARGE)
    for _ in range(2):
        image_of(teenyc.loads(FILL).fill)
    assert (len(jobs), ["W0009" in text for text in said()]) == (1, [True, True])


@pytest.mark.parametrize("setback", [None, "fallback", "no room"])
def test_a_contest_that_was_not_fair_is_not_stored(monkeypatch, said, setback):
    fill = teenyc.loads(FILL).fill
    code = fill._code

    def for_cpu(config, leaves, plan=code._for_executor):
        is_hit = dict(config.bindings)["BLOCK"] == 2
        if is_hit and setback == "no room":
            raise error(Code.NO_ROOM, "the disk is full")
        return plan(config, leaves)._replace(is_stopgap=is_hit and setback == "fallback")

    monkeypatch.setattr(code, "_for_executor", for_cpu)
    fill.tune(BLOCK=[1, 2])[1](y := np.zeros(1, np.int32))
    assert y[0] == 1
    assert len(results.newest(code.file, "fill")) == (setback is None)
    assert ["not stored" in text and "BLOCK=2" in text for text in said()] == [True] * bool(setback)


@pytest.mark.parametrize("target", ["sm_90", "ptx"])
def test_the_command_says_a_dropped_optimiser(monkeypatch, tmp_path, target):
    warn_when_compiling(monkeypatch, Code.OPTIMISER_DROPPED, lambda job: job.as_ptx == (target == "ptx"))
    err = succeed("compile", write(tmp_path / "k.rs", storing(1)), "--arch", "sm_90", "-o", tmp_path).err
    assert "warning[W0004]" in err and f"for {target}" in err


def test_no_room_for_the_ptx_is_no_reason_to_leave_it_out(monkeypatch, tmp_path):
    def no_room(job, judge, compile=Job.compile):
        if job.as_ptx:
            raise error(Code.NO_ROOM, "the disk is full")
        return compile(job, judge)

    monkeypatch.setattr(Job, "compile", no_room)
    status, _, err = command("compile", write(tmp_path / "k.rs", storing(1)), "-o", tmp_path)
    assert status == 1 and "E0006" in err and not (tmp_path / "k").exists()
