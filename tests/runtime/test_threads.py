"""The pool of native launches. What could hang or crash runs in a process of its own."""

import functools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import teenyc
from teenyc.runtime import threads
from tests.runtime.samples import run_python

SOURCE = Path(__file__).with_name("native.rs")
FOREVER = 2**62
PRELUDE = f"""
    import atexit
    atexit.register(lambda: [launch() for launch in atexit_launches])
    import os, pathlib, signal, sys, threading, time, numpy as np, teenyc
    atexit_launches = []
    signal.alarm(100)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    kernels = teenyc.load({str(SOURCE)!r}, cpu="native")
    def helpers():
        return [name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")].count("teenyc\\n")
    as_given = np.asarray
    def count(*rounds):
        counts = np.zeros(len(rounds), "i8")
        arrays = map(as_given, (np.int64(rounds), np.ones_like(counts), counts))
        return counts, lambda: kernels.count[len(rounds)](*arrays)
    def wait_for(condition):
        while not condition():
            time.sleep(0.002)
    def meet(programs):
        "Interrupts endless programs once all have begun, which takes a thread for each."
        counts, launch = count(*[{FOREVER}] * programs)
        def interrupt():
            wait_for(counts.all)
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt, daemon=True).start()
        try:
            launch()
        except KeyboardInterrupt:
            return counts
"""


@functools.cache
def kernels():
    return teenyc.load(SOURCE, cpu="native")


@pytest.fixture
def use_threads(monkeypatch):
    def use(count):
        monkeypatch.setenv("TEENYC_NUM_THREADS", str(count))
        threads.recount()

    yield use
    monkeypatch.undo()
    threads.recount()


def churned(rounds):
    states = np.arange(len(rounds))
    for done in range(rounds.max()):
        states = np.where(done < rounds, states * 6364136223846793005 + 1, states)
    return states


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_every_program_runs_once(use_threads, count):
    use_threads(count)
    rng = np.random.default_rng(count)
    for grid in (1, 1), (2, 1), (5, 1), (3, 11), (257, 1), (1000, 3):
        rounds = rng.integers(0, 2000, grid[0] * grid[1])
        out = np.zeros_like(rounds)
        for _ in range(20):
            kernels().churn[grid](rounds, out)
        assert np.array_equal(out, 20 * churned(rounds))


def test_python_threads_launch_at_once(use_threads):
    use_threads(3)

    def launches(seed):
        rounds = np.random.default_rng(seed).integers(0, 1000, 100 + seed)
        out = np.zeros_like(rounds)
        for _ in range(200):
            kernels().churn[len(out)](rounds, out)
        return np.array_equal(out, 200 * churned(rounds))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(launches, range(4)))


def test_the_lowest_fault_is_reported_though_it_comes_last(use_threads):
    use_threads(4)
    for _ in range(5):
        rounds, divisors = np.full(64, 20_000), np.ones(64, "i8")
        rounds[:9], divisors[[9, 17, 40, 63]] = 100_000, 0
        with pytest.raises(teenyc.KernelFault, match=r"division of 9 by zero, in program \(9, 0, 0\)"):
            kernels().count[64](rounds, divisors, np.zeros(64, "i8"))


def test_subnormals_are_kept_whatever_the_caller_has_set(use_threads):
    torch = pytest.importorskip("torch")
    use_threads(3)
    bits = np.full(2**20, 2**10, np.uint32)
    assert torch.set_flush_denormal(True)
    try:
        for _ in range(4):
            kernels().halve[2**12](bits.view(np.float32))
        assert np.float32(2e-38) * np.float32(0.25) == 0
    finally:
        torch.set_flush_denormal(False)
    assert (bits == 2**6).all()


def test_a_signals_handler_may_launch(use_threads):
    use_threads(2)
    rounds, out, counts = np.arange(50), np.zeros(50, "i8"), np.zeros(2, "i8")

    def handler(*_):
        kernels().churn[50](rounds, out)
        raise InterruptedError

    def send():
        while not counts.any():
            os.sched_yield()
        os.kill(os.getpid(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, handler)
    threading.Thread(target=send, daemon=True).start()
    try:
        with pytest.raises(InterruptedError):
            kernels().count[2](np.full(2, 2**33), np.ones(2, "i8"), counts)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert np.array_equal(out, churned(rounds)) and counts.max() < 2**33


def test_ctrl_c_forks_and_leaving():
    script = f"""
    count(1)[1]()
    assert helpers() == 0

    for programs in 1, 3:
        counts = meet(programs)
        after = counts.copy()
        time.sleep(0.02)
        assert (counts == after).all() and helpers() == programs - 1

    # A fault ends the later programs too.
    try:
        kernels.count[3](np.int64([10**7, {FOREVER}, {FOREVER}]), np.int64([0, 1, 1]), np.zeros(3, "i8"))
        sys.exit("no fault")
    except teenyc.KernelFault:
        pass

    counts, launch = count(*[{FOREVER}] * 3)
    threading.Thread(target=launch, daemon=True).start()
    wait_for(counts.all)
    short, launch = count(*[10**4] * 40)
    launch()
    assert (short == 10**4).all()

    if (child := os.fork()) == 0:
        signal.alarm(60)
        os.environ["TEENYC_NUM_THREADS"] = "4"
        os._exit(0 if meet(4).all() and helpers() == 3 else 1)
    print(os.waitpid(child, 0)[1])

    # Loading more code as the process ends must not free what the daemon is running.
    atexit_launches.append(lambda: kernels.chatter[1](0) or time.sleep(0.05))
    """
    assert run_python(PRELUDE + script, TEENYC_NUM_THREADS=3).split() == ["0"]


def test_tensors_run_on_the_threads_of_torch_which_a_child_can_still_use():
    pytest.importorskip("torch")
    script = """
    import torch
    as_given = torch.from_numpy
    torch.set_num_threads(3)
    torch.set_flush_denormal(True)
    assert meet(3).all() and helpers() == 0
    bits = np.full(2**20, 2**10, np.uint32)
    kernels.halve[2**12](as_given(bits.view("f4")))
    assert (bits == 2**9).all() and not (as_given(bits.view("f4")) * 0.5).numpy().view("u4").any()

    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(0 if torch.ones(2**20).sum() == 2**20 and meet(3).all() and helpers() == 2 else 1)
    print(os.waitpid(child, 0)[1])
    assert meet(3).all() and helpers() == 0
    torch.set_num_threads(2)
    assert meet(3).all() and helpers() == 2
    """
    assert run_python(PRELUDE + script, TEENYC_NUM_THREADS=3, OMP_WAIT_POLICY="passive").split() == ["0"]


def test_a_print_that_raises_ends_the_launch(monkeypatch):
    class Closed:
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr("sys.stdout", Closed())
    with pytest.raises(BrokenPipeError):
        kernels().chatter[2](FOREVER)


@pytest.mark.parametrize("setting", ["0", "-1", "two", "1.5", "1025", "9" * 5000])
def test_a_bad_number_of_threads(monkeypatch, setting):
    monkeypatch.setenv("TEENYC_NUM_THREADS", setting)
    with pytest.raises(teenyc.TeenycError, match="TEENYC_NUM_THREADS is a whole number from 1 to 1024"):
        teenyc.load(SOURCE, cpu="native").halve[1](np.ones(256, "f4"))


def test_the_default_follows_affinity_and_quota(monkeypatch):
    monkeypatch.delenv("TEENYC_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 4, 5})
    for quota, expected in (2, 2), (8, 3):
        monkeypatch.setattr(threads, "cores_by_quota", lambda quota=quota: quota)
        assert threads.thread_count() == expected


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/of/the/host", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/a\n0::/", {"cpu/a/cpu.cfs_quota_us": "400", "cpu/a/cpu.cfs_period_us": "100"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 1024),
        ("nonsense", {}, 1024),
    ],
)
def test_quotas(tmp_path, groups, files, expected):
    for name, text in {"groups": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads.cores_by_quota(tmp_path / "groups", tmp_path) == expected
