import shutil
import tarfile

import pytest

from tests.releases.cases import SAMPLES


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(SAMPLES / "packages.tar.xz") as archive:
        archive.extraction_filter = lambda member, _: member  # `filter=` needs Python 3.11.4.
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def with_tuning_results(tmp_path_factory):
    """The folder of results in a cache that has only the release's."""
    cache = tmp_path_factory.mktemp("tuned")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEENYC_CACHE_DIR", str(cache))
        yield shutil.copytree(SAMPLES / "tuning", cache / "teenyc" / "tuning")
