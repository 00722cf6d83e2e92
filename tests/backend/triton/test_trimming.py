import subprocess
from pathlib import Path

import pytest
import triton

from teenyc.backend.triton.trimming import without_ptx_text
from teenyc.driver import Job
from teenyc.passes.shared.facts import assume_nothing
from tests.passes.harness import function_of, source

WAVES = source(
    "x: *f32, n: i32",
    """let i = T::program_id(Axis::X) * 1024 + T::arange(0, 1024);
    T::store(x + i, T::exp(T::load(x + i, Some(i < n))), Some(i < n));""",
)


@pytest.mark.parametrize(("arch", "is_smaller"), [(80, True), (90, True), (120, False)])
def test_a_trimmed_cubin_has_the_same_code_and_lines(tmp_path, arch, is_smaller):
    def listing(image):
        (tmp_path / "k.cubin").write_bytes(image)
        nvdisasm = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"
        return subprocess.run(
            [nvdisasm, "-c", "-g", tmp_path / "k.cubin"], check=True, capture_output=True
        ).stdout

    whole = Job(function_of(WAVES), arch=arch).compile(assume_nothing).variant.binaries[0].image
    trimmed = without_ptx_text(whole)
    assert (len(trimmed) < len(whole)) == is_smaller
    assert listing(trimmed) == listing(whole)
    assert b"line 4" in listing(trimmed)
