"""Builds C programs against a package's library, for this machine or under qemu for AArch64."""

import os
from pathlib import Path

import pytest

from tests.packages.mock_driver import STRICT, compiler
from tests.tools.command import ROOT, run_program

OPS = Path(__file__).with_name("ops.rs")
EXAMPLE = ROOT / "examples" / "c_mlp"
on_x86 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs an x86-64 machine")


def program(path, *inputs, cc="gcc"):
    """The command that runs it."""
    run_program(compiler(cc), *STRICT, "-pedantic", "-O1", "-pthread", *inputs, "-lm", "-o", path)
    return [path]


def aarch64_program(path, *inputs):
    return [compiler("qemu-aarch64"), *program(path, "-static", *inputs, cc="aarch64-linux-gnu-gcc")]
