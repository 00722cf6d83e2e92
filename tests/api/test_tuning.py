"""The autotuner, and its stored results."""

import json
import os
import pty
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import teenyc
from teenyc import cache
from teenyc.ir.dtypes import DType
from teenyc.runtime.arguments import OWN_TILES
from teenyc.runtime.kernel import Kernel
from teenyc.runtime.winners import Pretuned, Winner
from teenyc.tools.main import main
from teenyc.tuning import results, trials, workbench
from tests.agreement import assert_agrees
from tests.buffers import Guarded, cdiv
from tests.passes.formulas.pointwise import scheduling_pointwise
from tests.runtime.samples import SOURCE, kernels

pytestmark = pytest.mark.filterwarnings("error:tuning")

# Shows which candidate ran. Blocks above LIMIT add the wrong amount, or reach too far if UNMASKED.
MARKING = """
#[kernel]
#[launch(grid = [cdiv(n, BLOCK)])]
fn count<T: Triton, D: Num, const BLOCK: i32 = 8, const LIMIT: i32 = 1024, const UNMASKED: bool = false>(
    y: T::Pointer<D>, n: i32
) {
    let at = T::program_id(Axis::X) * BLOCK + T::arange(0, BLOCK);
    let live = at.lt(if UNMASKED { 1000000 } else { n });
    let value = if BLOCK > LIMIT { T::where_(at.eq(n - 1), at + 1, at) } else { at };
    T::store(y.add_offsets(at), T::cast::<i32, D>(value, None, false), Some(live));
}
"""


@pytest.fixture(autouse=True)
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(tmp_path))


@pytest.fixture
def contests(monkeypatch):
    """The candidates of each tuning so far."""
    held, run_trials = [], trials.run_trials

    def recording(code, request, entrants):
        held.append(entrants)
        return run_trials(code, request, entrants)

    monkeypatch.setattr(trials, "run_trials", recording)
    return held


@pytest.fixture
def larger_is_faster(monkeypatch):
    """Replaces the CPU's clock, and gives the BLOCK of each timed run."""
    timed, block_of, prepare = [], {}, workbench.Workbench.prepare

    def noting(self, call, *args):
        run = prepare(self, call, *args)
        block_of[run] = dict(call.config.bindings)["BLOCK"]
        return run

    def time(self, runs):
        blocks = [block_of[run] for run in runs]
        timed.extend(blocks)
        return [1e-3 / block for block in blocks]

    monkeypatch.setattr(workbench._OnCpu, "prepare", noting)
    monkeypatch.setattr(workbench._OnCpu, "time", time)
    return timed


def by_block(named):
    return cdiv(named["n"], named["BLOCK"])


def total_of(kernel, n, **settings):
    total = np.float32([5])
    kernel(np.ones(n, np.float32), total, n, **settings)
    return total[0] - 5


def chosen_for(kernel):
    return [winner.chosen for winner in results.newest(kernel._code.file, kernel.__name__)]


def test_trials_leave_no_trace_on_overlapping_arguments(launch):
    kernel, memory = kernels().bump_then_read.tune(BLOCK=[16, 32], num_warps=[1, 2]), Guarded()
    x, seen = memory.random(50, skew=1), memory.output(50)
    expected = x + 1
    launch(kernel, None, x, x, seen, 50)
    assert_array_equal(x, expected)
    assert_array_equal(seen, expected)
    memory.check()


def test_a_matmul_through_descriptors(launch):
    rng, c = np.random.default_rng(0), np.zeros((72, 40), np.float32)
    a, b = (rng.standard_normal((rows, 96)).astype(np.float16) for rows in c.shape)
    kernel = kernels().product.tune(configs=[{"TILE": 16}, {"TILE": 64, "DEPTH": 16}], num_stages=[2, 3])
    launch(kernel, None, a, b, c, 72, 40, 96)
    assert_agrees(c, a.astype(np.float64) @ b.T.astype(np.float64))


def test_the_fastest_wins_and_slow_ones_are_cut_early(larger_is_faster):
    kernel = kernels().add_up.tune(BLOCK=[16, 256, 32], num_warps=[1, 2])
    assert total_of(kernel, 300) == 300
    assert [chosen["BLOCK"] for chosen in chosen_for(kernel)] == [256]
    assert larger_is_faster.count(16) == larger_is_faster.count(32) < larger_is_faster.count(256) / 10


def test_each_key_is_tuned_once_even_across_loads(contests):
    kernel = kernels().add_up
    assert [total_of(kernel, n) for n in (100, 100, 300)] == [100, 100, 300]
    assert contests == [[{"BLOCK": 16}, {"BLOCK": 64}, {"BLOCK": 256}]] * 2
    cache.clear()
    assert total_of(kernels().add_up, 100) == 100
    assert len(contests) == 2
    assert [(w.card, w.arch, w.key) for w in results.winners(SOURCE, "add_up")] == [
        ("cpu", 0, {"n": 100}),
        ("cpu", 0, {"n": 300}),
    ]


def test_other_candidates_dtypes_consts_or_text_are_tuned_anew(contests):
    for text, blocks, dtype, limit in (
        (MARKING, [16, 32], np.int32, 64),
        (MARKING, [16, 64], np.int32, 64),
        (MARKING, [16, 32], np.int16, 64),
        (MARKING, [16, 32], np.int32, 128),
        (MARKING + " ", [16, 32], np.int32, 64),
        (MARKING, [16, 32], np.int32, 64),
    ):
        teenyc.loads(text).count.tune(BLOCK=blocks)(np.zeros(9, dtype), 9, LIMIT=limit)
    assert len(contests) == 5


def test_a_setting_in_the_call_is_not_tuned(contests):
    assert total_of(kernels().add_up, 100, BLOCK=8) == 100
    assert total_of(kernels().add_up.tune(BLOCK=[16, 32], num_warps=[1, 2]), 100, BLOCK=8) == 100
    assert contests == [[{"num_warps": 1}, {"num_warps": 2}]]


def test_an_empty_launch_decides_nothing():
    kernel = kernels().add_up.tune(BLOCK=[16, 32], key=[])
    assert total_of(kernel, 0) == 0
    assert chosen_for(kernel) == []


def test_deterministic_takes_the_first_candidate_that_runs(contests):
    y = np.zeros(40, np.int32)
    teenyc.loads(MARKING, deterministic=True).count.tune(BLOCK=[2**30, 64, 16, 32])(y, 40, LIMIT=32)
    assert (y[-1], contests) == (40, [])


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_candidate_that_disagrees_is_reported_and_not_chosen(launch, larger_is_faster, dtype):
    kernel, y = teenyc.loads(MARKING).count.tune(BLOCK=[128, 16, 32]), np.full(5000, 99999, dtype)
    with pytest.warns(UserWarning, match="BLOCK=128 disagrees with BLOCK=16 on `y`"):
        launch(kernel, None, y, 100, LIMIT=32)
    assert_array_equal(y[:100], range(100))


def test_sums_in_another_order_agree(launch):
    x, total = np.random.default_rng(0).random(5000, np.float32), np.float32([0])
    launch(kernels().add_up, None, x, total, 5000)
    assert_agrees(total, [x.astype(np.float64).sum()])


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([1e30, 1], [1e30, 2], False),
        ([np.nan, 1, np.inf], [-np.nan, 1 + 1e-6, np.inf], True),
        ([np.nan, 1], [0, 1], False),
        ([np.inf, 1], [3e38, 1], False),
        ([0.0], [-0.0], True),
    ],
)
def test_what_counts_as_agreement(a, b, expected):
    assert (
        trials._agree(np.float32(a).view(np.uint8), np.float32(b).view(np.uint8), DType.F32, 1e-4) == expected
    )


def test_a_candidate_that_faults_is_reported_and_one_that_cannot_compile_is_dropped(larger_is_faster):
    kernel, y = teenyc.loads(MARKING).count.tune(BLOCK=[64, 2**17, 16]), np.zeros(48, np.int32)
    with pytest.warns(UserWarning, match="BLOCK=64 faults"):
        kernel(y, 48, UNMASKED=True)
    assert (y.tolist(), chosen_for(kernel)) == (list(range(48)), [{"BLOCK": 16}])


def test_if_no_candidate_runs_the_first_one_says_why():
    count, y = teenyc.loads(MARKING).count, np.zeros(5, np.int32)
    with pytest.raises(teenyc.CompileError, match="is past the limit"):
        count.tune(BLOCK=[2**17, 2**18])(y, 5)
    with pytest.raises(teenyc.KernelFault):
        count.tune(BLOCK=[8, 16])(y, 5, UNMASKED=True)
    assert not y.any()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "no candidates"),
        ({"BLOCK": []}, "no candidates"),
        ({"BLOCK": 64}, "list of candidates"),
        ({"BLOK": [64]}, "no `BLOK` to tune; it has BLOCK"),
        ({"BLOCK": [1.5]}, "`BLOCK` is i32"),
        ({"num_warps": [3]}, "`num_warps` is one of"),
        ({"BLOCK": [64], "key": ["x"]}, "some of n, step, BLOCK, not 'x'"),
        ({"BLOCK": [64], "configs": [{"BLOCK": 8}]}, "both"),
        ({"configs": [64]}, "list of dicts"),
        ({"BLOCK": range(10000)}, "limit of 4096"),
    ],
)
def test_bad_candidates(keywords, message):
    with pytest.raises(ValueError, match=message):
        kernels().pick.tune(**keywords)


@pytest.mark.parametrize("damage", [{"format": 2}, {"chosen": {"BLOCK": 7}}, {"key": 3}, None])
def test_a_result_that_is_damaged_or_newer_is_tuned_again(contests, damage):
    total_of(kernels().add_up, 50)
    (path,) = results.results_folder().rglob("*.json")
    data = json.loads(path.read_text())
    assert list(data) == [
        "format",
        "kernel",
        "card",
        "arch",
        "fixed",
        "key",
        "chosen",
        "microseconds",
        "time",
    ]
    path.write_text(json.dumps(data | damage) if damage else "{")
    assert (total_of(kernels().add_up, 50), len(contests)) == (50, 2)


def test_each_set_of_disabled_passes_has_its_own_result(contests):
    held = []
    for names in ([], ["persist", "split_loops"], ["split_loops", "persist"], []):
        assert total_of(teenyc.load(SOURCE, disable=names).add_up, 50) == 50
        held.append(len(contests))
    assert held == [1, 2, 2, 2]


def test_results_outlive_the_size_limit_and_need_no_writable_folder(contests, monkeypatch):
    monkeypatch.setenv("TEENYC_CACHE_LIMIT_MB", "0")
    assert [total_of(kernels().add_up, 50) for _ in range(2)] == [50, 50]
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(SOURCE))
    kernel = kernels().add_up
    assert [total_of(kernel, 50) for _ in range(2)] == [50, 50]
    assert len(contests) == 2


def test_progress_shows_only_on_a_terminal(capsys, monkeypatch):
    total_of(kernels().add_up, 20)
    assert capsys.readouterr().err == ""
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream, open(screen, "rb"), monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        total_of(kernels().add_up, 30)
        assert b"tuning add_up [" in os.read(screen, 4096)


def test_stored_winners_are_picked_by_card_then_by_the_nearest_key():
    code, seen = kernels().pick._code, []
    winners = [
        Winner(card, arch, {"D": "f32"}, {"n": n}, {"BLOCK": block})
        for card, arch, n, block in (("A100", 80, 40, 8), ("cpu", 0, 10, 16), ("cpu", 0, 1000, 32))
    ]
    kernel = Kernel(code, Pretuned(code.signature, [Winner.from_json(w.to_json()) for w in winners]))
    x, y = np.arange(1000, dtype=np.float32), np.zeros(1000, np.float32)
    launch = kernel[lambda named: seen.append(named["BLOCK"]) or by_block(named)]
    for n in (10, 40, 200, 1000):
        launch(x, y, n, 1)
    launch(x, y, 10, 1, BLOCK=64)
    assert seen == [16, 16, 32, 32, 64]
    assert_array_equal(y, x)
    with pytest.raises(
        teenyc.LaunchError, match=r"not tuned for D=f64; the package has BLOCK=8, D=f32.*--tuned"
    ):
        launch(np.ones(4), np.ones(4), 4, 1)
    with pytest.raises(teenyc.TeenycError, match="comes from a package"):
        kernel.tune(BLOCK=[8])


@pytest.mark.gpu
def test_no_trial_runs_during_capture(contests):
    import torch

    kernel, graph = kernels().add_up.tune(BLOCK=[32, 64]), torch.cuda.CUDAGraph()
    x, total = torch.ones(100, device="cuda"), torch.zeros(1, device="cuda")
    with pytest.warns(UserWarning, match="cannot be tuned while"), torch.cuda.graph(graph):
        kernel(x, total, 100)
    graph.replay()
    assert (total.item(), contests) == (100, [])
    for expected in (200, 300):
        kernel(x, total, 100)
        assert (total.item(), len(contests)) == (expected, 1)


@pytest.mark.parametrize("schedule_wins", [True, False])
def test_the_compilers_schedule_runs_beside_the_authors_tiles(schedule_wins, monkeypatch, contests, tmp_path):
    configs, prepare = {}, workbench.Workbench.prepare

    def noting(self, call, *args):
        configs[run := prepare(self, call, *args)] = call.config
        return run

    def seconds(config):
        return 1 / dict(config.bindings)["BLOCK"] if config.keeps_tiles else 1e-3 if schedule_wins else 1.0

    monkeypatch.setattr(workbench._OnCpu, "prepare", noting)
    monkeypatch.setattr(workbench._OnCpu, "time", lambda self, runs: [seconds(configs[run]) for run in runs])
    (path := tmp_path / "marks.rs").write_text(MARKING)
    with scheduling_pointwise():
        for _ in range(2):  # The second finds the stored winner.
            count, y = teenyc.load(path).count.tune(BLOCK=[8, 16]), np.zeros(40, np.int32)
            count(y, 40)
            assert_array_equal(y, np.arange(40))
            assert ("schedule_formulas" in teenyc.explain(count, y, 40)) == schedule_wins
        assert (
            main(["compile", str(path), "--tuned", "--emit", "ir", "--dump-dir", str(tmp_path / "dumps")])
            == 0
        )
    assert [[OWN_TILES in each for each in entrants] for entrants in contests] == [[False, True, True]]
    (winner,) = results.winners(path, "count")
    assert winner.chosen == ({"BLOCK": 8} if schedule_wins else {"BLOCK": 16, OWN_TILES: True})
    dumps = [dump.read_text() for dump in tmp_path.glob("dumps/**/*-schedule_formulas.ir")]
    assert any("//     y[i] = i\n" in dump for dump in dumps) == schedule_wins
