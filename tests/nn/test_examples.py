"""The example and the code in the manual."""

import re
import runpy

import pytest
import torch

from tests.runtime.samples import ROOT

pytest.importorskip("sklearn")
pytest.importorskip("matplotlib")


def run_page(name, folder):
    """Rust blocks are added to swish.rs, and Python blocks run, in the page's order."""
    scope = {"__name__": __name__}
    page = (ROOT / "docs" / name).read_text(encoding="utf-8")
    for language, code in re.findall(r"```(rust|python)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, scope)
        else:
            with (folder / "swish.rs").open("a") as source:
                source.write(code)
    return scope


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scope = run_page("tutorial.md", tmp_path)
    assert "swish.rs:13" in capsys.readouterr().out
    assert scope["accuracy"] > 0.9
    assert (scope["model"][2].beta != 1).all()


def test_the_layers_page(tmp_path):
    assert len(run_page("layers.md", tmp_path)["optimiser"].state) == 3


def train(*arguments):
    return runpy.run_path(str(ROOT / "examples" / "train_digits.py"))["main"](list(map(str, arguments)))


def test_a_short_run_of_the_example(tmp_path):
    ours, theirs = train("--device", "cpu", "--epochs", 1, "--plot", tmp_path / "loss.png").values()
    torch.testing.assert_close(ours[0], theirs[0], rtol=0.05, atol=0)
    assert ours[1] > 0.8
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_the_example_is_as_accurate_as_torch(tmp_path):
    (_, ours), (_, theirs) = train("--plot", tmp_path / "loss.png").values()
    assert ours > 0.96 and abs(ours - theirs) <= 0.01
