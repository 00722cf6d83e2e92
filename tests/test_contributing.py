"""docs/contributing.md names tables that exist, and its examples work."""

import re
from pathlib import Path

import numpy as np
import pytest

from teenyc.backend.cpu.arithmetic import logarithms, ops
from teenyc.ir.dtypes import DType
from teenyc.ir.opcodes import Opcode
from teenyc.passes import pipeline
from tests.backend.cpu.accuracy import case_of
from tests.backend.cpu.lanewise import Loaded
from tests.devices import launch_on_cpu
from tests.manual.examples import Reader, examples_of

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
CUBE_ROOT, PASS, TEST_OF_THE_PASS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def test_each_table_is_in_the_file_that_the_page_names():
    rows = re.findall(r"^\| `([^`]+)` \| `([^`]+)` \|", PAGE, re.MULTILINE)
    assert len(rows) == 15
    assert [(path, table) for path, table in rows if table not in (ROOT / path).read_text("utf-8")] == []


def test_the_cube_root_runs_as_native_code(monkeypatch):
    exec(CUBE_ROOT, scope := dict(vars(logarithms)))
    monkeypatch.setitem(ops._ON_FLOATS, Opcode.ERF, scope["cbrt"])  # It has no opcode of its own.
    case, x = case_of("erf", DType.F32), np.float32([0, -8, 2, 1e-30, 3e38, -0.1, np.inf, np.nan])
    np.testing.assert_allclose(Loaded([case], 8).run(case, x), np.cbrt(x.astype(float)), rtol=2**-22)


@pytest.fixture
def with_the_pass(monkeypatch, tmp_path):
    exec(PASS, scope := {"__package__": "teenyc.passes.optimise"})
    monkeypatch.setattr(pipeline, "OPTIMISE", [scope["drop_abs"], *pipeline.OPTIMISE])
    monkeypatch.setitem(pipeline.PASSES, "drop_abs", scope["drop_abs"])
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def test_the_pass_runs_alone(with_the_pass):
    shown = [each._replace(mark=None) for each in examples_of("contributing.md") if "k.rs" in each.code]
    assert len(shown) == 2
    Reader().follow(shown)


@pytest.mark.parametrize("start", [0, -3])
def test_the_pass_meets_its_own_test(with_the_pass, start):
    exec(TEST_OF_THE_PASS, scope := {})
    scope["test_abs_is_dropped_only_where_no_lane_is_negative"](launch_on_cpu, start)
