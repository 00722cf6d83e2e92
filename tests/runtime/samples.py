"""The kernels of kernels.rs, and a way to run a script in a new process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import teenyc

SOURCE = Path(__file__).with_name("kernels.rs")
ROOT = Path(__file__).parents[2]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def kernels(**options):
    return teenyc.load(SOURCE, **options)


def run_python(script, *args, **environment):
    """What the script printed. It must succeed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, args)],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
