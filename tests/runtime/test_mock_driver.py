"""The GPU launcher without a GPU, in processes that load mock_cuda.c as their driver."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.api.test_warnings import RACY
from tests.runtime.samples import SOURCE, run_python

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def mocked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    command = [
        "gcc",
        "-shared",
        "-fPIC",
        "-Wall",
        "-Werror",
        HERE / "mock_cuda.c",
        "-o",
        folder / "libcuda.so.1",
    ]
    subprocess.run(command, check=True)
    return {"LD_LIBRARY_PATH": folder, "MOCK_CUDA_LOG": folder / "log", "TEENYC_CACHE_DIR": folder}


def test_the_launcher(mocked):
    script = (
        "import pytest, sys; sys.exit(pytest.main(['-q', '--tb=short', '-pno:cacheprovider', *sys.argv[1:]]))"
    )
    assert " passed" in run_python(script, *sorted(HERE.glob("*on_mock_driver.py")), **mocked)


def test_a_warm_launch_imports_no_compiler(mocked):
    script = """
        import ctypes, sys, teenyc

        class Array:
            memory = (ctypes.c_float * 64)()
            __cuda_array_interface__ = {"data": (ctypes.addressof(memory), False), "shape": (64,), "typestr": "<f4"}

        teenyc.load(sys.argv[1]).scale(Array(), None, Array(), 64, 2.0)
        teenyc.load(sys.argv[1], disable=["persist"]).add_up(Array(), Array(), 64)
        heavy = ("triton", "lark", "llvmlite", "numpy", "ml_dtypes", "torch")
        heavy += ("teenyc.frontend", "teenyc.passes", "teenyc.ir.nodes")
        heavy += ("teenyc.runtime.verifier",)
        print(*(name for name in heavy if name in sys.modules))
    """
    assert "lark" in run_python(script, SOURCE, **mocked)
    mocked["MOCK_CUDA_LOG"].write_text("")
    assert run_python(script, SOURCE, **mocked) == "\n"
    assert mocked["MOCK_CUDA_LOG"].read_text().count('"launch"') == 2

    recording = mocked["MOCK_CUDA_LOG"].with_name("launches.jsonl")
    for _ in range(2):
        assert run_python(script, SOURCE, **mocked, TEENYC_RECORD=recording) == "\n"
    lines = map(json.loads, recording.read_text().splitlines())
    assert [(line["kernel"], line["arch"]) for line in lines] == [("scale", 90), ("add_up", 90)]


def test_a_warm_launch_gives_the_race_warning_with_no_compiler(mocked):
    script = """
        import ctypes, sys, warnings, teenyc

        class Array:
            memory = (ctypes.c_float * 8)()
            __cuda_array_interface__ = {"data": (ctypes.addressof(memory), False), "shape": (8,), "typestr": "<f4"}

        warnings.showwarning = lambda message, *_: print(str(message)[:14])
        teenyc.loads(sys.argv[1]).smooth[1](Array(), BLOCK=8)
        print("teenyc.ir.diagnostics" in sys.modules)
    """
    for is_cold in (True, False):
        assert run_python(script, RACY, **mocked).split() == ["warning[W0001]", str(is_cold)]
