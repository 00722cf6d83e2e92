"""A child that is forked while another thread is inside a first launch can launch the same kernel."""

import pytest

from tests.runtime.samples import SOURCE, run_python

SCRIPT = """
    import logging, os, signal, sys, threading, time, warnings
    import numpy as np, teenyc

    warnings.simplefilter("ignore")
    path, *stops = sys.argv[1:]
    reached, forked, kernels = threading.Event(), threading.Event(), []

    def pause(frame, event, argument):
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module and os.getpid() == parent:
            sys.settrace(None)
            reached.set()
            forked.wait(0.3)  # The fork may be waiting for this thread.

    def launch():
        if not kernels:
            kernels.append(teenyc.load(path, verify=True).add_up)
        kernels[0](np.ones(40, "f4"), total := np.zeros(1, "f4"), 40)
        assert total[0] == 40

    parent, failed = os.getpid(), []
    threading.settrace(pause)
    for number, stop in enumerate(stops):
        module, function = stop.split(":")
        os.environ["TEENYC_CACHE_DIR"] += f"/{number}"
        for each in (reached, forked, kernels):
            each.clear()
        (thread := threading.Thread(target=launch)).start()
        assert reached.wait(120), stop
        if (child := os.fork()) == 0:
            signal.alarm(60)
            launch()
            os._exit(0)
        forked.set()
        thread.join()
        failed += [stop] * bool(os.waitpid(child, 0)[1])
    print(*failed)
"""


@pytest.mark.parametrize(
    "stops",
    [
        "lark.utils:<module> teenyc.frontend.instantiate:instantiate teenyc.passes.pipeline:plan_function"
        " teenyc.passes.shared.context:indices teenyc.tuning.trials:_fastest"
        " teenyc.runtime.entry:_entry_point teenyc.backend.host.lower:_block",
        "teenyc.passes.pipeline:<module> teenyc.frontend.module:__init__",
        "teenyc.executor.run:<module>",
    ],
)
def test_a_fork_at_each_point_of_a_first_launch(stops, tmp_path):
    assert run_python(SCRIPT, SOURCE, *stops.split(), TEENYC_CACHE_DIR=tmp_path).split() == []


def test_a_fork_while_llvm_is_at_work(tmp_path):
    stops = (
        "llvmlite.binding.module:__init__",
        "teenyc.runtime.on_native:step",
    )
    assert run_python(SCRIPT, SOURCE, *stops, TEENYC_CACHE_DIR=tmp_path, TEENYC_CPU="native").split() == []
