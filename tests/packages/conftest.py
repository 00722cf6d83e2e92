import shutil

import pytest

from tests.tools.command import SCALE, succeed, write


@pytest.fixture(scope="session")
def built_scale(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scale")
    source = write(folder / "ops.rs", SCALE)
    succeed("compile", source, "-D", "BLOCK=256", "-D", "D=f32,f16", "--arch", "sm_80,sm_90", "-o", folder)
    return folder / "ops"


@pytest.fixture
def scale(built_scale, tmp_path):
    """A small package that the test may damage."""
    return shutil.copytree(built_scale, tmp_path / "ops")
