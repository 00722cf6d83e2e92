import shutil

import pytest

from tests.packages.cpu.building import OPS
from tests.tools.command import succeed


@pytest.fixture(scope="session")
def built_ops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ops")
    succeed("compile", OPS, "--arch", "aarch64,x86-64-v4,x86-64-v3", "--c-api", "-o", folder)
    return folder / "ops"


@pytest.fixture
def ops(built_ops, tmp_path):
    """A package for every processor, with its C files. The test may damage it."""
    return shutil.copytree(built_ops, tmp_path / "ops")
