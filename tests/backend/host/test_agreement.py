"""The Python, C and Rust host programs choose the variants, grids and refusals of a direct reading of the plans."""

import json
import os
import shutil
import sys

import pytest

from tests.packages.mock_driver import build_mock, compiler
from tests.runtime.samples import ROOT
from tests.tools.command import run_program


@pytest.fixture(scope="module")
def tally(matmul, tmp_path_factory):
    pytest.importorskip("torch")
    tmp_path = tmp_path_factory.mktemp("agreement")
    environment = os.environ | {"LD_LIBRARY_PATH": str(build_mock(tmp_path).parent)}
    real = shutil.copytree(matmul, tmp_path / "real" / matmul.name)
    command = [sys.executable, "-m", "tests.backend.host.on_mock_driver", tmp_path, "0", real]
    return json.loads(run_program(*command, cwd=ROOT, env=environment))


def test_random_sequences_of_launches(tally):
    launches = tally["refused"] + sum(tally[f"{count} steps"] for count in range(4))
    assert min(tally["refused"], *(tally[f"{count} steps"] for count in range(4))) > 50
    assert tally["cubins run"] > 40
    assert tally["general path"] < 0.7 * launches
    assert tally["Python"] == tally["C"] == launches


def test_rust_made_them_too(tally):
    compiler("rustc")
    assert tally["Rust"] == tally["C"]
