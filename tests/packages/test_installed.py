"""teenyc as users install it, away from the checkout. Nothing here needs the network."""

import os
import shutil
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import lark
import pytest

from tests.packages.mock_driver import build_mock
from tests.tools.command import ROOT, SCALE, run_program, write

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
INSTALLING = [*OFFLINE, "--ignore-installed", "--no-compile"]

LAUNCH = """
import importlib.util, sys
import ops

class Array:
    def __init__(self, address):
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (512,), "typestr": "<f4", "version": 3}

ops.scale[2](Array(4096), Array(8192), 512, 0.5)
import ctypes
print(ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "launches").value)
print(*filter(importlib.util.find_spec, ["triton", "lark", "numpy", "ml_dtypes"]))
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy, so that building leaves nothing in the real one."""
    folder = tmp_path_factory.mktemp("checkout")
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    for name in {path.split("/")[0] for path in settings["package-dir"].values()}:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def environment_with_dependencies(folder):
    """A plain path does not bring in the `.pth` files there, and so not the editable teenyc."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    return folder / "bin", write(site / "dependencies.pth", str(Path(lark.__file__).parents[1]))


def check_compile(programs, folder):
    source = write(folder / "ops.rs", SCALE)
    origin = run_program(programs / "python", "-c", "import teenyc; print(teenyc.__file__)", cwd=folder)
    assert Path(origin).is_relative_to(programs.parent)
    run_program(
        programs / "teenyc",
        "compile",
        source,
        "-D",
        "BLOCK=256",
        "--arch",
        "sm_90",
        "--c-api",
        "--rust-api",
        cwd=folder,
    )
    assert (folder / "build" / "ops" / "scale.sm_90.1.cubin").read_bytes().startswith(b"\x7fELF")


def test_a_wheel_compiles_and_launches_with_no_dependencies(checkout, tmp_path):
    run_program(*PIP, "wheel", *OFFLINE, checkout, "--wheel-dir", tmp_path)
    programs, dependencies = environment_with_dependencies(tmp_path / "venv")
    run_program(programs / "python", *PIP[1:], "install", *INSTALLING, *tmp_path.glob("*.whl"))
    check_compile(programs, tmp_path)
    run_program(programs / "teenyc", "report", "ops.rs", "-D", "BLOCK=32", "-O0", cwd=tmp_path)

    dependencies.unlink()
    environment = os.environ | {"LD_LIBRARY_PATH": str(build_mock(tmp_path).parent)}
    assert run_program(
        programs / "python", "-c", LAUNCH, cwd=tmp_path / "build", env=environment
    ).split() == ["1"]


def test_an_install_from_a_git_url_compiles(checkout, tmp_path):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run_program(*git, *words)
    programs, _ = environment_with_dependencies(tmp_path / "venv")
    run_program(programs / "python", *PIP[1:], "install", *INSTALLING, f"git+{checkout.as_uri()}")
    check_compile(programs, tmp_path)
