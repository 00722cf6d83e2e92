"""examples/train_digits.py."""

import runpy

import pytest
import torch

from tests.runtime.samples import ROOT

pytest.importorskip("sklearn")
pytest.importorskip("matplotlib")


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
