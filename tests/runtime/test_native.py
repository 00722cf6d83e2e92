"""CPU arrays as machine code: which device runs them, what it is given, and what it reports."""

import gc
import sys

import ml_dtypes
import numpy as np
import pytest

import teenyc
from teenyc.backend.cpu import loading
from teenyc.runtime import on_cpu, on_native, processors
from teenyc.tuning import results, trials
from tests.passes.harness import source
from tests.runtime.samples import SOURCE, kernels, run_python

pytestmark = pytest.mark.skipif(not processors.runnable(), reason="teenyc has no code for this processor")


@pytest.fixture(autouse=True)
def as_users_have_it(monkeypatch):
    monkeypatch.delenv("TEENYC_CPU")


def is_native(kernel):
    """Launches `scale` to see."""
    x, y = np.arange(70, dtype="f4"), np.zeros(70, "f4")
    with pytest.MonkeyPatch.context() as patch:
        run, steps = on_cpu.run, []
        patch.setattr(on_cpu, "run", lambda *args, sanitize: steps.append(run(*args, sanitize=sanitize)))
        kernel(x, None, y, 70, 3.0)
    assert np.array_equal(y, 3 * x)
    return not steps


@pytest.mark.parametrize(
    ("variable", "options", "expected"),
    [
        ("", {}, True),
        ("", {"cpu": "reference"}, False),
        ("", {"sanitize": True}, False),
        ("", {"verify": True}, True),
        ("reference", {}, False),
        ("reference", {"cpu": "native"}, True),
    ],
)
def test_what_runs_cpu_arrays(monkeypatch, variable, options, expected):
    monkeypatch.setenv("TEENYC_CPU", variable)
    assert is_native(kernels(**options).scale) == expected


def test_a_wrong_choice(monkeypatch):
    with pytest.raises(ValueError, match=r"`cpu` is one of native, reference, .*, not 'fast'"):
        kernels(cpu="fast")
    monkeypatch.setenv("TEENYC_CPU", "avx2")
    with pytest.raises(teenyc.TeenycError, match=r"TEENYC_CPU is one of native, reference, .*, not 'avx2'"):
        kernels()


@pytest.fixture
def pretend(monkeypatch):
    def having(*names):
        monkeypatch.setattr(loading, "is_runnable", lambda processor: processor.name in names)
        processors.runnable.cache_clear()

    yield having
    processors.runnable.cache_clear()


@pytest.mark.skipif("x86-64-v3" not in processors.runnable(), reason="needs x86")
def test_the_level_can_be_capped(monkeypatch, pretend):
    pretend("x86-64-v4", "x86-64-v3")
    assert kernels().scale._code.best_processor == "x86-64-v4"
    monkeypatch.setenv("TEENYC_CPU", "x86-64-v3")
    x = np.ones(3, "f4")
    assert "on the CPU, as x86-64-v3 code" in teenyc.explain(kernels(cpu="native").scale, x, None, x, 3, 1.0)
    pretend()
    assert not is_native(kernels().scale)


def test_without_llvmlite_the_executor_runs(monkeypatch, pretend):
    pretend()
    monkeypatch.setitem(sys.modules, loading.__name__, None)
    with pytest.warns(UserWarning, match="native code needs llvmlite"):
        assert not is_native(kernels().scale)


def test_every_kind_of_scalar_arrives():
    given = {"bool": True, "i8": -7, "u8": 250, "i16": -300, "u16": 65000, "i32": -(2**31), "u32": 2**32 - 1}
    given |= {
        "i64": -(2**62),
        "u64": 2**64 - 2**11,
        "f16": -1.5,
        "bf16": 2.0**100,
        "f32": 2.0**-140,
        "f64": 0.1,
    }
    casts = {name: f"v_{name}{' as i32' * (name == 'bool')} as f64" for name in given}
    text = source(
        ", ".join([*(f"v_{name}: {name}" for name in given), "out: *f64"]),
        "".join(f"T::store(out + {place}, {cast});" for place, cast in enumerate(casts.values())),
    )
    kernel = teenyc.loads(text).k
    for _ in range(3):  # The last goes through a front.
        kernel[1](*given.values(), out := np.zeros(len(given)))
        assert out.tolist() == [*map(float, given.values())]


FAULTS = source(
    "x: *i32, kind: i32, y: *u64, z: *u64",
    """let me = T::program_id(Axis::X) + 3 * T::program_id(Axis::Y);
    let v = T::load(x + T::arange(0, 4)) + me;
    if kind == 0 { T::store(z + 2 + me, 1); }
    if kind == 1 { T::store(z + me, T::load(y) / (4 - me) as u64); }
    if kind == 2 { T::store(z + me, (i32::MIN / (me * 2 - 9)) as u64); }
    if kind == 3 { T::store(z + me, T::sum(T::gather(v, v - 3, 0), None, false) as u64); }
    if kind == 4 { T::store(z + me, T::sum(T::multiple_of(v * 8 + me / 4, &[8]), None, false) as u64); }
    if kind == 5 { T::assume(v < 7); }
    if kind == 6 { T::device_assert(v < 7, "too {} large"); }
    if kind == 7 { T::device_print("v", v); T::device_print("half", me as bf16 * 0.5, true); }""",
)


def test_faults_and_prints_are_worded_as_the_executor_does(tmp_path, capsys):
    (path := tmp_path / "faults.rs").write_text(FAULTS)

    def reports(cpu):
        kernel, said = teenyc.load(path, cpu=cpu).k, []
        for kind in range(7):
            with pytest.raises(teenyc.KernelFault) as caught:
                kernel[3, 2](np.full(8, 3, "i4"), kind, np.uint64([2**64 - 1]), np.zeros(6, "u8"))
            said.append(str(caught.value))
        kernel[3, 2](np.full(8, 3, "i4"), 7, *np.zeros((2, 6), "u8"))
        return said, sorted(capsys.readouterr().out.splitlines())

    expected = reports("reference")
    assert all(
        "in program (1, 1, 0)" in each and f"{path}:" in each and "| if kind" in each for each in expected[0]
    )
    assert len(expected[1]) == 30
    assert reports("native") == expected
    assert reports("native") == expected  # From the cache.


def test_a_cached_launch_needs_no_compiler():
    assert is_native(kernels().scale)
    script = """
        import sys, numpy as np, teenyc
        teenyc.load(sys.argv[1]).scale(np.ones(70, "f4"), None, y := np.zeros(70, "f4"), 70, 3.0)
        print(y.sum(), *{"lark", "triton", "teenyc.passes", "teenyc.executor"} & set(sys.modules))
    """
    assert run_python(script, SOURCE).split() == ["210.0"]


def test_code_goes_with_its_kernel():
    kernel = teenyc.loads(source("x: *i32", "T::store(x, 140_141);")).k
    kernel[1](np.zeros(1, "i4"))
    image = kernel._variants()[0].binaries[0].image
    assert image in on_native._loaded
    del kernel
    gc.collect()
    assert image not in on_native._loaded


def test_scratch_is_kept_and_never_shared():
    seen = []

    def nested(address):
        on_native._with_scratch(100, seen.append)
        seen.append(address)

    on_native._with_scratch(2**22, nested)
    on_native._with_scratch(2**20, seen.append)
    assert seen[0] != seen[1] == seen[2]
    with pytest.raises(teenyc.LaunchError, match="no room for"):
        on_native._with_scratch(2**62, seen.append)


def test_numpy_arrays_get_a_front_that_takes_nothing_else():
    kernel, general = kernels().pick, []
    x, y = np.arange(40, dtype="f4"), np.zeros(8, "f4")
    for _ in range(2):
        kernel[1](x, y, 8, 4, BLOCK=8)
    kernel._entry.launch.__globals__["general"] = lambda *args: general.append(args)
    kernel[1](x[3::4], y, 8, 4, BLOCK=8)
    assert y.tolist() == x[3::4][:8].tolist()
    assert not general

    frozen = y.copy()
    frozen.flags.writeable = False
    broadcast, _ = np.broadcast_arrays(y, np.zeros((2, 8)))
    others = [(x, frozen), (x, broadcast), (x[::-1], y), (x.view("i4"), y), (x.astype(">f4"), y), ([1.0], y)]
    others += [(x.view("u1")[1:81].view("f4"), y), (np.ma.array(x), y), (x.view(ml_dtypes.bfloat16), y)]
    for arrays in *others, (x[:28], y):
        kernel[1](*arrays, 8, 1, BLOCK=8)
    assert len(general) == len(others) + 1


def test_each_device_is_tuned_for_itself(monkeypatch, tmp_path):
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(tmp_path))
    run_trials, fields = trials.run_trials, []
    monkeypatch.setattr(trials, "run_trials", lambda *args: fields.append(args[2]) or run_trials(*args))
    for cpu in "reference", "native", "native", "reference":
        kernel = kernels(cpu=cpu, disable="schedule_formulas").add_up.tune(BLOCK=[16, 64], num_warps=[2, 4])
        kernel(np.ones(100, "f4"), total := np.zeros(1, "f4"), 100)
        assert total[0] == 100
    assert [*map(len, fields)] == [4, 2]
    assert [winner.card for winner in results.winners(SOURCE, "add_up")] == ["cpu"]
