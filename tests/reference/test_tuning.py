"""Tuning a kernel that works in place. The file's header gives the expected values."""

import numpy as np

import teenyc
from tests.buffers import cdiv


def test_tune_in_place(launch, shared, tmp_path, monkeypatch):
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(tmp_path))
    kernel = teenyc.load(shared / "cases" / "tune_in_place.rs").tune_in_place.tune(
        BLOCK=[32, 64, 128], key=["n"]
    )
    x, tally = np.ones(100, np.float32), np.float32([5])
    for value, total in ((2, 105), (4, 305)):
        launch(kernel, lambda named: cdiv(named["n"], named["BLOCK"]), x, tally, 100)
        assert (x.tolist(), tally[0]) == ([value] * 100, total)
