import fcntl
import os
from pathlib import Path

import pytest

from tests.devices import (
    has_gpu,
    launch_natively,
    launch_natively_with_gpu_plan,
    launch_on_cpu,
    launch_on_gpu,
)
from tests.sweeps import left_out
from tests.tools.command import MATMUL, succeed

SHARED = Path(os.environ.get("TEENYC_SHARED", Path(__file__).parents[2] / "shared"))


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the markers.
def pytest_collection_modifyitems(items):
    on_any_machine = []
    for item in items:
        if not item.get_closest_marker("gpu"):
            on_any_machine.append(item)
        elif not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and a CUDA build of torch"))
    for item in left_out(on_any_machine):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEENYC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["cpu", "native", pytest.param("gpu", marks=pytest.mark.gpu)])
def launch(request):
    """`launch(kernel, grid, *numpy_arrays_and_scalars, **consts)`, once on each device."""
    native = (
        launch_natively_with_gpu_plan if request.node.get_closest_marker("gpu_plans") else launch_natively
    )
    return {"cpu": launch_on_cpu, "native": native, "gpu": launch_on_gpu}[request.param]


@pytest.fixture(scope="session")
def shared():
    """The folder of teenygrad's reference kernels, fixtures and cases, which is not part of the project."""
    if not (SHARED / "kernels").is_dir():
        pytest.skip("needs the reference kernels: set TEENYC_SHARED to their parent folder")
    return SHARED


@pytest.fixture(scope="session")
def matmul(tmp_path_factory):
    """The example's package, for sm_90, with its C files and its crate. All workers share it: change nothing."""
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with (folder / "example.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (package := folder / "example" / "matmul").exists():
            succeed("compile", MATMUL, "--arch", "sm_90", "--c-api", "--rust-api", "-o", package.parent)
    return package
