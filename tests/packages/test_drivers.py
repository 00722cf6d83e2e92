"""What an image asks of the NVIDIA driver, and what C and Rust callers get from one that is too old."""

import re
import subprocess
from ctypes import c_float
from pathlib import Path

import pytest
import triton

from teenyc.ir import drivers
from teenyc.runtime.package import Manifest
from tests.packages.rust_programs import program_in

PTXAS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "ptxas"
NO_CODE = -4


def ptx(version):
    return f"// .version 1.0\n.version {version}\n.target sm_80\n.address_size 64\n".encode()


@pytest.mark.parametrize(
    ("version", "cuda"),
    [("7.8", 12000), ("8.0", 12000), ("8.5", 12050), ("8.7", 12080), ("8.8", 12090), ("9.1", 13010)],
)
def test_the_driver_that_ptx_needs(version, cuda):
    assert drivers.needed_by(ptx(version)) == cuda
    assert drivers.relabelled(ptx("9.4"), cuda) == ptx(max(version, "8.0"))
    assert drivers.relabelled(ptx(version), 13020) == ptx(version)


@pytest.mark.parametrize("assembler", sorted(PTXAS.parent.glob("ptxas*")), ids=lambda path: path.name)
@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_a_cubin_needs_the_major_version_of_its_assembler(assembler, arch, tmp_path):
    (tmp_path / "k.ptx").write_bytes(ptx("8.0") + b".visible .entry k() { ret; }")
    subprocess.run([assembler, f"-arch={arch}", "k.ptx", "-o", "k.cubin"], cwd=tmp_path, check=True)
    major = re.search(r"release (\d+)", subprocess.check_output([assembler, "--version"], text=True))[1]
    assert drivers.needed_by((tmp_path / "k.cubin").read_bytes()) == 1000 * int(major)


def test_portable_ptx_uses_nothing_that_the_oldest_driver_lacks(matmul, tmp_path):
    image = min(matmul.glob("*.ptx")).read_bytes()
    (tmp_path / "k.ptx").write_bytes(drivers.relabelled(image, drivers.OLDEST))
    assert b"\n.version 8.0\n" in (tmp_path / "k.ptx").read_bytes()
    subprocess.run([PTXAS, "-arch=sm_90", "-O0", "k.ptx", "-o", "k.cubin"], cwd=tmp_path, check=True)


@pytest.fixture(scope="module", params=["C", "Rust"])
def program(request, built_scale, tmp_path_factory):
    """Its sm_90 cubins say that CUDA 13 assembled them, as Triton 3.9's do."""
    folder, package = tmp_path_factory.mktemp("driver"), Manifest(built_scale).read_all()
    (kernel,) = package.kernels
    instance, note = kernel.instances[0], b"\0Cuda compilation tools, release 13.4, V13.4.59\0"
    instance.targets["sm_90"] = tuple(
        variant._replace(binaries=tuple(each._replace(image=each.image + note) for each in variant.binaries))
        for variant in instance.targets["sm_90"]
    )
    only_one = package._replace(kernels=(kernel._replace(instances=(instance,)),))
    return program_in(request.param, "ops", only_one, folder)


@pytest.mark.parametrize(
    ("arch", "driver", "expected"),
    [
        (90, 13000, "cubin"),
        (90, 12090, "ptx"),
        (80, 12000, "cubin"),
        (90, 12040, r"`scale`.*needs NVIDIA driver 580 \(CUDA 13\.0\).*pip install 'triton<3\.9'"),
        (87, 12040, r"`scale`.*needs NVIDIA driver 57[05] \(CUDA 12\.[89]\).*`--arch`"),
    ],
)
def test_callers_get_code_that_their_driver_loads_or_are_told_what_it_takes(program, arch, driver, expected):
    program.start()
    program["arch"], program["driver_version"] = arch, driver
    statuses = [
        program.call("ops_scale", 0, 2, 1, 1, 4096, 512, 8192, 512, 512, c_float(), 0, 0),
        program.call("ops_load"),
    ]
    if expected in ("cubin", "ptx"):
        assert statuses == [0, 0]
        assert [drivers.is_cubin(each.binary.image) for each in program.launches] == [expected == "cubin"]
    else:
        assert (statuses, program["loads"]) == ([NO_CODE, NO_CODE], 0)
        assert re.search(expected, program.text("ops_last_error"))
