"""A tuned package runs under `torch.compile`."""

import importlib

import numpy as np
import pytest

import teenyc
from teenyc.tools.main import main
from tests.manual.examples import examples_of

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "square.rs").write_text(
        next(e.code for e in examples_of("pytorch.md") if e.file == "square.rs")
    )
    torch.compiler.reset()


def test_a_tuned_package_in_a_compiled_function(tmp_path, monkeypatch):
    product, ones = teenyc.load("square.rs").product.tune(BLOCK=[16, 32], key=["n"]), np.ones(40, np.float32)
    product(ones, ones, ones.copy(), 40, 1.0)
    assert main(["compile", "square.rs", "--tuned", "-o", "built"]) == 0
    monkeypatch.syspath_prepend(tmp_path / "built")
    package = importlib.import_module("square")

    @torch.compile(fullgraph=True, backend="aot_eager")
    def twice_squared(x):
        y = torch.zeros_like(x)
        package.product[lambda named: -(-named["n"] // named["BLOCK"])](x, x, y, len(x), 2.0)
        return y

    assert torch.equal(twice_squared(x := torch.arange(100.0)), 2 * x * x)
